// Builds the ops of a tile kernel.

#pragma once

#include "kiln/Tile/LoopBuilder.h"
#include "kiln/Tile/Slices.h"

namespace kiln::codegen {

class TileBuilder : public LoopBuilder {
public:
  /// Fills `target` with the tile form of the kernel that `analysis` describes.
  /// For a pass that rewrites a tile kernel, the two are the same.
  TileBuilder(KernelAnalysis &analysis, func::FuncOp target);
  /// For a part of `target`. The caller defines the sizes and binds the
  /// buffers.
  struct Unbound {};
  TileBuilder(KernelAnalysis &analysis, func::FuncOp target, Unbound);
  /// Puts an argument, or a result counted after them, in `buffer`. Its views
  /// move by `offset`.
  void bind(unsigned index, Value buffer, const Dim &offset = 0);

  /// The buffer of an argument of the kernel on tensors, or of its result.
  Value getArgument(Value tensor);
  Value getResult(unsigned index);
  /// An access to such an argument, with an axis for each list of loops.
  View getView(const StridedAccess &memory, ArrayRef<ArrayRef<Loop>> axes);
  /// Private memory for `count` elements, as a view with no axes yet.
  View allocate(Type elementType, const Dim &count);

  Value load(const Slice &slice);
  /// Broadcasts `value` to the slice's shape.
  void store(Value value, const Slice &slice);
  Value gather(Value buffer, Type elementType, Value indices,
               ArrayRef<Dim> extents, Value mask);
  void scatter(Value tile, Value buffer, Value indices, Value mask);
  /// The element at `origin` of a view that has two axes or more.
  Value loadScalar(const View &view, ArrayRef<Dim> origin);
  /// Element `at` of an argument of the kernel on tensors, as an index.
  Value loadIndex(Value tensor, const Dim &at);
  void cached(const Dim &key, function_ref<void()> body);
  /// A loop with the promise of `tile::kDisjointAttr`.
  Values loopDisjoint(const Dim &count, ValueRange carried,
                      function_ref<Values(const Dim &, ValueRange)> body);
  void loopDisjoint(const Dim &count, function_ref<void(const Dim &)> body);

  Value getScalar(Type type, double value);
  /// A matrix with `first`, `first + 1`, ... along `axis`, and size 1 along the
  /// other.
  Value iota(int64_t axis, int64_t size, const Dim &first = 0);
  /// A scalar stays as it is if `shape` is empty.
  Value broadcast(Value value, ArrayRef<int64_t> shape);
  Value transpose(Value matrix);
  /// The element of a 1x1 tile.
  Value extract(Value matrix);

  /// An elementwise op, on scalars and tiles that it broadcasts to one shape.
  template <typename Op, typename... Args>
  Value map(Args... args) {
    TileShape shape;
    (join(shape, args), ...);
    return make<Op>(fit(args, shape)...);
  }
  /// The same for a copy of `op`.
  Values map(Operation *op, ValueRange operands);
  /// Grows `shape` so that `value` broadcasts to it.
  static void join(TileShape &shape, Value value);

  /// Only the first `k` terms count. `schedule` may be null.
  Value dot(Value lhs, Value rhs, Value accumulator, const Dim &k,
            Attribute schedule);
  /// One step of a reduction, as an elementwise op.
  Value combine(vector::CombiningKind kind, Value lhs, Value rhs);
  Value reduce(vector::CombiningKind kind, Value tile, int64_t axis,
               std::optional<Dim> length = std::nullopt);
  /// The running reduction along the rows of a matrix, and its last column.
  std::pair<Value, Value> scan(vector::CombiningKind kind, Value matrix);

private:
  template <typename Flag, typename = std::enable_if_t<std::is_enum_v<Flag>>>
  static void join(TileShape &, Flag) {}
  template <typename Arg>
  auto fit(Arg arg, ArrayRef<int64_t> shape) {
    if constexpr (std::is_enum_v<Arg>)
      return arg;
    else
      return broadcast(arg, shape);
  }

  struct IndexList {
    Values operands;
    SmallVector<int64_t> constants;
  };
  IndexList spell(ArrayRef<Dim> indices);
  IndexList spellExtents(const Slice &slice);
  Value createView(const View &view);
  /// Null if `length` is all of `size`.
  Value spellLength(const Dim &length, int64_t size);

  /// For each argument and result.
  Values buffers;
  DenseMap<Value, Dim> offsets;
};

} // namespace kiln::codegen
