// The host dialect and its ops.

#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace kiln::host {
using namespace mlir;

/// The op reads or writes tensor data, or needs memory for it, so it cannot run
/// before `host.arena`.
template <typename ConcreteOp>
class TouchesData : public OpTrait::TraitBase<ConcreteOp, TouchesData> {};

} // namespace kiln::host

#include "kiln/Dialect/Host/Dialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "kiln/Dialect/Host/Types.h.inc"
#define GET_OP_CLASSES
#include "kiln/Dialect/Host/Ops.h.inc"
