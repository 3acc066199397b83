// Non-maximum suppression, with the results of the greedy algorithm but a few
// launches for each block of boxes, and memory that is linear in their number.
//
// A group is one class of one image. The candidates of all groups form one
// list, by group and then by falling score, so many small groups cost no more
// than one large one. Each block of that list first loses the boxes that an
// earlier block suppresses, and then settles among its own.

#include "Expect.h"
#include "kiln/Composite/ControlFlow.h"
#include "kiln/Composite/Detection.h"
#include "kiln/Composite/Searches.h"

#include <cmath>

namespace kiln::composite {

constexpr int64_t kBlock = 256;

static Tensor getInteger(GraphBuilder &b, const Dim &size) {
  return b.getSizes(size).reshape({});
}

static Dim countTrue(Tensor mask) {
  GraphBuilder &b = mask.getBuilder();
  return b.readSize(mask.cast(b.ops.getI64Type()).reduce(ReduceKind::Sum),
                    "the count");
}

namespace {
/// Takes the sorted list a block at a time. Once a group has `limit` boxes, it
/// skips to the next, so a group may go over by part of a block.
class BlockWalk {
public:
  BlockWalk(Tensor iouThreshold, std::optional<Dim> limit)
      : b(iouThreshold.getBuilder()), iouThreshold(iouThreshold),
        limit(std::move(limit)) {}

  /// The places in the list that stay. `corners` is [4, entries], and `ends`
  /// says where each group ends, if there is a limit.
  Tensor run(Tensor corners, Tensor groups, Tensor ends) {
    Dim total = groups.getDim(0);
    corners = corners.pad({0}, {kBlock});
    groups = groups.pad({0}, {kBlock}, b.ops.getI64IntegerAttr(-1));
    // The rivals are the boxes kept so far in the group that a block starts in.
    auto step = [&](const Dim &, ArrayRef<Tensor> states) -> Iteration {
      Dim start = b.readSize(states[0], "the start"), next = start + kBlock;
      Tensor rivals = states[1], block = corners.slice(1, start, kBlock);
      Tensor own = groups.slice(0, start, kBlock);
      Tensor first = groups.at(0, start), following = groups.at(0, next);
      Tensor isBeaten =
          isAnyTrue(findOverlaps(block, rivals), 1, i32) & isEqual(own, first);
      Tensor stays =
          settle(block, own, isAtMost(0, own) & isEqual(isBeaten, 0));

      Dim lasts = b.readSize(isEqual(first, following), "the group");
      Tensor added = findTrue(stays & isEqual(own, following));
      rivals = concat({rivals.slice(1, 0, rivals.getDim(1) * lasts),
                       block.gather(added, 1)},
                      1);
      if (limit) {
        Dim count = rivals.getDim(1);
        Dim end = b.readSize(ends.gather(following, 0), "the end");
        next = b.ifLess(count, *limit, next, end);
        rivals = rivals.slice(1, 0, b.ifLess(count, *limit, count, 0));
      }
      return {.states = {getInteger(b, next), rivals},
              .items = {where(stays, b.getIota(kBlock) + start, -1)},
              .goesOn = b.ifLess(next, total, 1, 0)};
    };
    SmallVector<Tensor> results =
        buildLoop(b, total, {getInteger(b, 0), corners.slice(1, 0, 0)}, step);
    if (results.empty())
      return {b};
    Tensor places = results.back().flatten();
    return places.gather(findTrue(isAtMost(0, places)), 0);
  }

private:
  /// Which of a block's `candidates` stay: those that no earlier one that stays
  /// overlaps. Repeating that rule fixes at least one more box each time, and
  /// mostly all of them within a few.
  Tensor settle(Tensor block, Tensor groups, Tensor candidates) {
    Tensor order = b.getIota(kBlock).cast(i32);
    groups = groups.cast(i32);
    Tensor beats = findOverlaps(block, block) &
                   isLess(order.unsqueeze(1), order) &
                   isEqual(groups.unsqueeze(1), groups);
    auto step = [&](const Dim &, ArrayRef<Tensor> stays) -> Iteration {
      Tensor isBeaten =
          isAnyTrue(beats & stays[0].unsqueeze(1), 0, b.ops.getI8Type());
      Tensor next = candidates & isEqual(isBeaten, 0);
      return {.states = {next},
              .goesOn = countTrue(compare(CompareKind::Ne, next, stays[0]))};
    };
    SmallVector<Tensor> stays = buildLoop(b, kBlock, candidates, step);
    return stays.empty() ? Tensor(b) : stays[0];
  }

  /// Reduces a matrix in lanes of the given type.
  static Tensor isAnyTrue(Tensor mask, int64_t axis, Type lanes) {
    return isLess(0, mask.cast(lanes).reduce(ReduceKind::Max, axis))
        .squeeze(axis);
  }

  /// For [4, M] and [4, N] corners, the [M, N] pairs that overlap too much. The
  /// steps round as those of ONNX Runtime and torchvision do.
  Tensor findOverlaps(Tensor rows, Tensor columns) {
    auto getRow = [&](int64_t i) { return rows.at(0, i).unsqueeze(1); };
    // Unlike `maximum`, these are one instruction. A NaN still reaches the
    // area.
    auto greater = [](Tensor x, const Operand &y) {
      return where(isLess(y, x), x, y);
    };
    auto lesser = [](Tensor x, Tensor y) { return where(isLess(x, y), x, y); };
    auto getShared = [&](int64_t axis) {
      return greater(lesser(getRow(axis + 2), columns.at(0, axis + 2)) -
                         greater(getRow(axis), columns.at(0, axis)),
                     0);
    };
    auto getArea = [](Tensor x) {
      return (x.at(0, 2) - x.at(0, 0)) * (x.at(0, 3) - x.at(0, 1));
    };
    Tensor both = getArea(rows).unsqueeze(1) + getArea(columns);
    Tensor shared = getShared(0) * getShared(1);
    return isLess(iouThreshold, shared / (both - shared));
  }

  GraphBuilder &b;
  Type i32 = b.ops.getI32Type();
  Tensor iouThreshold;
  std::optional<Dim> limit;
};

/// Entries of the list: a group, and the number of a box in that group's image.
struct Entries {
  Tensor groups, boxes;

  Entries take(Tensor places) const {
    return {groups.gather(places, 0), boxes.gather(places, 0)};
  }
};

/// Lists the candidates of scores for every box in every group.
class Suppressor {
public:
  Suppressor(Tensor boxes, Tensor scores, Tensor iouThreshold,
             Tensor scoreThreshold, std::optional<Dim> limit)
      : b(boxes.getBuilder()), boxes(boxes), classes(scores.getDim(1)),
        scores(scores.merge(0, 2)), iouThreshold(iouThreshold),
        counts(
            getInteger(b, boxes.getDim(1)).broadcast(this->scores.getDim(0))),
        limit(std::move(limit)) {
    if (!scoreThreshold)
      return;
    Tensor passes = isLess(scoreThreshold, this->scores);
    counts = passes.cast(i64).reduce(ReduceKind::Sum, 1).squeeze(1);
    this->scores = where(passes, this->scores, -INFINITY);
  }

  /// A limit is mostly reached early, so only the best few of each group are
  /// sorted. If those run out, the next attempt takes four times as many.
  Entries run() {
    Dim most =
        Dim::max(b.readSize(counts.reduce(ReduceKind::Max), "the count"), 0);
    if (!limit)
      return suppress(most);
    auto attempt = [&](const Dim &, ArrayRef<Tensor> states) -> Iteration {
      Dim depth = Dim::min(b.readSize(states[0], "the depth"), most);
      Entries kept = suppress(depth);
      Tensor found = countEach(kept.groups);
      return {.states = {states[0] * 4, kept.groups, kept.boxes},
              .goesOn =
                  countTrue(isLess(found, *limit) & isLess(depth, counts))};
    };
    Tensor none = b.getIota(0), depth = getInteger(b, *limit * 2 + kBlock);
    SmallVector<Tensor> states =
        buildLoop(b, INT64_MAX, {depth, none, none}, attempt);
    if (states.empty())
      return {b, b};
    return applyLimit({states[1], states[2].reshape(states[1].getShape())});
  }

private:
  /// How often each group is listed.
  Tensor countEach(Tensor groups) {
    return getInteger(b, 0)
        .broadcast(counts.getShape())
        .apply<ScatterOp>(
            groups, getInteger(b, 1).broadcast(groups.getShape()), /*axis=*/0,
            ReduceKindAttr::get(b.ops.getContext(), ReduceKind::Sum));
  }

  /// An entry is over the limit if the one that many before it shares its
  /// group.
  Entries applyLimit(Entries kept) {
    Tensor before =
        kept.groups.pad(*limit, -*limit, b.ops.getI64IntegerAttr(-1));
    return kept.take(findTrue(isLess(before, kept.groups)));
  }

  /// The entries that stay, of the best `depth` in each group.
  Entries suppress(const Dim &depth) {
    Tensor places =
        findTrue(isLess(b.getIota(depth), counts.unsqueeze(1)).flatten());
    Tensor best = argsort(scores, 1, depth, /*isDescending=*/true);
    Entries list{places / depth, best.flatten().gather(places, 0)};
    Tensor rows = list.groups / classes * boxes.getDim(1) + list.boxes;
    Tensor corners = boxes.merge(0, 2).gather(rows, 0).transpose({1, 0});
    Tensor ends = b.create<ScanOp>(ReduceKind::Sum, minimum(counts, depth), 0);
    return list.take(
        BlockWalk(iouThreshold, limit).run(corners, list.groups, ends));
  }

  GraphBuilder &b;
  Type i64 = b.ops.getI64Type();
  Tensor boxes;
  Dim classes;
  /// [groups, boxes], and -inf for a box that is no candidate.
  Tensor scores;
  Tensor iouThreshold;
  /// How many candidates each group has.
  Tensor counts;
  std::optional<Dim> limit;
};
} // namespace

/// Nothing if the limit cannot matter; exporters spell that as a huge one.
static std::optional<Dim> readLimit(Tensor limit, const Dim &count) {
  if (!limit)
    return std::nullopt;
  Dim most = limit.getBuilder().readSize(limit.reshape({}), "the limit");
  if (count.isAtMost(most) || Dim(INT32_MAX).isAtMost(most))
    return std::nullopt;
  return Dim::max(Dim::min(most, count), 0);
}

static Tensor toScalar(Tensor x, Tensor model) {
  return x ? x.reshape({}).cast(model.getElementType()) : x;
}

Tensor suppressOverlaps(Tensor boxes, Tensor scores, Tensor iouThreshold,
                        Tensor scoreThreshold, Tensor limit) {
  GraphBuilder &b = boxes.getBuilder();
  if (!expectRank(scores, 3, "the scores"))
    return {b};
  Dim classes = scores.getDim(1), count = scores.getDim(2);
  boxes = expectShape(boxes, {scores.getDim(0), count, 4}, "the boxes").widen();
  scores = scores.widen();
  Entries kept =
      Suppressor(boxes, scores, toScalar(iouThreshold, boxes),
                 toScalar(scoreThreshold, scores), readLimit(limit, count))
          .run();
  Tensor groups = kept.groups.unsqueeze(1);
  return concat({groups / classes, groups % classes, kept.boxes.unsqueeze(1)},
                1);
}

Tensor suppressByLabel(Tensor boxes, Tensor scores, Tensor labels,
                       Tensor iouThreshold) {
  GraphBuilder &b = boxes.getBuilder();
  if (!expectRank(scores, 1, "the scores"))
    return {b};
  Dim count = scores.getDim(0);
  boxes = expectShape(boxes, {count, 4}, "the boxes").widen();
  Tensor byScore = argsort(scores, 0, count, /*isDescending=*/true);
  labels = expectShape(labels, count, "the labels").gather(byScore, 0);
  Tensor ranks = argsort(labels, 0, count);
  labels = labels.gather(ranks, 0);
  Tensor isNew = compare(CompareKind::Ne, labels, labels.pad({1}, {-1}));
  Tensor groups =
      b.create<ScanOp>(ReduceKind::Sum, isNew.cast(b.ops.getI64Type()), 0);
  Tensor corners = boxes.gather(byScore.gather(ranks, 0), 0).transpose({1, 0});
  BlockWalk walk(toScalar(iouThreshold, boxes), /*limit=*/std::nullopt);
  Tensor kept = ranks.gather(walk.run(corners, groups, /*ends=*/b), 0);
  return byScore.gather(kept.gather(argsort(kept, 0, kept.getDim(0)), 0), 0);
}

} // namespace kiln::composite
