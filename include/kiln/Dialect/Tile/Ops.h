// The tile dialect and its ops. docs/dialect.md is their reference.

#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "kiln/Dialect/Tile/Dialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "kiln/Dialect/Tile/Types.h.inc"
#define GET_OP_CLASSES
#include "kiln/Dialect/Tile/Ops.h.inc"

namespace kiln::tile {
using namespace mlir;

/// On a function: it is a tile kernel.
constexpr llvm::StringLiteral kKernelAttr = "tile.kernel";

/// On an `scf.for`: whatever memory one position of its tiles writes, no other
/// position touches during the loop.
constexpr llvm::StringLiteral kDisjointAttr = "tile.disjoint";

/// On an `scf.for`: for how many steps at once a target may hold the operands
/// of its products. On a kernel, the same for each loop that does not say.
constexpr llvm::StringLiteral kStagesAttr = "tile.stages";

inline bool isKernel(func::FuncOp function) {
  return function->hasAttr(kKernelAttr);
}

inline bool isTile(Value value) {
  return isa<RankedTensorType>(value.getType());
}

/// Empty for a scalar.
inline ArrayRef<int64_t> getShape(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type ? type.getShape() : ArrayRef<int64_t>();
}

/// Whether each element of the results can be computed on its own, at any time
/// at which the memory that `op` reads is the same. That holds for a branch or
/// a loop if it holds for all the ops inside.
bool isElementwise(Operation *op);

/// The number of `type` that changes none that it is combined with.
TypedAttr getIdentity(vector::CombiningKind kind, Type type);

} // namespace kiln::tile
