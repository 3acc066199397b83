// Guesses a buffer's rows from a load's stride, and checks each tile against
// them.

#include "Boxes.h"
#include "Tiles.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::gpu {

/// What the host can compute for an integer, and is right unless it overflows.
static std::optional<Dim> guessInteger(Value integer, ShapeAnalysis &shapes) {
  if (std::optional<int64_t> constant = getConstantIntValue(integer))
    return *constant;
  if (integer.getType().isIndex())
    if (Dim size = shapes.getIndex(integer); dependsOnlyOnSizes(size))
      return size;
  Operation *op = integer.getDefiningOp();
  if (isa_and_present<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op))
    return guessInteger(op->getOperand(0), shapes);
  if (!isa_and_present<arith::AddIOp, arith::MulIOp>(op))
    return std::nullopt;
  std::optional<Dim> lhs = guessInteger(op->getOperand(0), shapes);
  std::optional<Dim> rhs = guessInteger(op->getOperand(1), shapes);
  if (!lhs || !rhs)
    return std::nullopt;
  return isa<arith::AddIOp>(op) ? *lhs + *rhs : *lhs * *rhs;
}

std::optional<BufferMatrix> BufferMatrix::of(const Slice &slice, Axis inner,
                                             ShapeAnalysis &shapes) {
  constexpr int64_t kMaxBox = 256, kMaxSide = int64_t{1} << 30;
  Slice cut = slice;
  if (cut.view.axes.size() != 2 || !isa<BlockArgument>(cut.view.buffer) ||
      !makeWholeTile(cut))
    return std::nullopt;
  GlobalTile tile(cut);
  const Matrix &matrix = tile.matrix;
  if (!(matrix.type.isF16() || matrix.type.isBF16()) ||
      matrix.rows.size() != 1 || matrix.columns.size() != 1 ||
      matrix.getModes(inner)[0].stride != 1 || tile.shape.inner != inner ||
      tile.shape.getSize(getOther(inner)) > kMaxBox)
    return std::nullopt;

  bool isKnown = true;
  Dim stride = matrix.getModes(getOther(inner))[0].stride.substitute(
      [&](DimSymbol symbol) {
        std::optional<Dim> guess = symbol.value.getType().isIndex()
                                       ? guessInteger(symbol.value, shapes)
                                       : Dim(symbol);
        isKnown &= guess.has_value();
        return guess.value_or(1);
      });
  int64_t chunk = tile.shape.getChunk();
  if (!isKnown || (stride.isConstant() &&
                   (stride.isAtMost(0) || !isMultiple(stride, chunk))))
    return std::nullopt;
  // The map must be valid even where the guess is of no use.
  Dim columns =
      Dim::min(Dim::max(Dim::floorDiv(stride, chunk), 1), kMaxSide / chunk) *
      chunk;
  Dim length = Dim::product(shapes.getShape(matrix.buffer));
  return BufferMatrix{Dim::min(Dim::floorDiv(length, columns), kMaxSide),
                      columns};
}

bool mayBeBox(Value tile, Axis inner) {
  auto [source, swaps] = skipTranspositions(tile);
  inner = swaps ? getOther(inner) : inner;
  if (auto branch = source.getDefiningOp<scf::IfOp>())
    return mayBeBox(getYielded(source, branch.getThenRegion()), inner);
  ShapeAnalysis shapes;
  auto load = source.getDefiningOp<tile::LoadOp>();
  return load && BufferMatrix::of(Slice::of(load, shapes), inner, shapes);
}

void copyIfBox(WarpBuilder &t, const GlobalTile &tile,
               const BufferMatrix &whole, const SharedTile &target,
               Value barrier, function_ref<void()> otherwise) {
  using enum arith::CmpIPredicate;
  BlockBuilder &b = t.b;
  const MatrixShape &shape = tile.shape;
  Axis inner = shape.inner, outer = getOther(inner);
  Value rows, columns;
  b.hoist({}, [&] {
    rows = t.toInt(whole.rows);
    columns = t.toInt(whole.columns);
  });
  const Dim &stride = tile.matrix.getModes(outer)[0].stride;
  Dim start = b.pin(tile.matrix.offset + tile.getOrigin(outer) * stride +
                    tile.getOrigin(inner));
  Value row = b.make<arith::DivUIOp>(t.toInt(start), columns);
  Value column = b.make<arith::RemUIOp>(t.toInt(start), columns);

  auto compare = [&](arith::CmpIPredicate order, const Dim &x, const Dim &y) {
    return b.make<arith::CmpIOp>(order, b.materialize(x), b.materialize(y));
  };
  auto endsAlike = [&](Axis side, Value first, Value end) {
    int64_t size = shape.getSize(side);
    Dim own = getExtent(tile.matrix.getSize(side), tile.getOrigin(side), size);
    Value ofBox = b.make<arith::MinSIOp>(b.make<arith::SubIOp>(end, first),
                                         t.getInt(size));
    return compare(eq, own, t.toIndex(ofBox));
  };
  Value isBox;
  for (Value holds :
       {compare(eq, stride, t.toIndex(columns)),
        compare(ule, start, int64_t{UINT32_MAX}),
        t.isAligned(start, shape.getChunk()),
        b.make<arith::CmpIOp>(slt, row, rows), endsAlike(outer, row, rows),
        endsAlike(inner, column, columns)})
    isBox = t.both(isBox, holds);

  auto issue = [&] {
    int64_t span = shape.getSpan(), bytes = shape.elementBytes;
    Value map = b.addTensorMap({tile.matrix.buffer,
                                0,
                                {whole.columns, whole.rows},
                                {whole.columns * bytes},
                                {span, shape.getSize(outer)},
                                span * bytes});
    // The slot may last have been used by ordinary loads and stores.
    t.fenceAsyncProxy();
    t.arriveExpecting(barrier, shape.getBytes());
    for (int64_t first = 0; first < shape.getSize(inner); first += span)
      t.copyBox(t.getPanel(target, first), map,
                {b.make<arith::AddIOp>(column, t.getInt(first)), row}, barrier);
  };
  b.when(
      isBox, [&] { t.when(t.isFirstThread(), issue); },
      [&] {
        otherwise();
        t.when(t.isFirstThread(), [&] { t.arrive(barrier); });
      });
}

} // namespace kiln::gpu
