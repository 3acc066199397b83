// Moves the weights of a model on all cores, for the loader and the compiler.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace kiln::runtime {

/// Calls `body` with each number below `count`, on threads that end with it.
void forEachInParallel(size_t count, const std::function<void(size_t)> &body);

void copyInParallel(std::span<const char> from, char *to);

/// Fills `to` from `offset` in a file. Returns an errno value, which is ENODATA
/// if the file ends first.
int readInParallel(int fd, uint64_t offset, std::span<char> to);

} // namespace kiln::runtime
