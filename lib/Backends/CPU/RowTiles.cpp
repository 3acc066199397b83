// The loops over tiles of two heights.

#include "RowTiles.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::cpu {

RowTiles::RowTiles(const Dim &rows, int64_t maxHeight, Special special)
    : count(Dim::ceilDiv(rows, maxHeight)), rows(rows), height(maxHeight),
      special(special) {
  if (std::optional<int64_t> total = rows.getConstant(); total && *total > 0)
    height = llvm::divideCeilSigned(*total, *count.getConstant());
  if (special == Special::OneTile)
    count = 1;
  tallCount = isMultiple(rows, height)
                  ? count
                  : Dim::max(rows - count * (height - 1), 0);
}

void RowTiles::forEach(
    KernelBuilder &b,
    function_ref<void(const Dim &, ArrayRef<Dim>)> body) const {
  auto getRows = [](const Dim &first, int64_t number) {
    return llvm::map_to_vector<8>(llvm::seq(number),
                                  [&](int64_t row) { return first + row; });
  };
  bool allAreTall = tallCount == count || height == 1;
  if (special == Special::OneTile && !allAreTall)
    return b.when(
        b.isLess(rows, height), [&] { body(0, getRows(0, height - 1)); },
        [&] { body(0, getRows(0, height)); });
  Dim tall = b.pin(tallCount);
  b.loop(0, allAreTall ? count : tall,
         [&](const Dim &tile) { body(tile, getRows(tile * height, height)); });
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
  if (!rows.isConstant() && special == Special::SingleRow && height > 2)
    return b.when(
        b.isLess(1, rows), [&] { visitShort(tall, count, /*repeats=*/true); },
        [&] { body(0, Dim(0)); });
  if (rows.isConstant() || special != Special::RepeatedRows)
    return visitShort(tall, count, !rows.isConstant());
  Dim whole = b.divide(rows - tall, height - 1).first;
  visitShort(tall, Dim::min(count, whole), /*repeats=*/false);
  visitShort(Dim::max(tall, whole), count, /*repeats=*/true);
}

int64_t getLeastChoice(const Dim &extent) {
  int64_t least = 0;
  if (extent.isSymbol())
    extent.substitute([&](DimSymbol symbol) {
      if (auto choice = symbol.value.getDefiningOp<arith::SelectOp>())
        least =
            std::min(getConstantIntValue(choice.getTrueValue()).value_or(0),
                     getConstantIntValue(choice.getFalseValue()).value_or(0));
      return 0;
    });
  return least;
}

} // namespace kiln::cpu
