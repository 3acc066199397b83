// Binary search, and the distinct slices of a tensor from a sort.

#include "kiln/Composite/Searches.h"
#include "kiln/Composite/ControlFlow.h"

namespace kiln::composite {

static Tensor fillIntegers(GraphBuilder &b, ArrayRef<Dim> shape, double value) {
  return b.getScalar(b.ops.getI64Type(), value).broadcast(shape);
}

Tensor argsort(Tensor x, int64_t axis, const Dim &count, bool isDescending) {
  SizeList first = x.getBuilder().split(count);
  return x.apply<ArgsortOp>(axis, first.values, first.constants, isDescending);
}

Tensor findTrue(Tensor mask) {
  GraphBuilder &b = mask.getBuilder();
  Dim count = b.readSize(mask.cast(b.ops.getI64Type()).reduce(ReduceKind::Sum),
                         "the count");
  b.noteDimensions(count);
  return argsort(mask, 0, count, /*isDescending=*/true);
}

//===----------------------------------------------------------------------===//
// Binary search
//===----------------------------------------------------------------------===//

Tensor searchSorted(Tensor sorted, Tensor values, bool countsEqual) {
  GraphBuilder &b = sorted.getBuilder();
  int64_t last = sorted.getRank() - 1;
  if (!b.require(last == 0 || (last > 0 && values.getRank() == last + 1),
                 "the sorted tensor must be a list, or have the values' rank"))
    return {b};
  Shape shape = values.getShape(), rows = sorted.getShape();
  Dim length = rows.pop_back_val();
  for (auto [size, other] : llvm::zip_first(rows, shape))
    b.check(size, ShapeConstraint::Equal, other,
            "there are {0} sorted rows, but {1} of values");
  Tensor starts = b.getIota(Dim::product(rows)).reshape(rows) * length;
  if (last > 0)
    starts = starts.unsqueeze(last);

  // Each answer lies between `low` and `high`, which start `length` apart.
  Tensor low = fillIntegers(b, shape, 0), high = low + length;
  auto halve = [&](Tensor &from, Tensor &to) {
    Tensor middle = bitwise(BitwiseKind::Shr, from + to, 1);
    Tensor found =
        sorted.flatten().gather(starts + minimum(middle, length - 1), 0);
    Tensor isPast =
        countsEqual ? isLess(values, found) : isAtMost(values, found);
    from = where(isPast, from, minimum(middle + 1, to));
    to = where(isPast, middle, to);
  };
  if (std::optional<int64_t> known = length.getConstant()) {
    for (int64_t gap = *known; gap > 0; gap /= 2)
      halve(low, high);
    return low;
  }
  auto step = [&](const Dim &, ArrayRef<Tensor> states) -> Iteration {
    Tensor from = states[0], to = states[1], gap = states[2] / 2;
    halve(from, to);
    return {.states = {from, to, gap}, .goesOn = b.readSize(gap, "the gap")};
  };
  SmallVector<Tensor> states =
      buildLoop(b, INT64_MAX, {low, high, b.getSizes(length)}, step, length);
  return states.empty() ? Tensor(b) : states[0];
}

//===----------------------------------------------------------------------===//
// Distinct slices
//===----------------------------------------------------------------------===//

/// The stable order of a matrix's rows, from a sort by each column in turn.
static Tensor sortRows(Tensor rows) {
  GraphBuilder &b = rows.getBuilder();
  Dim count = rows.getDim(0), columns = rows.getDim(1);
  SmallVector<Tensor> sorted =
      buildLoop(b, columns, b.getIota(count),
                [&](const Dim &i, ArrayRef<Tensor> order) -> Iteration {
                  Tensor keys = rows.at(1, columns - 1 - i).gather(order[0], 0);
                  return {{order[0].gather(argsort(keys, 0, count), 0)}};
                });
  return sorted.empty() ? Tensor(b) : sorted[0];
}

/// The list whose element `order[i]` is `values[i]`, for a permutation `order`.
static Tensor unpermute(Tensor values, Tensor order) {
  return values.apply<ScatterOp>(order, values, /*axis=*/0, ReduceKindAttr());
}

SmallVector<Tensor> findUnique(Tensor x, int64_t axis, UniqueOptions options) {
  GraphBuilder &b = x.getBuilder();
  if (!b.require(axis >= 0 && axis < x.getRank(), "the axis is out of range"))
    return {b, b, b, b};
  Tensor rows = x.moveAxis(axis, 0).merge(1, x.getRank() - 1);
  Dim count = rows.getDim(0);
  Type i64 = b.ops.getI64Type();
  Tensor places = b.getIota(count);
  Tensor order = options.isConsecutive ? places : sortRows(rows);
  Tensor row = rows.gather(order, 0);
  Tensor above = rows.gather(order.gather(places - 1, 0), 0);
  Tensor differs = compare(CompareKind::Ne, row, above);
  if (options.mergesNans)
    differs = differs & (isEqual(row, row) | isEqual(above, above));
  Tensor isFirst =
      isLess(0, differs.cast(i64).reduce(ReduceKind::Sum, 1).squeeze(1)) |
      isEqual(places, 0);

  Tensor firsts = order.gather(findTrue(isFirst), 0);
  Dim distinct = firsts.getDim(0);
  Tensor groups = b.create<ScanOp>(ReduceKind::Sum, isFirst.cast(i64), 0) - 1;
  if (options.keepsOrder) {
    Tensor byArrival = argsort(firsts, 0, distinct);
    firsts = firsts.gather(byArrival, 0);
    groups = unpermute(b.getIota(distinct), byArrival).gather(groups, 0);
  }
  Tensor counts = b.create<ScatterOp>(
      fillIntegers(b, distinct, 0), groups, fillIntegers(b, count, 1),
      /*axis=*/0, ReduceKindAttr::get(b.ops.getContext(), ReduceKind::Sum));
  return {x.gather(firsts, axis), firsts, unpermute(groups, order), counts};
}

} // namespace kiln::composite
