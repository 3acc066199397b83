// The index arithmetic from a task's number to its rows and columns.

#include "kiln/Tile/Blocks.h"

#include "kiln/Tile/Slices.h"

namespace kiln::codegen {

std::pair<Dim, Dim> EvenRuns::get(LoopBuilder &b, const Dim &index) const {
  if (count == 1)
    return {0, items};
  Dim length = limit == 1 ? 1 : Dim::floorDiv(items, count);
  if (length.isConstant() && length * count == items)
    return {index * length, (index + 1) * length};
  return {b.divide(index * items, count).first,
          b.divide((index + 1) * items, count).first};
}

Blocks::Blocks(const Dim &total, BlockSide side)
    : total(total), side(side),
      runs(Dim::ceilDiv(total, side.unit), side.size / side.unit) {}

Span Blocks::getSpan(LoopBuilder &b, const Dim &beginUnit,
                     const Dim &endUnit) const {
  Dim first = beginUnit * side.unit, whole = (endUnit - beginUnit) * side.unit;
  if (isMultiple(total, side.unit))
    return {first, whole};
  if (!side.evensOut)
    return {first, Dim::min(whole, total - first)};

  // With too few rows for that, the last unit is shorter still.
  Dim tall = Dim::max(total - runs.items * (side.unit - 1), 0);
  auto getStart = [&](const Dim &unit) {
    Dim start = Dim::min(unit, tall) + unit * (side.unit - 1);
    return b.pin(tall.isConstant() && tall != 0 ? start
                                                : Dim::min(start, total));
  };
  first = getStart(beginUnit);
  // This form shows the least that a unit has.
  if (endUnit == beginUnit + 1 && tall.isConstant() && tall != 0)
    return {first,
            b.select(b.isLess(beginUnit, tall), side.unit, side.unit - 1)};
  return {first, getStart(endUnit) - first};
}

Span Blocks::getSpan(LoopBuilder &b, const Dim &block) const {
  auto [begin, end] = getUnits(b, block);
  return getSpan(b, begin, end);
}

std::pair<Dim, Dim> placeBlock(LoopBuilder &b, const Dim &task, const Dim &rows,
                               const Dim &columns, BlockOrder order) {
  constexpr int64_t kBand = 8;
  if (order == BlockOrder::ColumnMajor) {
    auto [column, row] = b.divide(task, rows);
    return {row, column};
  }
  if (order == BlockOrder::RowMajor || rows.isAtMost(kBand) ||
      columns.isAtMost(kBand))
    return b.divide(task, columns);
  auto [band, inBand] = b.divide(task, columns * kBand);
  auto [column, row] =
      b.divide(inBand, b.pin(getExtent(rows, band * kBand, kBand)));
  return {band * kBand + row, column};
}

} // namespace kiln::codegen
