// Evaluates shape arithmetic while the model is imported. ONNX spells it with
// the same operators as any other computation, so the evaluation works on the
// kiln ops that they become: small integer tensors are lists of `Dim`s.

#include "kiln/Composite/Tensor.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Evaluate.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::composite {

/// Larger tensors are data, whose constants the graph passes fold.
constexpr int64_t kMaxSizes = 64;
/// The most elements that can be read from a tensor as sizes or axes.
constexpr int64_t kMaxRead = 4096;

static bool hasAtMost(int64_t elements, Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.hasStaticShape() &&
         tensor.getNumElements() <= elements;
}

/// Narrower integers are left out because they wrap, and sizes do not.
static bool canHoldSizes(Type type) {
  if (!hasAtMost(kMaxSizes, type))
    return false;
  Type element = cast<ShapedType>(type).getElementType();
  return element.isSignlessInteger(64) || element.isSignlessInteger(32) ||
         element.isInteger(1);
}

static bool mayComputeSizes(Operation *op) {
  return isa<ShapedOpInterface>(op) &&
         canHoldSizes(op->getResultTypes().front()) &&
         llvm::all_of(op->getOperandTypes(), canHoldSizes);
}

//===----------------------------------------------------------------------===//
// Choices between sizes
//===----------------------------------------------------------------------===//

bool dependsOnData(const Dim &size) {
  bool found = false;
  size.substitute([&](DimSymbol symbol) {
    found |= symbol.value.getType().isIndex();
    return Dim(symbol);
  });
  return found;
}

void GraphBuilder::noteDimensions(ArrayRef<Dim> shape) {
  for (const Dim &size : shape)
    if (!size.isConstant() && !isDimension(size))
      dimensions.push_back(size);
}

bool GraphBuilder::isDimension(const Dim &size) const {
  return llvm::is_contained(dimensions, size);
}

bool GraphBuilder::isAtMost(const Dim &lhs, const Dim &rhs) const {
  return lhs.isAtMost(rhs) || (lhs.isAtMost(0) && isDimension(rhs));
}

Dim GraphBuilder::choose(Choice choice) {
  if (choice.onTrue == choice.onFalse)
    return choice.onTrue;
  // Equal choices must be one symbol, so that their results are known to agree.
  auto key = [](const Choice &c) {
    return std::tie(c.testsEquality, c.lhs, c.rhs, c.onTrue, c.onFalse);
  };
  Region *region = ops.getInsertionBlock()->getParent();
  for (Choice &earlier : choices)
    if (key(earlier) == key(choice) &&
        earlier.result.getParentRegion()->isAncestor(region))
      return Dim(DimSymbol{earlier.result});

  auto build = [&](const Dim &size) { return size.materializeValue(ops, loc); };
  Value lhs = build(choice.lhs), rhs = build(choice.rhs),
        onTrue = build(choice.onTrue), onFalse = build(choice.onFalse);
  Value holds =
      arith::CmpIOp::create(ops, loc,
                            choice.testsEquality ? arith::CmpIPredicate::eq
                                                 : arith::CmpIPredicate::slt,
                            lhs, rhs);
  choice.result = arith::SelectOp::create(ops, loc, holds, onTrue, onFalse);
  choices.push_back(choice);
  return Dim(DimSymbol{choice.result});
}

/// Whether `lhs < rhs` provably, without overflow at the ends of the range.
static bool isBelow(const GraphBuilder &builder, const Dim &lhs,
                    const Dim &rhs) {
  if (auto a = lhs.getConstant(), b = rhs.getConstant(); a && b)
    return *a < *b;
  return lhs != INT64_MAX && builder.isAtMost(lhs + 1, rhs);
}

Dim GraphBuilder::ifLess(const Dim &lhs, const Dim &rhs, const Dim &onTrue,
                         const Dim &onFalse) {
  if (isBelow(*this, lhs, rhs))
    return onTrue;
  if (isAtMost(rhs, lhs))
    return onFalse;
  return choose({/*testsEquality=*/false, lhs, rhs, onTrue, onFalse, {}});
}

Dim GraphBuilder::ifEqual(const Dim &lhs, const Dim &rhs, const Dim &onTrue,
                          const Dim &onFalse) {
  if (lhs == rhs)
    return onTrue;
  if (isBelow(*this, lhs, rhs) || isBelow(*this, rhs, lhs))
    return onFalse;
  return choose({/*testsEquality=*/true, lhs, rhs, onTrue, onFalse, {}});
}

/// The simplest size that is 1 exactly when `size` is: seq for min(seq, 512).
static Dim dropLimits(const Dim &size) {
  if (auto operands = size.getMinOperands()) {
    if (Dim(2).isAtMost(operands->first))
      return dropLimits(operands->second);
    if (Dim(2).isAtMost(operands->second))
      return dropLimits(operands->first);
  }
  return size;
}

bool mayStretch(const Dim &size, const Dim &other) {
  bool isEven = Dim::floorDiv(size, 2) * 2 == size;
  return !isEven && !Dim(2).isAtMost(size) &&
         dropLimits(size) != dropLimits(other);
}

/// Whether `whole` came from broadcasting `part` against other sizes.
bool GraphBuilder::isBroadcastOf(const Dim &whole, const Dim &part) const {
  auto getSymbol = [](const Dim &size) {
    Value found;
    if (size.isSymbol())
      size.substitute([&](DimSymbol symbol) {
        found = symbol.value;
        return Dim(symbol);
      });
    return found;
  };
  // A choice comes after those that it builds on. The last few say enough.
  constexpr int kMaxSteps = 16;
  int steps = 0;
  Value symbol = getSymbol(whole);
  for (const Choice &choice : llvm::reverse(choices)) {
    if (choice.result != symbol)
      continue;
    if (!choice.testsEquality || choice.rhs != 1 ||
        choice.onFalse != choice.lhs || ++steps > kMaxSteps)
      break;
    if (choice.lhs == part || choice.onTrue == part)
      return true;
    symbol = getSymbol(choice.lhs);
  }
  return whole == part;
}

Dim GraphBuilder::broadcastDims(const Dim &lhs, const Dim &rhs) {
  if (rhs == 1 || isBroadcastOf(lhs, rhs))
    return lhs;
  if (lhs == 1 || isBroadcastOf(rhs, lhs))
    return rhs;
  bool lhsStretches = mayStretch(lhs, rhs), rhsStretches = mayStretch(rhs, lhs);
  if (lhsStretches && rhsStretches)
    return ifEqual(lhs, 1, rhs, lhs);
  if (lhsStretches || rhsStretches)
    return lhsStretches ? rhs : lhs;
  return lhs.isConstant() || (lhs.isSymbol() && !rhs.isConstant()) ? lhs : rhs;
}

Shape GraphBuilder::broadcastShapes(ArrayRef<Dim> lhs, ArrayRef<Dim> rhs) {
  Shape shape(std::max(lhs.size(), rhs.size()), 1);
  for (ArrayRef<Dim> operand : {lhs, rhs})
    for (auto [size, other] :
         llvm::zip(llvm::reverse(shape), llvm::reverse(operand)))
      size = broadcastDims(size, other);
  return shape;
}

//===----------------------------------------------------------------------===//
// Evaluation of one op
//===----------------------------------------------------------------------===//

namespace {
/// Evaluates the elements of an op's result from those of its operands.
struct Evaluator {
  GraphBuilder &builder;
  Operation *op;
  ArrayRef<Shape> operands;

  ArrayRef<int64_t> getShape(size_t operand) const {
    return getTensorType(op->getOperand(operand)).getShape();
  }

  /// An operand's element, where `position` may be that of a broadcast of it.
  const Dim &load(size_t operand, ArrayRef<int64_t> position) const {
    ArrayRef<int64_t> shape = getShape(operand);
    int64_t offset = 0;
    for (auto [size, index] :
         llvm::zip(shape, position.take_back(shape.size())))
      offset = offset * size + (size == 1 ? 0 : index);
    return operands[operand][offset];
  }

  /// Rounds towards zero.
  std::optional<Dim> divide(const Dim &a, const Dim &b) const {
    if (b == 0 || !builder.isAtMost(0, b))
      return std::nullopt;
    Dim quotient = Dim::floorDiv(a, b);
    if (builder.isAtMost(0, a) || quotient * b == a)
      return quotient;
    return Dim::floorDiv(Dim::max(a, 0), b) - Dim::floorDiv(Dim::max(-a, 0), b);
  }

  Dim compare(CompareKind kind, const Dim &a, const Dim &b) const {
    using enum CompareKind;
    bool isNegated = kind == Ne || kind == Ge || kind == Le;
    Dim yes = isNegated ? 0 : 1, no = isNegated ? 1 : 0;
    if (kind == Eq || kind == Ne)
      return builder.ifEqual(a, b, yes, no);
    return kind == Lt || kind == Ge ? builder.ifLess(a, b, yes, no)
                                    : builder.ifLess(b, a, yes, no);
  }

  std::optional<Dim> combineBooleans(BitwiseKind kind, const Dim &a,
                                     const Dim &b) const {
    if (kind == BitwiseKind::And)
      return a * b;
    if (kind == BitwiseKind::Or)
      return a + b - a * b;
    if (kind == BitwiseKind::Xor)
      return a + b - 2 * a * b;
    return std::nullopt;
  }

  std::optional<Dim> compute(ArrayRef<int64_t> position) const {
    Dim a = load(0, position), b = load(operands.size() - 1, position);
    bool isBool = getTensorType(op->getResult(0)).getElementTypeBitWidth() == 1;
    return llvm::TypeSwitch<Operation *, std::optional<Dim>>(op)
        .Case([&](BroadcastOp) { return a; })
        .Case([&](CastOp) { return isBool ? builder.ifEqual(a, 0, 0, 1) : a; })
        .Case([&](NegOp) { return -a; })
        .Case([&](AbsOp) { return builder.ifLess(a, 0, -a, a); })
        .Case([&](AddOp) { return a + b; })
        .Case([&](SubOp) { return a - b; })
        .Case([&](MulOp) { return a * b; })
        .Case([&](DivOp) { return divide(a, b); })
        .Case([&](RemOp) {
          std::optional<Dim> quotient = divide(a, b);
          return quotient ? a - *quotient * b : quotient;
        })
        .Case([&](MinOp) { return Dim::min(a, b); })
        .Case([&](MaxOp) { return Dim::max(a, b); })
        .Case([&](CompareOp test) { return compare(test.getKind(), a, b); })
        .Case([&](SelectOp) {
          return builder.ifEqual(a, 0, b, load(1, position));
        })
        .Case([&](BitwiseOp logic) {
          return isBool ? combineBooleans(logic.getKind(), a, b) : std::nullopt;
        })
        .Default(std::nullopt);
  }

  std::optional<Dim> gather(int64_t axis, Ints position) const {
    size_t rank = getShape(1).size();
    auto index = load(1, ArrayRef(position).slice(axis, rank)).getConstant();
    int64_t size = getShape(0)[axis];
    if (!index || *index < -size || *index >= size)
      return std::nullopt;
    auto *first = position.begin() + axis;
    position.insert(position.erase(first, first + rank),
                    (*index + size) % size);
    return load(0, position);
  }

  std::optional<Dim> reduce(ReduceKind kind) const {
    if (!hasAtMost(1, op->getResultTypes().front()) || operands[0].empty())
      return std::nullopt;
    Dim total = operands[0].front();
    for (const Dim &next : llvm::drop_begin(operands[0]))
      total = kind == ReduceKind::Sum    ? total + next
              : kind == ReduceKind::Prod ? total * next
              : kind == ReduceKind::Max  ? Dim::max(total, next)
                                         : Dim::min(total, next);
    return total;
  }

  std::optional<Dim> evaluate(Ints position) const {
    if (isa<BroadcastOp>(op) || op->hasTrait<Pointwise>())
      return compute(position);
    return llvm::TypeSwitch<Operation *, std::optional<Dim>>(op)
        .Case([&](TransposeOp transpose) {
          return load(
              0, applyPermutation(position, invertPermutationVector(
                                                transpose.getPermutation())));
        })
        .Case([&](SliceOp slice) {
          for (auto [index, offset, stride] : llvm::zip_equal(
                   position, slice.getStaticOffsets(), slice.getStrides()))
            index = offset + index * stride;
          return load(0, position);
        })
        .Case([&](ConcatOp concat) {
          size_t axis = concat.getAxis(), operand = 0;
          while (position[axis] >= getShape(operand)[axis])
            position[axis] -= getShape(operand++)[axis];
          return load(operand, position);
        })
        .Case(
            [&](GatherOp lookUp) { return gather(lookUp.getAxis(), position); })
        .Case([&](ReduceOp reduction) { return reduce(reduction.getKind()); })
        .Default(std::nullopt);
  }
};
} // namespace

static SmallVector<Ints> getPositions(RankedTensorType type) {
  SmallVector<Ints> positions;
  for (int64_t offset : llvm::seq(type.getNumElements()))
    positions.push_back(delinearize(offset, computeStrides(type.getShape())));
  return positions;
}

std::optional<Shape> GraphBuilder::evaluate(Operation *op,
                                            ArrayRef<Shape> operands) {
  // Repeated products grow exponentially; no real size is this long.
  constexpr size_t kMaxSpelling = 2000;
  if (isa<ReshapeOp>(op))
    return operands.front();
  RankedTensorType type = getTensorType(op->getResult(0));
  Shape elements;
  for (const Ints &position : getPositions(type)) {
    auto element = Evaluator{*this, op, operands}.evaluate(position);
    if (!element || element->str().size() > kMaxSpelling)
      return std::nullopt;
    if (element->isConstant() && type.getElementTypeBitWidth() == 32)
      element = static_cast<int32_t>(*element->getConstant());
    elements.push_back(*element);
  }
  return elements;
}

//===----------------------------------------------------------------------===//
// Between tensors and sizes
//===----------------------------------------------------------------------===//

Value GraphBuilder::materialize(ArrayRef<Dim> elements, RankedTensorType type) {
  if (llvm::all_of(elements, std::mem_fn(&Dim::isConstant))) {
    int64_t width = getByteWidth(type);
    return ConstantOp::create(
        ops, loc, getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
          for (auto [i, value] : llvm::enumerate(getStaticShape(elements)))
            std::memcpy(&bytes[i * width], &value, width);
        }));
  }
  // These ops are removed again unless a computation on data uses them.
  SizeList list = split(elements);
  Value tensor = SizesOp::create(ops, loc, list.values,
                                 ops.getDenseI64ArrayAttr(list.constants));
  if (type.getRank() != 1)
    tensor = ReshapeOp::create(ops, loc, tensor, ValueRange(), type.getShape());
  if (tensor.getType() != type)
    tensor = CastOp::create(ops, loc, tensor, type.getElementType());
  knownElements[tensor] = Shape(elements);
  return tensor;
}

Tensor GraphBuilder::getSizes(ArrayRef<Dim> sizes) {
  return {*this, materialize(sizes, RankedTensorType::get(std::ssize(sizes),
                                                          ops.getI64Type()))};
}

std::optional<Shape> GraphBuilder::getKnownElements(Value tensor) {
  if (auto known = knownElements.find(tensor); known != knownElements.end())
    return known->second;
  std::optional<ConstantData> data = getConstantData(tensor);
  if (!data)
    return std::nullopt;
  return llvm::map_to_vector<4>(
      llvm::seq(data->type.getNumElements()),
      [&](int64_t i) { return Dim(data->getInteger(i)); });
}

Value GraphBuilder::foldSizes(Operation *op) {
  RankedTensorType type = getTensorType(op->getResult(0));
  if (!hasAtMost(kMaxSizes, type))
    return {};
  if (llvm::all_of(op->getOperands(), [](Value operand) {
        return operand.getDefiningOp<ConstantOp>() &&
               hasAtMost(kMaxRead, operand.getType());
      })) {
    FailureOr<ElementsAttr> value = kiln::evaluate(op);
    return succeeded(value) ? getConstant(*value).getValue() : Value();
  }
  if (!mayComputeSizes(op))
    return {};
  SmallVector<Shape, 3> operands;
  for (Value operand : op->getOperands()) {
    std::optional<Shape> elements = getKnownElements(operand);
    if (!elements)
      return {};
    operands.push_back(*elements);
  }
  std::optional<Shape> elements = evaluate(op, operands);
  return elements ? materialize(*elements, type) : Value();
}

/// Follows the arithmetic back a few steps, so that the known part of a list
/// stays known, and reads the rest when the model runs.
Shape GraphBuilder::readElements(Value tensor, int depth) {
  if (std::optional<Shape> known = getKnownElements(tensor))
    return *known;
  // Equal reads must be one symbol, but only where the first is in scope.
  std::pair key(tensor, ops.getInsertionBlock());
  if (auto earlier = earlierReads.find(key); earlier != earlierReads.end())
    return earlier->second;

  Operation *op = tensor.getDefiningOp();
  if (depth > 0 && op && mayComputeSizes(op) && !isa<ReduceOp>(op)) {
    auto operands =
        llvm::map_to_vector<3>(op->getOperands(), [&](Value operand) {
          return readElements(operand, depth - 1);
        });
    if (std::optional<Shape> elements = evaluate(op, operands))
      return earlierReads[key] = *elements;
  }
  RankedTensorType type = getTensorType(tensor);
  if (!type.getElementType().isSignlessInteger(64))
    tensor = CastOp::create(ops, loc, tensor, ops.getI64Type());
  Shape elements;
  for (const Ints &position : getPositions(type)) {
    auto indices = llvm::map_to_vector(position, [&](int64_t index) {
      return Dim(index).materializeValue(ops, loc);
    });
    Value element = tensor::ExtractOp::create(ops, loc, tensor, indices);
    elements.emplace_back(DimSymbol{
        arith::IndexCastOp::create(ops, loc, ops.getIndexType(), element)});
  }
  return earlierReads[key] = elements;
}

Shape GraphBuilder::readSizes(Tensor tensor, const Twine &what) {
  if (!require(static_cast<bool>(tensor), what + " is missing") ||
      !require(!tensor.isFloat(), what + " must hold integers") ||
      !require(hasAtMost(kMaxRead, tensor.getValue().getType()),
               what + " must be short, with a length known when compiling"))
    return {};
  return readElements(tensor.getValue(), /*depth=*/8);
}

Dim GraphBuilder::readSize(Tensor tensor, const Twine &what) {
  Shape sizes = readSizes(tensor, what);
  return require(sizes.size() == 1, what + " must be one number") ? sizes[0]
                                                                  : 0;
}

/// The name of a model input whose elements `tensor` is computed from.
static StringRef findInput(Value tensor) {
  llvm::SetVector<Value> sources;
  sources.insert(tensor);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (Operation *op = sources[i].getDefiningOp()) {
      if (!isa<tensor::DimOp>(op))
        sources.insert_range(op->getOperands());
      continue;
    }
    auto argument = cast<BlockArgument>(sources[i]);
    if (auto main = dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp()))
      return main.getArgAttrOfType<StringAttr>(argument.getArgNumber(),
                                               kNameAttr);
  }
  return {};
}

Ints GraphBuilder::readInts(Tensor tensor, const Twine &what) {
  Shape sizes = readSizes(tensor, what);
  if (llvm::all_of(sizes, std::mem_fn(&Dim::isConstant)))
    return getStaticShape(sizes);
  StringRef input = findInput(tensor.getValue());
  fail(what + " must be known when compiling, but depends on " +
       (input.empty() ? "a dynamic size; give the inputs fixed shapes"
                      : "input '" + input.str() + "'; make it an initializer"));
  return {};
}

int64_t GraphBuilder::readInt(Tensor tensor, const Twine &what) {
  Ints values = readInts(tensor, what);
  return require(values.size() == 1, what + " must be one number") ? values[0]
                                                                   : 0;
}

} // namespace kiln::composite
