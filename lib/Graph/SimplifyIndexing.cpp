// Rewrites that follow from knowing an integer tensor as a linear function of
// its position, as positions and the indices that build attention masks are.

#include "Simplify.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

/// Greater coefficients could overflow, and then would say nothing about order.
constexpr int64_t kMaxCoefficient = int64_t{1} << 31;
constexpr int kMaxDepth = 10;

namespace {
/// Element `i` of a tensor is `offset + sum(strides[a] * i[a])`.
struct LinearForm {
  Dim offset;
  Shape strides;

  bool isUniform() const {
    return llvm::count(strides, 0) == std::ssize(strides);
  }

  LinearForm operator*(const Dim &factor) const {
    return {offset * factor, llvm::map_to_vector<4>(strides, [&](const Dim &s) {
              return s * factor;
            })};
  }
  LinearForm operator+(LinearForm other) const {
    other.offset = other.offset + offset;
    for (auto [sum, stride] : llvm::zip_equal(other.strides, strides))
      sum = sum + stride;
    return other;
  }

  /// The least and the greatest element, if the tensor has any.
  std::optional<std::pair<Dim, Dim>> getRange(ArrayRef<Dim> shape) const {
    Dim least = offset, greatest = offset;
    for (auto [stride, size] : llvm::zip_equal(strides, shape)) {
      bool ascends = Dim(0).isAtMost(stride);
      if (!ascends && !stride.isAtMost(0))
        return std::nullopt;
      Dim &end = ascends ? greatest : least;
      end = end + stride * (size - 1);
    }
    return std::pair(least, greatest);
  }
};
} // namespace

using MaybeLinear = std::optional<LinearForm>;

static MaybeLinear analyze(Value tensor, size_t rank, ShapeAnalysis &shapes,
                           int depth = 0);

static bool isSmall(const Dim &dim) {
  auto size = dim.substitute([](DimSymbol) { return Dim(1); }).getConstant();
  return size && *size > -kMaxCoefficient && *size < kMaxCoefficient;
}

static MaybeLinear analyzeConstant(const ConstantData &data) {
  ArrayRef<int64_t> shape = data.type.getShape();
  if (data.isSplat)
    return LinearForm{data.getInteger(0), Shape(shape.size(), 0)};
  if (data.bytes.empty())
    return std::nullopt;
  SmallVector<int64_t> steps = computeStrides(shape), strides;
  for (auto [size, step] : llvm::zip_equal(shape, steps)) {
    int64_t first = data.getInteger(0),
            next = data.getInteger(size == 1 ? 0 : step);
    if (!isSmall(first) || !isSmall(next))
      return std::nullopt;
    strides.push_back(next - first);
  }
  for (int64_t i : llvm::seq(data.type.getNumElements()))
    if (data.getInteger(i) !=
        data.getInteger(0) + linearize(delinearize(i, steps), strides))
      return std::nullopt;
  return LinearForm{data.getInteger(0), Shape(ArrayRef(strides))};
}

/// Gives `axes` the strides that count through them in steps of `step`.
static void setRowMajor(LinearForm &form, ArrayRef<int64_t> axes,
                        ArrayRef<Dim> shape, Dim step) {
  for (int64_t axis : llvm::reverse(axes)) {
    form.strides[axis] = step;
    step = step * shape[axis];
  }
}

static bool isRowMajor(const LinearForm &form, ArrayRef<int64_t> axes,
                       ArrayRef<Dim> shape) {
  return llvm::adjacent_find(axes, [&](int64_t outer, int64_t inner) {
           return form.strides[outer] != form.strides[inner] * shape[inner];
         }) == axes.end();
}

static MaybeLinear analyzeReshape(const LinearForm &input, ArrayRef<Dim> from,
                                  ArrayRef<Dim> to) {
  auto groups = groupAxes(from, to);
  if (!groups)
    return std::nullopt;
  LinearForm form{input.offset, Shape(to.size(), 0)};
  for (const AxisGroup &group : *groups) {
    if (!isRowMajor(input, group.from, from))
      return std::nullopt;
    setRowMajor(form, group.to, to, input.strides[group.from.back()]);
  }
  return form;
}

static MaybeLinear analyzeMove(Operation *op, ShapeAnalysis &shapes,
                               int depth) {
  Shape from = shapes.getShape(op->getOperand(0));
  MaybeLinear form = analyze(op->getOperand(0), from.size(), shapes, depth);
  if (!form)
    return std::nullopt;
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return analyzeReshape(*form, from, shapes.getShape(reshape));
  if (auto broadcast = dyn_cast<BroadcastOp>(op))
    return form->isUniform() || isImplicit(broadcast, shapes) ? form
                                                              : std::nullopt;
  if (auto transpose = dyn_cast<TransposeOp>(op)) {
    applyPermutationToVector(form->strides, transpose.getPermutation());
    return form;
  }
  auto slice = cast<SliceOp>(op);
  for (auto [stride, offset, step] : llvm::zip_equal(
           form->strides, slice.getMixedOffsets(), slice.getStrides())) {
    form->offset = form->offset + stride * shapes.getIndex(offset);
    stride = stride * step;
  }
  return form;
}

static MaybeLinear analyzeArithmetic(Operation *op, ShapeAnalysis &shapes,
                                     int depth) {
  size_t rank = getTensorType(op->getResult(0)).getRank();
  MaybeLinear lhs = analyze(op->getOperand(0), rank, shapes, depth);
  MaybeLinear rhs = lhs ? analyze(op->getOperand(1), rank, shapes, depth) : lhs;
  if (!rhs)
    return std::nullopt;
  if (!isa<MulOp>(op))
    return *lhs + *rhs * (isa<SubOp>(op) ? -1 : 1);
  if (lhs->isUniform())
    return *rhs * lhs->offset;
  return rhs->isUniform() ? MaybeLinear(*lhs * rhs->offset) : std::nullopt;
}

/// The form of `tensor` once it is broadcast to `rank`.
static MaybeLinear analyze(Value tensor, size_t rank, ShapeAnalysis &shapes,
                           int depth) {
  Operation *op = tensor.getDefiningOp();
  Type type = getTensorType(tensor).getElementType();
  // Arithmetic on narrower integers wraps too soon.
  if (!op || depth++ > kMaxDepth ||
      !(type.isSignlessInteger(64) ||
        (type.isSignlessInteger(32) && isa<ConstantOp>(op))))
    return std::nullopt;
  Shape shape = shapes.getShape(tensor);
  MaybeLinear form =
      llvm::TypeSwitch<Operation *, MaybeLinear>(op)
          .Case([&](ConstantOp) {
            return analyzeConstant(*getConstantData(tensor));
          })
          .Case([&](IotaOp) {
            LinearForm iota{0, shape};
            setRowMajor(iota, llvm::to_vector(llvm::seq(std::ssize(shape))),
                        shape, 1);
            return iota;
          })
          .Case([&](SizesOp sizes) -> MaybeLinear {
            if (shape[0] != 1)
              return std::nullopt;
            return LinearForm{shapes.getIndex(sizes.getMixedSizes()[0]), {}};
          })
          .Case<ReshapeOp, BroadcastOp, TransposeOp, SliceOp>(
              [&](auto) { return analyzeMove(op, shapes, depth); })
          .Case<AddOp, SubOp, MulOp>(
              [&](auto) { return analyzeArithmetic(op, shapes, depth); })
          .Default(std::nullopt);
  if (!form || !isSmall(form->offset) || !llvm::all_of(form->strides, isSmall))
    return std::nullopt;
  form->strides.insert(form->strides.begin(), rank - form->strides.size(), 0);
  for (auto [stride, size] :
       llvm::zip(llvm::reverse(form->strides), llvm::reverse(shape)))
    if (size == 1)
      stride = 0;
  return form;
}

/// compare(a, b)  ->  true or false, where the range of `a - b` decides it.
static LogicalResult decideComparison(GraphRewriter &rewriter, CompareOp op) {
  Shape shape = rewriter.shapes.getShape(op);
  MaybeLinear lhs = analyze(op.getLhs(), shape.size(), rewriter.shapes);
  MaybeLinear rhs =
      lhs ? analyze(op.getRhs(), shape.size(), rewriter.shapes) : lhs;
  auto range = rhs ? (*lhs + *rhs * -1).getRange(shape) : std::nullopt;
  if (!range)
    return rewriter.notifyMatchFailure(op, "the operands' ranges are unknown");

  using enum CompareKind;
  auto [least, greatest] = *range;
  auto isOneOf = [&](std::initializer_list<CompareKind> kinds) {
    return llvm::is_contained(kinds, op.getKind());
  };
  // What the comparison gives for each sign that the difference may have.
  SmallVector<bool, 3> outcomes;
  if (!Dim(0).isAtMost(least))
    outcomes.push_back(isOneOf({Ne, Lt, Le}));
  if (!greatest.isAtMost(0))
    outcomes.push_back(isOneOf({Ne, Gt, Ge}));
  if (!Dim(1).isAtMost(least) && !greatest.isAtMost(-1))
    outcomes.push_back(isOneOf({Eq, Le, Ge}));
  if (outcomes.empty() || !llvm::all_equal(outcomes))
    return rewriter.notifyMatchFailure(op, "the result may vary");
  return rewriter.replace(op, createScalar(rewriter, op.getLoc(),
                                           rewriter.getI1Type(), outcomes[0]));
}

/// `shape` with dimension `axis` replaced by `sizes`.
static Shape splice(Shape shape, int64_t axis, ArrayRef<Dim> sizes) {
  shape.insert(shape.erase(shape.begin() + axis), sizes.begin(), sizes.end());
  return shape;
}

static Value sliceAxis(GraphRewriter &rewriter, Location loc, Value tensor,
                       int64_t axis, const Dim &offset, const Dim &count,
                       int64_t step) {
  Shape sizes = rewriter.shapes.getShape(tensor), offsets(sizes.size(), 0);
  SmallVector<int64_t> strides(sizes.size(), 1);
  std::tie(offsets[axis], sizes[axis], strides[axis]) =
      std::tie(offset, count, step);
  SmallVector<OpFoldResult> starts = materialize(rewriter, loc, offsets);
  return rewriter.emit<SliceOp>(loc, tensor, starts,
                                materialize(rewriter, loc, sizes), strides);
}

/// gather(x, evenly spaced indices)  ->  slice(x), reshaped and broadcast.
static LogicalResult gatherBySlice(GraphRewriter &rewriter, GatherOp op) {
  Shape counts = rewriter.shapes.getShape(op.getIndices());
  MaybeLinear form = analyze(op.getIndices(), counts.size(), rewriter.shapes);
  auto range = form ? form->getRange(counts) : std::nullopt;
  if (!range || llvm::is_contained(counts, 0))
    return rewriter.notifyMatchFailure(op, "indices are not linear");
  SmallVector<int64_t> varying;
  for (auto [axis, count] : llvm::enumerate(counts)) {
    if (form->strides[axis] != 0)
      varying.push_back(axis);
    else
      count = 1;
  }
  std::optional<int64_t> step =
      varying.empty() ? 1 : form->strides[varying.back()].getConstant();
  if (!step || !isRowMajor(*form, varying, counts))
    return rewriter.notifyMatchFailure(op, "indices are not evenly spaced");

  auto [least, greatest] = *range;
  auto axis = static_cast<int64_t>(op.getAxis());
  Shape input = rewriter.shapes.getShape(op.getInput());
  const Dim &size = input[axis];
  if (!Dim(0).isAtMost(least) && !greatest.isAtMost(-1))
    return rewriter.notifyMatchFailure(op, "indices may differ in sign");
  if (size.isAtMost(greatest) || least.isAtMost(-size - 1))
    return rewriter.notifyMatchFailure(op, "indices are out of range");

  // Reshaping first, where that is possible, lets the consumer read the slice
  // in place.
  Location loc = op.getLoc();
  Value source = op.getInput();
  int64_t position = 0;
  if (!counts.empty() && varying.size() <= 1) {
    Shape spread(counts.size(), 1);
    position = varying.empty() ? 0 : varying.front();
    spread[position] = size;
    source = rewriter.reshape(loc, source, splice(input, axis, spread));
  }
  Dim start = Dim(0).isAtMost(least) ? form->offset : form->offset + size;
  Value slice = sliceAxis(rewriter, loc, source, axis + position, start,
                          Dim::product(counts), *step);
  return rewriter.replace(
      op, rewriter.reshape(loc, slice, splice(input, axis, counts)));
}

/// gather(a + b * iota(n), i)  ->  a + b * (i < 0 ? i + n : i)
/// The check of `i` is an op of its own by now, and stays.
static LogicalResult computeLookup(GraphRewriter &rewriter, GatherOp op) {
  Shape table = rewriter.shapes.getShape(op.getInput());
  Type i64 = rewriter.getI64Type();
  MaybeLinear form = table.size() == 1 && op.getType().getElementType() == i64
                         ? analyze(op.getInput(), 1, rewriter.shapes)
                         : std::nullopt;
  if (!form)
    return rewriter.notifyMatchFailure(op, "the table is not linear");
  Location loc = op.getLoc();
  auto toTensor = [&](const Dim &size) {
    Value list = rewriter.emit<SizesOp>(loc, materialize(rewriter, loc, size));
    return rewriter.reshape(loc, list, {});
  };
  Value index = rewriter.emit<CastOp>(loc, op.getIndices(), i64);
  Value isNegative =
      rewriter.emit<CompareOp>(loc, CompareKind::Lt, index, toTensor(0));
  Value wrapped = rewriter.emit<AddOp>(loc, index, toTensor(table[0]));
  index = rewriter.emit<SelectOp>(loc, isNegative, wrapped, index);
  index = rewriter.emit<MulOp>(loc, index, toTensor(form->strides[0]));
  return rewriter.replace(
      op, rewriter.emit<AddOp>(loc, index, toTensor(form->offset)));
}

/// The greatest or least of linear indices  ->  arithmetic on sizes, so that
/// checking the indices of a gather takes no kernel.
static LogicalResult computeExtreme(GraphRewriter &rewriter,
                                    arith::IndexCastOp op) {
  auto extract = op.getIn().getDefiningOp<tensor::ExtractOp>();
  auto reduce =
      extract ? extract.getTensor().getDefiningOp<ReduceOp>() : nullptr;
  if (!reduce || !extract.getType().isInteger(64) ||
      std::ssize(reduce.getAxes()) != reduce.getType().getRank() ||
      !llvm::is_contained({ReduceKind::Max, ReduceKind::Min}, reduce.getKind()))
    return rewriter.notifyMatchFailure(op, "not the extreme of a whole tensor");
  Shape shape = rewriter.shapes.getShape(reduce.getInput());
  MaybeLinear form = analyze(reduce.getInput(), shape.size(), rewriter.shapes);
  auto range = form ? form->getRange(shape) : std::nullopt;
  if (!range)
    return rewriter.notifyMatchFailure(op, "the range is unknown");

  Location loc = op.getLoc();
  auto emit = [&](const Dim &dim) {
    return dim.materializeValue(rewriter, loc);
  };
  bool isMax = reduce.getKind() == ReduceKind::Max;
  Value count = emit(Dim::product(shape)), zero = emit(0);
  Value isEmpty = arith::CmpIOp::create(rewriter, loc, arith::CmpIPredicate::eq,
                                        count, zero);
  Value identity = emit(isMax ? INT64_MIN : INT64_MAX);
  Value extreme = emit(isMax ? range->second : range->first);
  rewriter.replaceOpWithNewOp<arith::SelectOp>(op, isEmpty, identity, extreme);
  return success();
}

void addIndexingTransforms(TransformSet &set) {
  set.add(decideComparison, gatherBySlice, computeLookup, computeExtreme);
}

} // namespace kiln
