// The index arithmetic from a task's number to its rows and columns.

#include "Tasks.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::cpu {

Dim locate(const StridedAccess &memory, const Position &point) {
  Dim address = memory.offset;
  for (auto [index, stride] : llvm::zip_first(point, memory.strides))
    address = address + index.base * stride;
  return address;
}

std::pair<Dim, Dim> EvenRuns::get(KernelBuilder &b, const Dim &index) const {
  if (count == 1)
    return {0, items};
  if (Dim length = Dim::floorDiv(items, count);
      length.isConstant() && length * count == items)
    return {index * length, (index + 1) * length};
  return {b.divide(index * items, count).first,
          b.divide((index + 1) * items, count).first};
}

RowTiles::RowTiles(const Dim &rows, int64_t maxHeight, Special special)
    : count(Dim::ceilDiv(rows, maxHeight)), rows(rows), height(maxHeight),
      special(special) {
  if (std::optional<int64_t> total = rows.getConstant(); total && *total > 0)
    height = llvm::divideCeilSigned(*total, *count.getConstant());
  tallCount = Dim::max(rows - count * (height - 1), 0);
}

void RowTiles::forEach(
    KernelBuilder &b, const Dim &begin, const Dim &end,
    function_ref<void(const Dim &, ArrayRef<Dim>)> body) const {
  Dim tall = b.pin(tallCount);
  bool allAreTall = tallCount == count || height == 1;
  b.loop(begin, allAreTall ? end : Dim::min(end, tall), [&](const Dim &tile) {
    body(tile, llvm::map_to_vector<8>(llvm::seq(height), [&](int64_t row) {
           return tile * height + row;
         }));
  });
  if (allAreTall)
    return;
  auto visitShort = [&](const Dim &from, const Dim &to, bool repeats) {
    b.loop(from, to, [&](const Dim &tile) {
      body(tile, llvm::map_to_vector<8>(llvm::seq(height - 1), [&](int64_t i) {
             Dim row = tall + tile * (height - 1) + i;
             return repeats ? b.pin(Dim::min(row, rows - 1)) : row;
           }));
    });
  };
  Dim first = Dim::max(begin, tall);
  if (!rows.isConstant() && special == Special::SingleRow && height > 2)
    return b.when(
        b.isLess(1, rows), [&] { visitShort(first, end, /*repeats=*/true); },
        [&] { body(0, Dim(0)); });
  if (rows.isConstant() || special != Special::RepeatedRows)
    return visitShort(first, end, !rows.isConstant());
  Dim whole = b.divide(rows - tall, height - 1).first;
  visitShort(first, Dim::min(end, whole), /*repeats=*/false);
  visitShort(Dim::max(first, whole), end, /*repeats=*/true);
}

Dim RowTiles::getFirstRow(const Dim &tile) const {
  if (rows.isConstant() && tallCount == count)
    return tile * height;
  Dim row = Dim::min(tile, tallCount) + tile * (height - 1);
  return rows.isConstant() ? row : Dim::min(row, rows);
}

ContractionTiles::ContractionTiles(const Contraction &c, int64_t maxHeight,
                                   bool isEncoded)
    : lines(c.getLines()), rows(ArrayRef(c.rows).drop_front(lines.size())),
      tiles(getTripCount(rows), maxHeight,
            c.isDepthwise() ? RowTiles::Special::RepeatedRows
            : isEncoded     ? RowTiles::Special::SingleRow
                            : RowTiles::Special::None) {}

void ContractionTiles::forEach(KernelBuilder &b, const Dim &begin,
                               const Dim &end, const Position &origin,
                               function_ref<void(const Tile &)> body) const {
  auto visitLine = [&](const Position &line, const Dim &lineIndex) {
    Dim tilesBefore = lineIndex * tiles.count;
    Dim rowsBefore = lineIndex * getTripCount(rows);
    Dim first = lines.empty() ? begin : b.pin(Dim::max(begin - tilesBefore, 0));
    Dim last =
        lines.empty() ? end : b.pin(Dim::min(end - tilesBefore, tiles.count));
    tiles.forEach(b, first, last, [&](const Dim &tile, ArrayRef<Dim> indices) {
      SmallVector<Position, 8> points(indices.size(), line);
      for (auto [index, point] : llvm::zip_equal(indices, points))
        b.delinearize(index, rows, point);
      body({tilesBefore + tile,
            llvm::map_to_vector<8>(
                indices, [&](const Dim &row) { return rowsBefore + row; }),
            points});
    });
  };
  if (lines.empty())
    return visitLine(origin, 0);
  b.loop(b.divide(begin, tiles.count).first,
         b.divide(end + tiles.count - 1, tiles.count).first,
         [&](const Dim &index) {
           Position line(origin.begin(), origin.end());
           b.delinearize(index, lines, line);
           visitLine(line, index);
         });
}

TaskGrid::TaskGrid(const Dim &tiles, const Dim &panels, ScheduleAttr schedule)
    : tileRuns(tiles, schedule.getTaskRows() / schedule.getTileRows()),
      panelRuns(panels, schedule.getTaskColumns() / schedule.getTileColumns()),
      schedule(schedule) {}

TaskGrid::Block TaskGrid::locate(KernelBuilder &b, const Dim &task) const {
  Dim tileRun, panelRun;
  if (schedule.getSplit() == Side::Rows)
    std::tie(tileRun, panelRun) = b.divide(task, panelRuns.count);
  else
    std::tie(panelRun, tileRun) = b.divide(task, tileRuns.count);
  Block block;
  std::tie(block.firstTile, block.endTile) = tileRuns.get(b, tileRun);
  std::tie(block.firstPanel, block.endPanel) = panelRuns.get(b, panelRun);
  block.fewestTiles =
      Dim::floorDiv(tileRuns.items, tileRuns.count).getConstant();
  return block;
}

ScratchMemo::ScratchMemo(KernelBuilder &b) : b(b) {
  assert(b.scratchBytes == 0 && "the runtime clears only the first word");
  word = b.allocateScratch(b.getI64Type(), 1);
}

void ScratchMemo::update(const Dim &key, function_ref<void()> fill) const {
  Value mark =
      b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(key + 1));
  b.when(b.make<arith::CmpIOp>(arith::CmpIPredicate::ne, mark,
                               b.load(word, Dim(0), {})),
         [&] {
           b.store(mark, word, Dim(0), {});
           fill();
         });
}

} // namespace kiln::cpu
