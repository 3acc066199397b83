// Parses, prints and verifies the ops of the tile dialect.

#include "kiln/Dialect/Tile/Ops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/ViewLikeInterface.h"
#include "llvm/ADT/TypeSwitch.h"

#include "kiln/Dialect/Tile/Dialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "kiln/Dialect/Tile/Types.cpp.inc"

namespace kiln::tile {

void TileDialect::initialize() {
  addTypes<ViewType>();
  addOperations<
#define GET_OP_LIST
#include "kiln/Dialect/Tile/Ops.cpp.inc"
      >();
}

/// Each carried element of such a loop depends on no other.
static bool carriesElements(scf::ForOp loop) {
  return loop.getNumResults() > 0 &&
         llvm::all_equal(llvm::map_range(loop.getResults(), getShape)) &&
         loop.getBody()->getOps<TransposeOp>().empty();
}

bool isElementwise(Operation *op) {
  if (auto loop = dyn_cast<scf::ForOp>(op); loop && !carriesElements(loop))
    return false;
  if (isa<WhereOp, scf::IfOp, scf::ForOp>(op))
    return llvm::all_equal(llvm::map_range(op->getResults(), getShape)) &&
           llvm::all_of(op->getRegions(), [](Region &region) {
             return llvm::all_of(region.getOps(), [](Operation &nested) {
               return isElementwise(&nested);
             });
           });
  return OpTrait::hasElementwiseMappableTraits(op) ||
         isa<arith::ConstantOp, memref::DimOp, scf::YieldOp, BroadcastOp,
             GatherOp, IotaOp, LoadOp, ReinterpretOp, TransposeOp, ViewOp,
             YieldOp>(op);
}

//===----------------------------------------------------------------------===//
// Syntax
//===----------------------------------------------------------------------===//

using UnresolvedOperands = SmallVectorImpl<OpAsmParser::UnresolvedOperand>;

/// offset 0 axes [8 : 80, %n : 8], [24 : 1]
static ParseResult parseAxes(OpAsmParser &parser, UnresolvedOperands &operands,
                             DenseI64ArrayAttr &numbersAttr,
                             DenseI64ArrayAttr &countsAttr) {
  SmallVector<int64_t> numbers, counts;
  auto parseNumber = [&]() -> ParseResult {
    OpAsmParser::UnresolvedOperand operand;
    OptionalParseResult parsed = parser.parseOptionalOperand(operand);
    numbers.push_back(ShapedType::kDynamic);
    if (!parsed.has_value())
      return parser.parseInteger(numbers.back());
    operands.push_back(operand);
    return *parsed;
  };
  auto parseMode = [&] {
    ++counts.back();
    return failure(parseNumber() || parser.parseColon() || parseNumber());
  };
  auto parseAxis = [&] {
    counts.push_back(0);
    return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                          parseMode);
  };
  if (parser.parseKeyword("offset") || parseNumber() ||
      parser.parseKeyword("axes") || parser.parseCommaSeparatedList(parseAxis))
    return failure();
  numbersAttr = parser.getBuilder().getDenseI64ArrayAttr(numbers);
  countsAttr = parser.getBuilder().getDenseI64ArrayAttr(counts);
  return success();
}

static void printAxes(OpAsmPrinter &printer, Operation *, ValueRange operands,
                      ArrayRef<int64_t> numbers, ArrayRef<int64_t> counts) {
  auto operand = operands.begin();
  auto printNumber = [&] {
    if (int64_t number = numbers.consume_front(); ShapedType::isStatic(number))
      printer << number;
    else
      printer << *operand++;
  };
  printer << "offset ";
  printNumber();
  printer << " axes ";
  llvm::interleaveComma(counts, printer, [&](int64_t count) {
    printer << "[";
    llvm::interleaveComma(llvm::seq(count), printer, [&](int64_t) {
      printNumber();
      printer << " : ";
      printNumber();
    });
    printer << "]";
  });
}

static ParseResult parseExtents(OpAsmParser &parser,
                                UnresolvedOperands &operands,
                                DenseI64ArrayAttr &constants) {
  constants = parser.getBuilder().getDenseI64ArrayAttr({});
  if (parser.parseOptionalKeyword("extent"))
    return success();
  return parseDynamicIndexList(parser, operands, constants);
}

static void printExtents(OpAsmPrinter &printer, Operation *op,
                         OperandRange operands, ArrayRef<int64_t> constants) {
  if (constants.empty())
    return;
  printer << " extent ";
  printDynamicIndexList(printer, op, operands, constants);
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

static LogicalResult verifyStored(Operation *op, Value buffer, Type element) {
  Type stored = getElementTypeOrSelf(buffer);
  if (!cast<MemRefType>(buffer.getType()).getLayout().isIdentity())
    return op->emitOpError("needs a dense buffer");
  if (element.isInteger(1) ? stored.isInteger(8) : stored == element)
    return success();
  if (element.isInteger(1))
    return op->emitOpError("needs a buffer of 'i8' for booleans, not ")
           << stored;
  return op->emitOpError("sees ") << element << " in a buffer of " << stored;
}

LogicalResult ReinterpretOp::verify() {
  for (MemRefType type : {getSource().getType(), getType()})
    if (type.hasStaticShape() || !type.getLayout().isIdentity())
      return emitOpError("needs dense buffers of a dynamic size");
  return success();
}

LogicalResult ViewOp::verify() {
  ArrayRef<int64_t> counts = getModeCounts();
  if (counts.empty() || *llvm::min_element(counts) < 0)
    return emitOpError("needs at least one axis");
  if (failed(verifyListOfOperandsOrIntegers(
          *this, "offset, size and stride", 1 + 2 * llvm::sum_of(counts),
          getStaticNumbers(), getDynamicNumbers())))
    return failure();
  for (size_t i = 1; i < getStaticNumbers().size(); i += 2)
    if (int64_t size = getStaticNumbers()[i];
        size < 0 && ShapedType::isStatic(size))
      return emitOpError("has a negative size");
  return verifyStored(*this, getBuffer(), getType().getElementType());
}

template <typename Op>
static LogicalResult verifyExtents(Op op) {
  ArrayRef<int64_t> shape = getShape(op.getTile());
  ArrayRef<int64_t> extents = op.getStaticExtents();
  if (shape.empty() || llvm::is_contained(shape, 0))
    return op.emitOpError("needs a tile with an axis, and with elements");
  if (failed(verifyListOfOperandsOrIntegers(op, "extent",
                                            extents.empty() ? 0 : shape.size(),
                                            extents, op.getExtents())))
    return failure();
  for (auto [extent, size] : llvm::zip(extents, shape))
    if (ShapedType::isStatic(extent) && (extent < 0 || extent > size))
      return op.emitOpError("has an extent of ")
             << extent << " along an axis of " << size;
  return success();
}

template <typename Op>
static LogicalResult verifySlice(Op op) {
  auto view = op.getView().template getDefiningOp<ViewOp>();
  if (!view)
    return op.emitOpError("must take its view from a tile.view");
  size_t rank = view.getModeCounts().size();
  if (getShape(op.getTile()).size() > rank)
    return op.emitOpError("has a tile with more axes than its view");
  return failure(failed(verifyListOfOperandsOrIntegers(op, "index", rank,
                                                       op.getStaticOrigin(),
                                                       op.getOrigin())) ||
                 failed(verifyExtents(op)));
}

LogicalResult LoadOp::verify() { return verifySlice(*this); }
LogicalResult StoreOp::verify() { return verifySlice(*this); }

LogicalResult GatherOp::verify() {
  return failure(
      failed(verifyStored(*this, getBuffer(), getType().getElementType())) ||
      failed(verifyExtents(*this)));
}

LogicalResult ScatterOp::verify() {
  return failure(failed(verifyStored(*this, getBuffer(),
                                     getElementTypeOrSelf(getTile()))) ||
                 failed(verifyExtents(*this)));
}

LogicalResult AtomicOp::verify() {
  using enum arith::AtomicRMWKind;
  Type type = getElementTypeOrSelf(getTile());
  bool suits = false;
  if (type.isF32() || type.isF64())
    suits = llvm::is_contained({assign, addf, maxnumf, minnumf}, getKind());
  else if (type.isF16() || type.isBF16())
    suits = getKind() == addf;
  else if (type.isInteger(16))
    suits = getExpected() != nullptr;
  else if (type.isInteger(32) || type.isInteger(64))
    suits = llvm::is_contained(
        {assign, addi, andi, ori, xori, maxs, maxu, mins, minu}, getKind());
  if (!suits)
    return emitOpError("cannot combine ") << type << " in this way";
  if (getExpected() && (getKind() != assign || !type.isInteger()))
    return emitOpError("can only expect integers, for an assign");
  return verifyStored(*this, getBuffer(), type);
}

//===----------------------------------------------------------------------===//
// Shapes and arithmetic
//===----------------------------------------------------------------------===//

static LogicalResult verifyAxis(Operation *op, uint64_t axis, Value tile) {
  if (axis < getShape(tile).size())
    return success();
  return op->emitOpError("has no axis ") << static_cast<int64_t>(axis);
}

LogicalResult IotaOp::verify() { return verifyAxis(*this, getAxis(), *this); }

LogicalResult BroadcastOp::verify() {
  auto stretches = [](int64_t from, int64_t to) {
    return from == 1 || from == to;
  };
  ArrayRef<int64_t> from = getShape(getSource()), to = getShape(*this);
  if (isTile(getSource()) && !std::ranges::equal(from, to, stretches))
    return emitOpError("can only stretch axes of size 1");
  return success();
}

LogicalResult TransposeOp::verify() {
  if (getShape(*this).size() != 2 ||
      !llvm::equal(getShape(*this), llvm::reverse(getShape(getSource()))))
    return emitOpError("must take [M, N] to [N, M]");
  return success();
}

LogicalResult ArrangeOp::verify() {
  auto isCount = [](int64_t count) {
    return llvm::isPowerOf2_64(count) && llvm::isUInt<16>(count);
  };
  if (getShape(*this).size() != 2)
    return emitOpError("needs a matrix");
  for (ArrayRef<int64_t> counts : {getElements(), getLanes(), getWarps()})
    if (counts.size() != 2 || !llvm::all_of(counts, isCount))
      return emitOpError("needs pairs of powers of two, below 65536");
  return success();
}

LogicalResult DotOp::verify() {
  ArrayRef<int64_t> lhs = getShape(getLhs()), rhs = getShape(getRhs());
  ArrayRef<int64_t> sums = getShape(*this);
  if (sums.size() != 2 || rhs.size() != 2 || rhs[1] != sums[1] ||
      (lhs != ArrayRef({sums[0], rhs[0]}) &&
       lhs != ArrayRef({sums[0], rhs[0], sums[1]})))
    return emitOpError("must take [M, K] and [K, N] to [M, N]");
  Type wide = getType().getElementType();
  if (!wide.isIntOrFloat() || wide.isInteger(1))
    return emitOpError("cannot add up ") << wide;
  for (Value operand : {getLhs(), getRhs()})
    if (Type type = getElementTypeOrSelf(operand);
        type != wide &&
        !(isa<FloatType>(type) && isa<FloatType>(wide) &&
          type.getIntOrFloatBitWidth() < wide.getIntOrFloatBitWidth()))
      return emitOpError("cannot add products of ") << type << " to " << wide;
  return success();
}

static LogicalResult verifyReduction(Operation *op, vector::CombiningKind kind,
                                     uint64_t axis, Value total) {
  Value source = op->getOperand(0);
  if (failed(verifyAxis(op, axis, source)))
    return failure();
  SmallVector<int64_t> shape(getShape(source));
  shape[axis] = 1;
  if (cast<ShapedType>(source.getType()).clone(shape) != total.getType())
    return op->emitOpError("must keep its axis, with size 1");
  using enum vector::CombiningKind;
  Type type = getElementTypeOrSelf(source);
  bool isForFloats =
      llvm::is_contained({MINNUMF, MAXNUMF, MINIMUMF, MAXIMUMF}, kind);
  if (type.isIndex() ||
      (kind != ADD && kind != MUL && isForFloats != isa<FloatType>(type)))
    return op->emitOpError("cannot combine ") << type << " in this way";
  return success();
}

LogicalResult ReduceOp::verify() {
  return verifyReduction(*this, getKind(), getAxis(), getTile());
}

LogicalResult ScanOp::verify() {
  using enum vector::CombiningKind;
  if (getKind() == MINNUMF || getKind() == MAXNUMF)
    return emitOpError("cannot ignore NaN; use minimumf or maximumf");
  return verifyReduction(*this, getKind(), getShape(getSource()).size() - 1,
                         getTotal());
}

TypedAttr ReduceOp::getIdentity() {
  return tile::getIdentity(getKind(), getType().getElementType());
}

TypedAttr getIdentity(vector::CombiningKind kind, Type type) {
  using enum vector::CombiningKind;
  if (isa<FloatType>(type)) {
    bool isMax = kind == MAXNUMF || kind == MAXIMUMF;
    return FloatAttr::get(type, kind == ADD   ? -0.0
                                : kind == MUL ? 1.0
                                : isMax       ? -INFINITY
                                              : INFINITY);
  }
  unsigned bits = type.getIntOrFloatBitWidth();
  switch (kind) {
  case MUL:
    return IntegerAttr::get(type, APInt(bits, 1));
  case AND:
  case MINUI:
    return IntegerAttr::get(type, APInt::getAllOnes(bits));
  case MINSI:
    return IntegerAttr::get(type, APInt::getSignedMaxValue(bits));
  case MAXSI:
    return IntegerAttr::get(type, APInt::getSignedMinValue(bits));
  default:
    return IntegerAttr::get(type, APInt::getZero(bits));
  }
}

LogicalResult WhereOp::verifyRegions() {
  for (Region &side : getOperation()->getRegions()) {
    Block &block = side.front();
    if (block.empty() || !isa<YieldOp>(block.back()) ||
        block.back().getOperandTypes() != getResultTypes())
      return emitOpError("must yield its results on both sides");
  }
  if (getTiles().empty() || getShape(getTiles()[0]) != getShape(getCondition()))
    return emitOpError("needs results with the shape of its condition");
  if (!isElementwise(*this))
    return emitOpError("can only hold ops that work on each element alone");
  return success();
}

} // namespace kiln::tile

#define GET_OP_CLASSES
#include "kiln/Dialect/Tile/Ops.cpp.inc"
