// Turns gathers along rows into copies, where constant indices allow it. Until
// layouts are chosen, it is not known which gathers go along rows.

#include "GraphRewriter.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Target/Properties.h"

namespace kiln {
#define GEN_PASS_DEF_EXPANDGATHERSPASS
#include "kiln/Graph/Passes.h.inc"

/// None unless `op` takes constant places, all in range, from each row.
static std::optional<SmallVector<int64_t>> getPlaces(GatherOp op) {
  RankedTensorType input = op.getInput().getType();
  std::optional<ConstantData> data = getConstantData(op.getIndices());
  if (!data || data->type.getRank() != 1 || input.getRank() < 2 ||
      op.getAxis() + 1 != input.getShape().size() ||
      input.isDynamicDim(op.getAxis()) || isConstantTensor(op.getInput()))
    return std::nullopt;
  auto places =
      llvm::map_to_vector(llvm::seq(data->type.getNumElements()),
                          [&](int64_t i) { return data->getInteger(i); });
  auto isInRange = [&](int64_t place) {
    return place >= 0 && place < input.getShape().back();
  };
  if (places.empty() || !llvm::all_of(places, isInRange))
    return std::nullopt;
  return places;
}

/// gather(x, [0, 0, 1, 1, ...])  ->  reshape(concat(x[..., 1], x[..., 1]))
static LogicalResult repeatElements(GraphRewriter &rewriter, GatherOp op,
                                    ArrayRef<int64_t> places) {
  constexpr int64_t kMostCopies = 8;
  Shape shape = rewriter.shapes.getShape(op.getInput());
  int64_t size = shape.back().getStaticSize(),
          copies = std::ssize(places) / size;
  if (copies < 2 || copies > kMostCopies ||
      copies * size != std::ssize(places) ||
      llvm::any_of(llvm::seq(copies * size),
                   [&](int64_t i) { return places[i] != i / copies; }))
    return rewriter.notifyMatchFailure(op, "does not repeat each element");
  shape.push_back(1);
  Location loc = op.getLoc();
  SmallVector<Value> parts(copies, rewriter.reshape(loc, op.getInput(), shape));
  return rewriter.replace(
      op, rewriter.reshape(
              loc, rewriter.emit<ConcatOp>(loc, parts, std::ssize(shape) - 1),
              rewriter.shapes.getShape(op)));
}

/// gather(x, [2, 1, 0, 1, ..., n])  ->  concat(gather(x, [2, 1]), slice(x))
/// The run must be most of the row, as under a mirrored border.
static LogicalResult copyRun(GraphRewriter &rewriter, GatherOp op,
                             ArrayRef<int64_t> places) {
  constexpr int64_t kShortestRun = 16;
  int64_t count = std::ssize(places), begin = count / 2, end = begin + 1;
  while (begin > 0 && places[begin - 1] + 1 == places[begin])
    --begin;
  while (end < count && places[end - 1] + 1 == places[end])
    ++end;
  if (end - begin < std::max(kShortestRun, count / 2 + 1))
    return rewriter.notifyMatchFailure(op, "has no long run");

  Location loc = op.getLoc();
  Shape sizes = rewriter.shapes.getShape(op), offsets(sizes.size(), 0);
  SmallVector<Value> parts;
  auto addGather = [&](ArrayRef<int64_t> rest) {
    if (rest.empty())
      return;
    Value indices = ConstantOp::create(
        rewriter, loc, cast<ElementsAttr>(rewriter.getI64TensorAttr(rest)));
    parts.push_back(
        rewriter.emit<GatherOp>(loc, op.getInput(), indices, op.getAxis()));
  };
  addGather(places.take_front(begin));
  offsets.back() = places[begin];
  sizes.back() = end - begin;
  parts.push_back(rewriter.emit<SliceOp>(
      loc, op.getInput(), materialize(rewriter, loc, offsets),
      materialize(rewriter, loc, sizes),
      SmallVector<int64_t>(sizes.size(), 1)));
  addGather(places.drop_front(end));
  return rewriter.replace(op,
                          rewriter.emit<ConcatOp>(loc, parts, op.getAxis()));
}

namespace {
struct ExpandGathersPass : impl::ExpandGathersPassBase<ExpandGathersPass> {
  void runOnOperation() override {
    FailureOr<TargetProperties> target = getTargetProperties(getOperation());
    if (failed(target))
      return signalPassFailure();
    // Threads gather as fast as they copy.
    if (target->vectorBytes == 0)
      return;
    SmallVector<GatherOp> gathers;
    getOperation().walk([&](GatherOp op) {
      if (!op->use_empty())
        gathers.push_back(op);
    });
    GraphRewriter rewriter(getOperation());
    for (GatherOp op : gathers) {
      rewriter.setInsertionPoint(op);
      if (auto places = getPlaces(op);
          places && failed(repeatElements(rewriter, op, *places)))
        (void)copyRun(rewriter, op, *places);
    }
  }
};
} // namespace

} // namespace kiln
