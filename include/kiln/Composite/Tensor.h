// The language in which operators are decomposed: tensors that combine as NumPy
// arrays do, as in `x * tanh(softplus(x))`, and build kiln ops as they go.
//
// A model may be nonsense, so any step may fail. The builder then keeps the
// first reason, and that step and all later ones give null tensors, which are
// safe to use. A decomposition needs to test for failure only before it indexes
// a shape or a list.
//
// Steps on small constants give constants, and steps on small lists of sizes
// give lists of `Dim`s, so shape arithmetic never becomes a kernel.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/OwningOpRef.h"

#include <optional>
#include <string>
#include <variant>

namespace kiln::composite {

class GraphBuilder;
using Ints = SmallVector<int64_t>;

/// The integers from `begin` up to `end`; none if that is not greater.
Ints getRange(int64_t begin, int64_t end);

/// A value of the graph. It is null after a failure, or for an omitted input.
class Tensor {
public:
  Tensor(GraphBuilder &builder, Value value = {})
      : builder(&builder), value(value) {}

  explicit operator bool() const { return static_cast<bool>(value); }
  GraphBuilder &getBuilder() const { return *builder; }
  Value getValue() const { return value; }

  Type getElementType() const;
  bool isFloat() const { return isa<FloatType>(getElementType()); }
  bool isBool() const { return getElementType().isInteger(1); }
  int64_t getRank() const;
  Shape getShape() const;
  /// A negative axis counts from the end.
  Dim getDim(int64_t axis) const;

  /// Applies an op whose one operand this is.
  template <typename Op, typename... Args>
  Tensor apply(const Args &...args) const;
  /// From f32 to 16 bits, this rounds only if a later op needs it to.
  Tensor cast(Type elementType) const;
  Tensor bitcast(Type elementType) const;
  /// Casts 16-bit floats to f32, and leaves other types alone.
  Tensor widen() const;

  Tensor reshape(ArrayRef<Dim> shape) const;
  /// Replaces `count` dimensions, from `axis` on, by `sizes`.
  Tensor reshape(int64_t axis, int64_t count, ArrayRef<Dim> sizes) const;
  Tensor unsqueeze(int64_t axis) const { return reshape(axis, 0, {1}); }
  Tensor squeeze(ArrayRef<int64_t> axes) const;
  /// Merges `count` dimensions, from `axis` on.
  Tensor merge(int64_t axis, int64_t count) const;
  Tensor flatten() const { return merge(0, getRank()); }
  /// Appends ones to the shape, so that when this broadcasts against a tensor
  /// of `rank`, its first dimension meets `axis`.
  Tensor alignTo(int64_t axis, int64_t rank) const;
  Tensor broadcast(ArrayRef<Dim> shape) const;
  /// Stretches the dynamic dimensions that may be 1 where `shape`'s are not, as
  /// ops do only for a static 1. The last `ignored` dimensions stay.
  Tensor stretchTo(ArrayRef<Dim> shape, int64_t ignored = 0) const;
  Tensor transpose(ArrayRef<int64_t> permutation) const;
  Tensor moveAxis(int64_t from, int64_t to) const;

  Tensor slice(ArrayRef<Dim> offsets, ArrayRef<Dim> sizes,
               ArrayRef<int64_t> strides) const;
  Tensor slice(int64_t axis, const Dim &offset, const Dim &size,
               int64_t stride = 1) const;
  /// Element `index` of `axis`, which is dropped.
  Tensor at(int64_t axis, const Dim &index) const;
  /// Pads the last dimensions, with zero by default. Negative amounts crop.
  Tensor pad(ArrayRef<Dim> low, ArrayRef<Dim> high, TypedAttr fill = {}) const;
  Tensor gather(Tensor indices, int64_t axis) const;
  /// `axes` is ascending, and stays with size 1.
  Tensor reduce(ReduceKind kind, ArrayRef<int64_t> axes) const;
  /// Reduces every element into a scalar.
  Tensor reduce(ReduceKind kind) const;

private:
  GraphBuilder *builder;
  Value value;
};

/// An operand of an elementwise step. A number or a size takes the element
/// type of the tensor that it meets.
class Operand {
public:
  Operand(Tensor tensor) : content(tensor) {}
  Operand(double number) : content(number) {}
  Operand(const Dim &size) : content(size) {}

  /// The two as tensors. At least one must be a tensor already.
  static std::pair<Tensor, Tensor> unify(const Operand &a, const Operand &b);

private:
  std::variant<Tensor, double, Dim> content;
};

Tensor operator+(const Operand &lhs, const Operand &rhs);
Tensor operator-(const Operand &lhs, const Operand &rhs);
Tensor operator*(const Operand &lhs, const Operand &rhs);
Tensor operator/(const Operand &lhs, const Operand &rhs);
Tensor operator%(const Operand &lhs, const Operand &rhs);
Tensor operator&(const Operand &lhs, const Operand &rhs);
Tensor operator|(const Operand &lhs, const Operand &rhs);
Tensor operator-(Tensor x);
Tensor pow(const Operand &base, const Operand &exponent);
Tensor maximum(const Operand &lhs, const Operand &rhs);
Tensor minimum(const Operand &lhs, const Operand &rhs);
Tensor clamp(Tensor x, const Operand &low, const Operand &high);
Tensor bitwise(BitwiseKind kind, const Operand &lhs, const Operand &rhs);
Tensor compare(CompareKind kind, const Operand &lhs, const Operand &rhs);
Tensor isEqual(const Operand &lhs, const Operand &rhs);
Tensor isLess(const Operand &lhs, const Operand &rhs);
Tensor isAtMost(const Operand &lhs, const Operand &rhs);
Tensor where(Tensor condition, const Operand &onTrue, const Operand &onFalse);
Tensor math(MathKind kind, Tensor x);
/// The matrix product, with NumPy's rules for vectors and batches.
Tensor matmul(Tensor lhs, Tensor rhs);
Tensor concat(ArrayRef<Tensor> tensors, int64_t axis);

/// A list of sizes, split as ops take it.
struct SizeList {
  SmallVector<Value> values;
  Ints constants;
};

class GraphBuilder {
public:
  explicit GraphBuilder(MLIRContext *context);

  /// Where ops are inserted; also makes types and attributes.
  OpBuilder ops;
  Location loc;

  /// Records why the current node cannot be compiled, unless that is known.
  void fail(const Twine &reason);
  bool require(bool condition, const Twine &reason);
  bool failed() const { return failure.has_value(); }
  std::optional<std::string> takeFailure();
  /// Requires a relation between sizes: now if they are known, or else when the
  /// model runs. In `message`, `{0}` and `{1}` stand for the two sides.
  void check(const Dim &lhs, ShapeConstraint::Relation relation, const Dim &rhs,
             const Twine &message);
  /// The same, but in a branch or loop only a run that gets there fails.
  void checkIfReached(const Dim &lhs, ShapeConstraint::Relation relation,
                      const Dim &rhs, const Twine &message);

  /// Has `build` append to `block`, the body of a branch or loop.
  void buildIn(Block *block, function_ref<void()> build);
  /// Takes an op whose results are unused out of the graph.
  void discard(Operation *op);

  /// Builds any op. `args` are those of `tryCreate`, with tensors for values.
  template <typename Op, typename... Args>
  Tensor create(const Args &...args) {
    return createFrom<Op>(unwrap(args)...);
  }
  Tensor getConstant(ElementsAttr value);
  Tensor getScalar(Type elementType, double value);
  Tensor getScalar(TypedAttr value);
  Tensor getFloats(ArrayRef<float> values);
  /// 0, 1, 2, ... as 64-bit integers.
  Tensor getIota(const Dim &size);
  /// A tensor of 64-bit integers that holds `sizes`.
  Tensor getSizes(ArrayRef<Dim> sizes);
  /// Stretches the dimensions of `tensors` that may be 1 only at run time, but
  /// not the last `ignored`, so that ops can broadcast them.
  void prepareBroadcast(MutableArrayRef<Tensor> tensors, int64_t ignored = 0);
  Shape getShape(Value tensor) { return analysis.getShape(tensor); }
  /// The size that an `index` operand holds.
  Dim getIndex(Value index) { return analysis.getIndex(index); }
  SizeList split(ArrayRef<Dim> sizes);

  /// The elements of an integer tensor. Those that depend on data are read when
  /// the model runs. `what` names the tensor in errors.
  Shape readSizes(Tensor tensor, const Twine &what);
  Dim readSize(Tensor tensor, const Twine &what);
  /// The elements of an integer tensor that must be known now.
  Ints readInts(Tensor tensor, const Twine &what);
  int64_t readInt(Tensor tensor, const Twine &what);

  /// `lhs < rhs ? onTrue : onFalse`, decided now if that is possible.
  Dim ifLess(const Dim &lhs, const Dim &rhs, const Dim &onTrue,
             const Dim &onFalse);
  Dim ifEqual(const Dim &lhs, const Dim &rhs, const Dim &onTrue,
              const Dim &onFalse);
  /// The shape that two shapes broadcast to.
  Shape broadcastShapes(ArrayRef<Dim> lhs, ArrayRef<Dim> rhs);
  /// Notes that these are a tensor's dimensions, and so are not negative.
  void noteDimensions(ArrayRef<Dim> shape);
  bool isDimension(const Dim &size) const;
  bool isAtMost(const Dim &lhs, const Dim &rhs) const;

private:
  /// A size that is chosen when the model runs.
  struct Choice {
    bool testsEquality;
    Dim lhs, rhs, onTrue, onFalse;
    Value result;
  };

  template <typename T>
  const T &unwrap(const T &argument) {
    return argument; // NOLINT(bugprone-return-const-ref-from-parameter)
  }
  Value unwrap(Tensor tensor);
  template <typename Op, typename... Args>
  Tensor createFrom(const Args &...args) {
    if (failed())
      return {*this};
    return simplify(tryCreate<Op>(ops, loc, args...));
  }
  Tensor simplify(FailureOr<Value> created);

  Value foldSizes(Operation *op);
  Value materialize(ArrayRef<Dim> elements, RankedTensorType type);
  std::optional<Shape> getKnownElements(Value tensor);
  Shape readElements(Value tensor, int depth);
  std::optional<Shape> evaluate(Operation *op, ArrayRef<Shape> operands);
  Dim choose(Choice choice);
  Dim broadcastDims(const Dim &lhs, const Dim &rhs);
  bool isBroadcastOf(const Dim &whole, const Dim &part) const;

  ShapeAnalysis analysis;
  std::optional<std::string> failure;
  /// Turns the verifiers' errors into the current node's failure.
  ScopedDiagnosticHandler diagnostics;
  /// The elements of the tensors that hold sizes, other than constants.
  DenseMap<Value, Shape> knownElements;
  DenseMap<std::pair<Value, Block *>, Shape> earlierReads;
  SmallVector<Dim> dimensions;
  SmallVector<Choice, 0> choices;
  /// Kept alive, since the tables above may hold their values.
  SmallVector<OwningOpRef<Operation *>, 0> discarded;
};

template <typename Op, typename... Args>
Tensor Tensor::apply(const Args &...args) const {
  return builder->create<Op>(*this, args...);
}

/// Whether a size comes from the values of a tensor, rather than from shapes.
bool dependsOnData(const Dim &size);

/// Whether a dimension may turn out to be 1 while the one it meets is not.
bool mayStretch(const Dim &size, const Dim &other);

} // namespace kiln::composite
