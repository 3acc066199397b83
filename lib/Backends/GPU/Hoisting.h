// Computes a value somewhere else: before the loops that do not change it, or
// for a later step.

#pragma once

#include "mlir/IR/ImplicitLocOpBuilder.h"
#include "llvm/ADT/SetVector.h"

namespace kiln::gpu {

/// Adds the ops that compute `value` from those that are known, each after the
/// ones that it uses. Returns false unless they give the same at any time.
bool collectRepeatable(mlir::Value value,
                       llvm::function_ref<bool(mlir::Value)> isKnown,
                       llvm::SetVector<mlir::Operation *> &ops);

/// Whether `tile` follows from the scalars that there are just before `op`.
bool canRepeatBefore(mlir::Value tile, mlir::Operation *op);
/// Computes `tile` afresh before the op at `b`. Nothing else uses the tiles on
/// the way, so they all stay lazy.
mlir::Value repeat(mlir::OpBuilder &b, mlir::Value tile);

/// Whether `op` is in the body of a loop whose steps all have the same `tile`.
bool canHoist(mlir::Value tile, mlir::Operation *op);

/// Moves `b` out of such loops, and returns `tile` as it is computed there.
/// That place is reached only if the loops have a step, since a load may count
/// on it.
mlir::Value hoist(mlir::ImplicitLocOpBuilder &b, mlir::Value tile);

} // namespace kiln::gpu
