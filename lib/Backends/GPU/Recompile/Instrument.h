// Rewrites one GPU kernel as a host function that calls the emulator.

#pragma once

#include "kiln/Emulator/Image.h"

#include "llvm/IR/Function.h"
#include "llvm/IR/GlobalVariable.h"

#include <string>
#include <vector>

namespace kiln::recompile {

constexpr unsigned kSharedAddressSpace = 3;

/// With a parameter's number after it: the attribute of a kernel that names the
/// parameter.
constexpr llvm::StringLiteral kParameterName = "kiln-name";

/// An `emulator::Site` that owns its text.
struct SiteRecord {
  emulator::Site site;
  std::string text = {};
};

/// Moves the body of `kernel` into `host`, which has the type of
/// `emulator::Image::run`. `services` holds the `emulator::Services`.
std::vector<SiteRecord> instrument(llvm::Function &kernel, llvm::Function &host,
                                   llvm::GlobalVariable &services);

} // namespace kiln::recompile
