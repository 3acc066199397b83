// Reads views and slices from the ops that spell them.

#include "kiln/Tile/Slices.h"

#include "kiln/Dialect/EntryPoint.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::codegen {

Dim getSize(ArrayRef<Mode> modes) {
  Dim size = 1;
  for (const Mode &mode : modes)
    size = size * mode.size;
  return size;
}

Modes coalesce(ArrayRef<Mode> modes) {
  Modes joined;
  for (Mode mode : modes) {
    if (mode.size == 1)
      continue;
    if (!joined.empty() && joined.back().stride == mode.stride * mode.size)
      mode.size = mode.size * joined.pop_back_val().size;
    joined.push_back(mode);
  }
  return joined;
}

static Shape getIndices(ArrayRef<OpFoldResult> indices, ShapeAnalysis &shapes) {
  return llvm::map_to_vector<4>(
      indices, [&](OpFoldResult index) { return shapes.getIndex(index); });
}

View View::of(Value value, ShapeAnalysis &shapes) {
  auto op = value.getDefiningOp<tile::ViewOp>();
  Shape numbers =
      getIndices(getMixedValues(op.getStaticNumbers(), op.getDynamicNumbers(),
                                op.getContext()),
                 shapes);
  ArrayRef<Dim> rest = numbers;
  View view{
      op.getBuffer(), op.getType().getElementType(), rest.consume_front(), {}};
  for (int64_t count : op.getModeCounts()) {
    Modes &modes = view.axes.emplace_back(count);
    for (Mode &mode : modes)
      mode = {rest.consume_front(), rest.consume_front()};
  }
  return view;
}

Dim getExtent(const Dim &size, const Dim &origin, int64_t tile) {
  auto isWhole = [&](const Dim &index) {
    return Dim::floorDiv(index, tile) * tile == index;
  };
  return size != 0 && isWhole(size) && isWhole(origin)
             ? tile
             : Dim::min(tile, size - origin);
}

bool isWholeRuns(const Dim &extent, int64_t run) {
  std::optional<std::pair<Dim, Dim>> least = extent.getMinOperands();
  return least
             ? isWholeRuns(least->first, run) && isWholeRuns(least->second, run)
             : Dim::floorDiv(extent, run) * run == extent;
}

Shape Slice::getBounds() const {
  Shape bounds;
  for (auto [modes, first, size] :
       llvm::zip_equal(getTileAxes(), getTileOrigin(), shape))
    bounds.push_back(getExtent(getSize(modes), first, size));
  return bounds;
}

SmallVector<OpFoldResult> getOrigin(Operation *access) {
  return llvm::TypeSwitch<Operation *, SmallVector<OpFoldResult>>(access)
      .Case<tile::LoadOp, tile::StoreOp>([](auto op) {
        return getMixedValues(op.getStaticOrigin(), op.getOrigin(),
                              op.getContext());
      });
}

template <typename Op>
static Shape getGivenExtents(Op op, ShapeAnalysis &shapes) {
  return getIndices(
      getMixedValues(op.getStaticExtents(), op.getExtents(), op.getContext()),
      shapes);
}

Slice Slice::of(Operation *access, ShapeAnalysis &shapes) {
  Slice slice = llvm::TypeSwitch<Operation *, Slice>(access)
                    .Case<tile::LoadOp, tile::StoreOp>([&](auto op) {
                      return Slice{View::of(op.getView(), shapes),
                                   getIndices(getOrigin(op), shapes),
                                   TileShape(tile::getShape(op.getTile())),
                                   getGivenExtents(op, shapes), op.getMask()};
                    });
  if (slice.extents.empty())
    slice.extents = slice.getBounds();
  return slice;
}

Shape getExtents(Operation *access, ShapeAnalysis &shapes) {
  return llvm::TypeSwitch<Operation *, Shape>(access)
      .Case<tile::GatherOp, tile::ScatterOp>([&](auto op) {
        return op.getStaticExtents().empty()
                   ? Shape(tile::getShape(op.getTile()))
                   : getGivenExtents(op, shapes);
      })
      .Default([&](Operation *op) { return Slice::of(op, shapes).extents; });
}

Value getMemory(Value buffer) {
  auto cast = buffer ? buffer.getDefiningOp<tile::ReinterpretOp>() : nullptr;
  return cast ? getMemory(cast.getSource()) : buffer;
}

Value getAccessedBuffer(Operation *op) {
  return getMemory(llvm::TypeSwitch<Operation *, Value>(op)
                       .Case<tile::LoadOp, tile::StoreOp>([](auto access) {
                         return access.getView()
                             .template getDefiningOp<tile::ViewOp>()
                             .getBuffer();
                       })
                       .Case<tile::GatherOp, tile::ScatterOp, tile::AtomicOp>(
                           [](auto access) { return access.getBuffer(); })
                       .Default(Value()));
}

Value getSplat(Value tile) {
  auto op = tile ? tile.getDefiningOp<tile::BroadcastOp>() : nullptr;
  return op && !tile::isTile(op.getSource()) ? op.getSource() : Value();
}

bool isZero(Value tile) {
  return matchPattern(tile, m_AnyZeroFloat()) || matchPattern(tile, m_Zero());
}

std::optional<Prefix> matchPrefix(Value mask, ShapeAnalysis &shapes) {
  auto less = mask.getDefiningOp<arith::CmpIOp>();
  auto iota = less ? less.getLhs().getDefiningOp<tile::IotaOp>() : nullptr;
  Value length = iota ? getSplat(less.getRhs()) : nullptr;
  if (!length || less.getPredicate() != arith::CmpIPredicate::slt)
    return std::nullopt;
  return Prefix{iota.getAxis(), shapes.getIndex(length)};
}

static bool allSymbols(const Dim &index, function_ref<bool(Value)> holds) {
  bool all = true;
  if (!index.isConstant())
    index.substitute([&](DimSymbol symbol) {
      all &= holds(symbol.value);
      return 1;
    });
  return all;
}

bool dependsOnlyOnSizes(const Dim &size) {
  return allSymbols(size, [](Value symbol) {
    auto kernel =
        dyn_cast<func::FuncOp>(symbol.getParentBlock()->getParentOp());
    return kernel &&
           llvm::is_contained(kernel.getArguments().drop_back(), symbol);
  });
}

bool isKnownAt(const Dim &index, Operation *op,
               const DominanceInfo &dominance) {
  return allSymbols(index, [&](Value symbol) {
    return dominance.properlyDominates(symbol, op);
  });
}

SmallVector<func::FuncOp> getTileKernels(ModuleOp module) {
  return llvm::filter_to_vector(getKernels(module), tile::isKernel);
}

} // namespace kiln::codegen
