// Lets a kernel skip the part of a tile that its masks turn off. A row of 781
// in a tile of 1,024 then costs 781 elements:
//
//   %x = load extent [1, %n]          %x = load extent [1, %n]
//   reduce <add> exp(%x)       ->     reduce <add> exp(%x) length %n
//                                       + exp(0) * (1024 - %n)
//
// TilePlan passes such lengths, and the extents of stores, back to all that
// they are computed from.

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Tile/TileBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"

namespace kiln {
#define GEN_PASS_DEF_CPUTRIMTILESPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace codegen;

/// The column from which on `tile` is zero, if it is a load or a mask that
/// says.
static std::optional<Dim> findEnd(Value tile, ShapeAnalysis &shapes) {
  if (auto load = tile.getDefiningOp<tile::LoadOp>())
    return getExtents(load, shapes).back();
  std::optional<Prefix> prefix = matchPrefix(tile, shapes);
  if (prefix && prefix->axis + 1 == tile::getShape(tile).size())
    return prefix->length;
  return std::nullopt;
}

static bool keepsColumns(Operation *op) {
  return op && op->getNumResults() == 1 &&
         (isa<tile::BroadcastOp>(op) ||
          OpTrait::hasElementwiseMappableTraits(op));
}

namespace {
/// Finds what each row of a tile repeats from one column on.
class TailFinder {
public:
  TailFinder(TileBuilder &b, Dim end) : b(b), end(std::move(end)) {}

  /// A scalar or a column, or null if the elements there may differ.
  Value get(Value tile) {
    if (!tile::isTile(tile) || tile::getShape(tile).back() == 1)
      return tile;
    if (!known.contains(tile)) {
      Value tail = compute(tile);
      known[tile] = tail;
    }
    return known[tile];
  }

private:
  Value compute(Value tile) {
    if (SplatElementsAttr splat; matchPattern(tile, m_Constant(&splat)))
      return b.make<arith::ConstantOp>(splat.getSplatValue<TypedAttr>());
    if (findEnd(tile, b.analysis) == end)
      return b.make<arith::ConstantOp>(
          b.getZeroAttr(getElementTypeOrSelf(tile)));
    Operation *op = tile.getDefiningOp();
    if (!keepsColumns(op))
      return nullptr;

    Values operands = llvm::map_to_vector(
        op->getOperands(), [&](Value operand) { return get(operand); });
    auto isKnownZero = [](Value tail) { return tail && isZero(tail); };
    if (isa<tile::BroadcastOp>(op))
      return operands[0];
    if (isa<arith::SelectOp>(op) && isKnownZero(operands[0]))
      return operands[2];
    if (isa<arith::AndIOp>(op) && llvm::any_of(operands, isKnownZero))
      return *llvm::find_if(operands, isKnownZero);
    return llvm::is_contained(operands, nullptr) ? nullptr
                                                 : b.map(op, operands)[0];
  }

  TileBuilder &b;
  Dim end;
  DenseMap<Value, Value> known;
};
} // namespace

/// The columns at which the loads and masks behind `tile` end.
static SmallVector<Dim> findEnds(Value tile, ShapeAnalysis &shapes) {
  int64_t size = tile::getShape(tile).back();
  SmallVector<Dim> ends;
  llvm::SetVector<Value> reached;
  reached.insert(tile);
  for (size_t i = 0; i < reached.size(); ++i) {
    Value next = reached[i];
    if (!tile::isTile(next) || tile::getShape(next).back() != size)
      continue;
    std::optional<Dim> end = findEnd(next, shapes);
    if (end && *end != size && !llvm::is_contained(ends, *end))
      ends.push_back(*end);
    if (keepsColumns(next.getDefiningOp()))
      reached.insert_range(next.getDefiningOp()->getOperands());
  }
  return ends;
}

/// `count` times `term`.
static Value multiplyByCount(TileBuilder &b, Value term, const Dim &count) {
  Type type = getElementTypeOrSelf(term);
  if (!isa<FloatType>(type))
    return b.map<arith::MulIOp>(
        term, b.convert<arith::IndexCastOp>(b.materialize(count), type));
  Value whole =
      b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(count));
  return b.map<arith::MulFOp>(term, b.make<arith::SIToFPOp>(type, whole));
}

static void trimReduction(TileBuilder &b, tile::ReduceOp op) {
  using enum vector::CombiningKind;
  Value source = op.getSource();
  if (op.getLength() || op.getAxis() + 1 != tile::getShape(source).size() ||
      llvm::is_contained({MUL, XOR}, op.getKind()))
    return;
  int64_t size = tile::getShape(source).back();
  b.setInsertionPoint(op);
  b.setLoc(op.getLoc());
  for (const Dim &end : findEnds(source, b.analysis)) {
    Value tail = TailFinder(b, end).get(source);
    if (!tail)
      continue;
    // A mask's length may lie outside its tile.
    Dim length = Dim::min(Dim::max(end, 0), size);
    if (op.getKind() == ADD)
      tail = multiplyByCount(b, tail, size - length);
    Value head = b.reduce(op.getKind(), source, op.getAxis(), length);
    Value all = b.combine(op.getKind(), head, tail);
    op.replaceAllUsesWith(
        b.map<arith::SelectOp>(b.isLess(length, size), all, head));
    return;
  }
}

/// Moves the arithmetic that gives `scalar` before `anchor`, if it is in the
/// same block and needs nothing from after it.
static bool hoistScalar(Value scalar, Operation *anchor) {
  Operation *op = scalar.getDefiningOp();
  if (!op || op->getBlock() != anchor->getBlock() ||
      op->isBeforeInBlock(anchor))
    return true;
  if (!isa<arith::ArithDialect>(op->getDialect()) || tile::isTile(scalar) ||
      !llvm::all_of(op->getOperands(), [&](Value operand) {
        return hoistScalar(operand, anchor);
      }))
    return false;
  op->moveBefore(anchor);
  return true;
}

/// A loop can only skip what a later store leaves out if it knows the extents.
static void hoistExtents(tile::StoreOp store) {
  for (Value extent : store.getExtents())
    for (Operation &earlier :
         llvm::make_range(store->getBlock()->begin(), store->getIterator()))
      if (isa<scf::ForOp, tile::DotOp>(earlier) &&
          llvm::any_of(earlier.getResults(), tile::isTile) &&
          hoistScalar(extent, &earlier))
        break;
}

namespace {
struct CpuTrimTilesPass : impl::CpuTrimTilesPassBase<CpuTrimTilesPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : getTileKernels(getOperation())) {
      SmallVector<tile::StoreOp> stores;
      SmallVector<tile::ReduceOp> reductions;
      kernel.walk([&](tile::StoreOp op) { stores.push_back(op); });
      kernel.walk([&](tile::ReduceOp op) { reductions.push_back(op); });
      llvm::for_each(stores, hoistExtents);
      if (reductions.empty())
        continue;
      KernelAnalysis analysis(kernel);
      TileBuilder b(analysis, kernel);
      for (tile::ReduceOp op : reductions)
        trimReduction(b, op);
      eraseDeadOps(kernel);
    }
  }
};
} // namespace

} // namespace kiln
