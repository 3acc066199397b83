// What dynamic sizes are expected to be. Cost models and the memory planner
// choose by these values; no result depends on them.

#pragma once

#include "kiln/Dialect/Dim.h"

#include "mlir/IR/BuiltinOps.h"

namespace kiln {

/// On an argument of an entry point or a kernel: the typical value of each
/// dimension, or of the index that it is. 0 says nothing.
constexpr llvm::StringLiteral kTypicalAttr = "kiln.typical";

/// Stands for a size about which the user has said nothing.
constexpr int64_t kUnknownSize = 256;

/// The value of `size` when each symbol has its typical value, or `unknown` if
/// it has none. At least 1.
int64_t getTypicalSize(const Dim &size, int64_t unknown = kUnknownSize);

/// Whether every symbol of `size` has a typical value.
bool hasTypicalSize(const Dim &size);

/// A schedule made for a dynamic size below this would be slow at larger ones.
constexpr int64_t kSmallSize = 32;

/// The size to make a schedule for that must serve any value of `size`: the
/// typical one, unless that is small.
int64_t getPlannedSize(const Dim &size, int64_t unknown = kUnknownSize);

/// Gives each kernel the typical sizes of its largest launch.
void passTypicalSizesToKernels(ModuleOp module);

} // namespace kiln
