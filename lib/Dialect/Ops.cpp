// Registers the kiln dialect, and verifies what its shape functions do not.

#include "kiln/Dialect/Ops.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/TypicalSizes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Interfaces/ViewLikeInterface.h"

#include "kiln/Dialect/Dialect.cpp.inc"
#include "kiln/Dialect/Enums.cpp.inc"
#include "kiln/Dialect/Interfaces.cpp.inc"
#define GET_OP_CLASSES
#include "kiln/Dialect/Ops.cpp.inc"

namespace kiln {

void KilnDialect::initialize() {
  registerAttributes();
  addOperations<
#define GET_OP_LIST
#include "kiln/Dialect/Ops.cpp.inc"
      >();
}

Operation *KilnDialect::materializeConstant(OpBuilder &builder, Attribute value,
                                            Type type, Location loc) {
  if (auto elements = dyn_cast<ElementsAttr>(value))
    return ConstantOp::create(builder, loc, elements);
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

static LogicalResult verifyName(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() == kStateAttr)
    return success();
  if (attribute.getName() != kNameAttr)
    return op->emitError("unknown attribute ") << attribute.getName();
  if (!isa<StringAttr>(attribute.getValue()))
    return op->emitError() << kNameAttr << " must be a string";
  return success();
}

static LogicalResult verifyElements(ElementsAttr value,
                                    function_ref<InFlightDiagnostic()> fail) {
  if (isa<DenseIntOrFPElementsAttr>(value))
    return success();
  auto resource = dyn_cast<DenseResourceElementsAttr>(value);
  if (!resource)
    return fail() << "value must be dense or dense_resource";
  const AsmResourceBlob *blob = resource.getRawHandle().getBlob();
  int64_t bytes = value.getNumElements() * getByteWidth(value.getType());
  if (!blob || std::ssize(blob->getData()) != bytes)
    return fail() << "resource '" << resource.getRawHandle().getKey()
                  << "' must hold " << bytes << " bytes, but holds "
                  << (blob ? blob->getData().size() : 0);
  return success();
}

static LogicalResult verifyInitialValue(FunctionOpInterface function,
                                        unsigned argument, Attribute given) {
  auto fail = [&] {
    return emitError(function.getLoc())
           << kStateAttr << " of argument " << argument << ": ";
  };
  auto value = dyn_cast<ElementsAttr>(given);
  if (!value || value.getType() != function.getArgumentTypes()[argument] ||
      !value.getShapedType().hasStaticShape() ||
      !value.getElementType().isIntOrFloat())
    return fail() << "an initial value must have the argument's type, with no "
                     "dynamic size";
  return verifyElements(value, fail);
}

static LogicalResult verifyTypicalSizes(FunctionOpInterface function,
                                        unsigned argument, Attribute given) {
  auto tensor = dyn_cast<ShapedType>(function.getArgumentTypes()[argument]);
  auto sizes = dyn_cast<ArrayAttr>(given);
  auto isSize = [](Attribute size) {
    auto integer = dyn_cast<IntegerAttr>(size);
    return integer && integer.getType().isInteger(64) &&
           integer.getValue().isNonNegative();
  };
  if (!sizes || (tensor && !tensor.hasRank()) ||
      std::ssize(sizes) != (tensor ? tensor.getRank() : 1) ||
      !llvm::all_of(sizes, isSize))
    return function.emitError()
           << kTypicalAttr << " of argument " << argument
           << " must hold a size, or 0, for each dimension";
  return success();
}

LogicalResult KilnDialect::verifyRegionArgAttribute(Operation *op, unsigned,
                                                    unsigned argument,
                                                    NamedAttribute attribute) {
  if (attribute.getName() == kStateAttr &&
      !isa<UnitAttr, BoolAttr>(attribute.getValue()))
    return verifyInitialValue(cast<FunctionOpInterface>(op), argument,
                              attribute.getValue());
  if (attribute.getName() == kTypicalAttr)
    return verifyTypicalSizes(cast<FunctionOpInterface>(op), argument,
                              attribute.getValue());
  if (attribute.getName() != kDimsAttr)
    return verifyName(op, attribute);
  auto type = dyn_cast<ShapedType>(
      cast<FunctionOpInterface>(op).getArgumentTypes()[argument]);
  auto names = dyn_cast<ArrayAttr>(attribute.getValue());
  if (!type || !type.hasRank() || !names ||
      std::ssize(names) != type.getRank() ||
      !llvm::all_of(names, llvm::IsaPred<StringAttr>))
    return op->emitError() << kDimsAttr << " of argument " << argument
                           << " must hold one string for each dimension";
  return success();
}

LogicalResult
KilnDialect::verifyRegionResultAttribute(Operation *op, unsigned, unsigned,
                                         NamedAttribute attribute) {
  return verifyName(op, attribute);
}

/// The type that an op's shape function gives for its operands' types.
static FailureOr<RankedTensorType> inferStaticType(Operation *op) {
  ShapeContext context(op->getLoc(), op->getName().getStringRef());
  FailureOr<SymbolicType> type = cast<ShapedOpInterface>(op).inferType(context);
  if (failed(type))
    return failure();
  // Leaves room to count bytes, so that no later arithmetic on sizes overflows.
  int64_t scaledElements = 1 << 16;
  for (const Dim &dim : type->shape) {
    int64_t size = dim.getConstant().value_or(1);
    if (size < 0 ||
        llvm::MulOverflow(scaledElements, std::max<int64_t>(size, 1),
                          scaledElements))
      return context.fail("result shape " + toString(type->shape) +
                          " is negative or too large");
  }
  return type->getStaticType();
}

LogicalResult detail::verifyShapedOp(Operation *op) {
  FailureOr<RankedTensorType> type = inferStaticType(op);
  if (failed(type))
    return failure();
  if (*type != op->getResult(0).getType())
    return op->emitOpError("result must be ")
           << *type << ", not " << op->getResult(0).getType();
  return success();
}

FailureOr<Value> detail::inferOrErase(OpBuilder &builder, Operation *op) {
  OwningOpRef<Operation *> owner(op);
  for (Type type : op->getOperandTypes())
    if (!isa<RankedTensorType, IndexType>(type))
      return op->emitOpError("cannot take an operand of type ") << type;
  FailureOr<RankedTensorType> type = inferStaticType(op);
  if (failed(type))
    return failure();
  op->getResult(0).setType(*type);
  if (failed(op->getName().verifyInvariants(op)))
    return failure();
  return Value(builder.insert(owner.release())->getResult(0));
}

TypedAttr getIdentity(ReduceKind kind, Type elementType) {
  if (kind != ReduceKind::Max && kind != ReduceKind::Min)
    return getScalarAttr(elementType, kind == ReduceKind::Prod ? 1 : 0);
  bool lowest = kind == ReduceKind::Max;
  if (auto type = dyn_cast<FloatType>(elementType))
    return FloatAttr::get(type,
                          APFloat::getInf(type.getFloatSemantics(), lowest));
  unsigned width = elementType.getIntOrFloatBitWidth();
  bool isUnsigned = elementType.isUnsignedInteger();
  return IntegerAttr::get(elementType,
                          lowest ? APSInt::getMinValue(width, isUnsigned)
                                 : APSInt::getMaxValue(width, isUnsigned));
}

TypedAttr ConvOp::getBorderValue() {
  return getScalarAttr(getType().getElementType(), 0);
}

TypedAttr PoolOp::getBorderValue() {
  return getIdentity(getKind(), getType().getElementType());
}

TypedAttr QuantizedConvOp::getBorderValue() {
  return getScalarAttr(getInput().getType().getElementType(),
                       static_cast<double>(static_cast<int64_t>(getBorder())));
}

OpFoldResult ConstantOp::fold(FoldAdaptor) { return getValue(); }

LogicalResult ConstantOp::verify() {
  return verifyElements(getValue(), [&] { return emitOpError(); });
}

LogicalResult AssertOp::canonicalize(AssertOp op, PatternRewriter &rewriter) {
  if (!matchPattern(op.getCondition(), m_One()))
    return rewriter.notifyMatchFailure(op, "may fail");
  rewriter.eraseOp(op);
  return success();
}

static size_t countDynamicDims(ValueRange tensors) {
  size_t count = 0;
  for (Value tensor : tensors)
    count += getTensorType(tensor).getNumDynamicDims();
  return count;
}

Value LaunchOp::getResultSize(unsigned result, int64_t axis) {
  return getSizes()[countDynamicDims(getResults().take_front(result)) +
                    getTensorType(getResult(result)).getDynamicDimIndex(axis)];
}

LogicalResult LaunchOp::verify() {
  size_t expected = countDynamicDims(getResults());
  if (getSizes().size() != expected)
    return emitOpError("needs a size for each of the ")
           << expected << " dynamic dimensions of its results";
  if (getUpdates() &&
      !llvm::equal(getArguments().take_front(getNumResults()).getTypes(),
                   getResultTypes()))
    return emitOpError("updates its first operands, so they need the types of "
                       "its results");
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &tables) {
  if (!tables.lookupNearestSymbolFrom(*this, getKernel()))
    return emitOpError("calls ") << getKernel() << ", which does not exist";
  return success();
}

} // namespace kiln
