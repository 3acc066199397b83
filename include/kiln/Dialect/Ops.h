// The kiln dialect and its ops. docs/dialect.md is their reference.

#pragma once

#include "kiln/Dialect/Shapes.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace kiln {

/// Each result element depends only on the operands' elements at its position.
template <typename ConcreteOp>
class Pointwise : public OpTrait::TraitBase<ConcreteOp, Pointwise> {};

/// Each result element depends on the work done for others, so the op is a
/// kernel of its own.
template <typename ConcreteOp>
class Sequential : public OpTrait::TraitBase<ConcreteOp, Sequential> {};

/// Works on narrow numbers, which constant folding would widen.
template <typename ConcreteOp>
class Quantized : public OpTrait::TraitBase<ConcreteOp, Quantized> {};

namespace detail {
FailureOr<SymbolicType> inferArithmetic(ValueRange operands,
                                        ShapeContext &context);
LogicalResult verifyShapedOp(Operation *op);
FailureOr<Value> inferOrErase(OpBuilder &builder, Operation *op);
} // namespace detail
} // namespace kiln

#include "kiln/Dialect/Dialect.h.inc"
#include "kiln/Dialect/Enums.h.inc"
#include "kiln/Dialect/Interfaces.h.inc"
#define GET_OP_CLASSES
#include "kiln/Dialect/Ops.h.inc"

namespace kiln {

/// Creates an op from operands that may not suit it, as an importer must:
/// where `Op::create` would abort, this emits the verifier's error and fails.
/// Takes the op's operands and attributes, with each list of sizes split into
/// its values and its constants.
template <typename Op, typename... Args>
FailureOr<Value> tryCreate(OpBuilder &builder, Location loc, Args &&...args) {
  OpBuilder detached(builder.getContext());
  Type placeholder = RankedTensorType::get({}, builder.getF32Type());
  return detail::inferOrErase(builder, Op::create(detached, loc, placeholder,
                                                  std::forward<Args>(args)...));
}

/// The value that a reduction starts from, and pads with.
TypedAttr getIdentity(ReduceKind kind, Type elementType);

inline RankedTensorType getTensorType(Value tensor) {
  return cast<RankedTensorType>(tensor.getType());
}

} // namespace kiln
