// The change from a kernel on tensors to a kernel on buffers.

#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"

namespace kiln {
using namespace mlir;

/// How an element is kept in memory: integers are signless, and `i1` is `i8`.
Type getStorageType(Type elementType);
/// How an element is computed with: integers are signless.
Type getSignlessType(Type elementType);

/// The dense row-major buffer that holds a tensor.
MemRefType getBufferType(RankedTensorType type);

/// Converts a loaded scalar or vector to the signless form of `elementType`,
/// which only changes booleans.
Value fromStorage(OpBuilder &builder, Location loc, Value stored,
                  Type elementType);
/// Widens a boolean scalar or vector to bytes; returns any other as it is.
Value toStorage(OpBuilder &builder, Location loc, Value value);

/// A function with the signature (operands..., results..., scratch, task).
struct BufferKernel {
  func::FuncOp function;
  /// A buffer or an index for each argument of the kernel on tensors.
  SmallVector<Value> operands;
  SmallVector<Value> results;
  Value scratch, task;
};

/// Creates, just before `kernel`, its counterpart on buffers, with the same
/// name and attributes and a body that only returns. The caller fills the body
/// in and then erases `kernel`.
BufferKernel createBufferKernel(func::FuncOp kernel);

} // namespace kiln
