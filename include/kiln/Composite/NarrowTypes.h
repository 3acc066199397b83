// The narrow types: floats of 8 bits or fewer, and integers of 4 or 2 bits.
// Kernels know only f8E4M3FN. The others lie in tensors of bytes, a float as
// its code and an integer as its value, and a front end remembers their type.

#pragma once

#include "mlir/IR/BuiltinTypes.h"

namespace kiln::composite {

/// On an entry point's argument or result: the narrow type that its bytes hold.
/// There an element is only the lowest bits of its byte.
constexpr llvm::StringLiteral kNarrowAttr = "composite.narrow";
/// On an op that widens a narrow constant: it is computed in each run, since
/// folding it would keep the wide result in memory.
constexpr llvm::StringLiteral kAtRunTimeAttr = "composite.at_run_time";

inline bool isNarrow(mlir::Type type) {
  return type.isInteger(2) || type.isInteger(4) ||
         (type.isFloat() && type.getIntOrFloatBitWidth() <= 8);
}

/// The element type of the tensors that hold `type`, narrow or not.
inline mlir::Type getContainer(mlir::Type type) {
  using mlir::IntegerType;
  if (!isNarrow(type) || llvm::isa<mlir::Float8E4M3FNType>(type))
    return type;
  return IntegerType::get(type.getContext(), 8,
                          type.isSignlessInteger() ? IntegerType::Signless
                                                   : IntegerType::Unsigned);
}

} // namespace kiln::composite
