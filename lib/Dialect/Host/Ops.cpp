// Verifies, folds and names the ops of the host dialect.

#include "kiln/Dialect/Host/Ops.h"
#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/MathExtras.h"

#include "kiln/Dialect/Host/Dialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "kiln/Dialect/Host/Types.cpp.inc"
#define GET_OP_CLASSES
#include "kiln/Dialect/Host/Ops.cpp.inc"

namespace kiln::host {

void HostDialect::initialize() {
  addTypes<BufferType>();
  addOperations<
#define GET_OP_LIST
#include "kiln/Dialect/Host/Ops.cpp.inc"
      >();
}

LogicalResult EntryOp::verifyRegions() {
  if (!llvm::hasSingleElement(getOps<ArenaOp>()))
    return emitOpError("needs exactly one 'host.arena'");

  bool isAfterArena = false;
  SmallVector<uint64_t> positions;
  for (Operation &op : *getBody()) {
    if (!isAfterArena && op.hasTrait<TouchesData>())
      return op.emitOpError("must come after 'host.arena'");
    if (isAfterArena && isa<InputOp, StateOp, OutputOp>(op))
      return op.emitOpError("must come before 'host.arena'");
    isAfterArena |= isa<ArenaOp>(op);
    llvm::TypeSwitch<Operation *>(&op).Case<OutputOp, PublishOp>(
        [&](auto output) { positions.push_back(output.getPosition()); });
  }
  llvm::sort(positions);
  if (!llvm::equal(positions, llvm::seq<uint64_t>(positions.size())))
    return emitOpError("must number its outputs from 0, each once");
  return success();
}

template <typename Op>
static LogicalResult verifySizes(Op op) {
  size_t expected = op.getTensorType().getNumDynamicDims();
  if (op.getSizes().size() != expected)
    return op.emitOpError("needs a size for each of its ")
           << expected << " dynamic dimensions";
  return success();
}

LogicalResult InputOp::verify() {
  if (std::ssize(getDimNames()) != getTensorType().getRank())
    return emitOpError("needs a name, or \"\", for each dimension");
  return verifySizes(*this);
}

LogicalResult OutputOp::verify() { return verifySizes(*this); }

LogicalResult PublishOp::verify() { return verifySizes(*this); }

LogicalResult WeightOp::verify() {
  auto type = dyn_cast<RankedTensorType>(getValue().getType());
  if (!type || !type.getElementType().isIntOrFloat() ||
      !isa<DenseElementsAttr, DenseResourceElementsAttr>(getValue()))
    return emitOpError("needs a dense tensor of numbers");
  if (auto resource = dyn_cast<DenseResourceElementsAttr>(getValue()))
    if (std::ssize(resource.getData()) !=
        type.getNumElements() * getByteWidth(type))
      return emitOpError("has a blob that is missing or of the wrong size");
  return success();
}

OpFoldResult BytesOp::fold(FoldAdaptor adaptor) {
  int64_t product = 1;
  for (Attribute operand : adaptor.getOperands()) {
    auto factor = dyn_cast_if_present<IntegerAttr>(operand);
    if (!factor || factor.getInt() < 0 ||
        llvm::MulOverflow(product, factor.getInt(), product))
      return {};
  }
  return IntegerAttr::get(getType(), product);
}

void InputOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getBuffer(), getTensorName());
  auto size = getSizes().begin();
  for (auto [axis, name] :
       llvm::enumerate(getDimNames().getAsValueRange<StringAttr>()))
    if (getTensorType().isDynamicDim(axis))
      setName(*size++, name.empty() ? "size" : name);
}

void OutputOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getBuffer(), getTensorName());
}

void ArenaOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getBuffer(), "arena");
}

} // namespace kiln::host
