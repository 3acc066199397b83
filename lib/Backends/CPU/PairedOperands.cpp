// Emits the copies and the loops of PairedOperands.h.

#include "PairedOperands.h"

namespace kiln::cpu {

PairedOperands::PairedOperands(Lowering &lowering, tile::DotOp dot,
                               ArrayRef<Dim> extents, const Schedule &schedule,
                               Multiplier multiplier)
    : lowering(lowering), b(lowering.b), rhs(dot.getRhs()),
      sumType(dot.getType().getElementType()), extents(extents),
      multiplier(multiplier), panelWidth(schedule.tile.columns),
      unroll(schedule.unroll), width(b.getVectorWidth(b.getI32Type())),
      stepPairs(multiplier.usesAmx() ? AmxTile::kSide : 1),
      k(b.pin(lowering.translate(extents[1]))),
      steps(b.divide(k + 2 * stepPairs - 1, 2 * stepPairs).first) {
  ArrayRef<int64_t> shape = tile::getShape(dot.getLhs());
  // A row has room for a vector that starts at its last term, and an odd number
  // of cache lines. AMX reads whole registers of rows.
  constexpr int64_t kLineWords = kCacheLineBytes / sizeof(int32_t);
  pitch = (llvm::divideCeilSigned(shape[1] + kMaxLanes, 2 * kLineWords) | 1) *
          kLineWords;
  rowWords = b.allocateScratch(b.getI32Type(),
                               (shape[0] + schedule.tile.rows) * pitch);
  panelWords = b.allocateScratch(b.getI32Type(), pitch * panelWidth);

  Buffer terms = b.viewAs(rowWords, b.getI16Type());
  b.loop(0, lowering.translate(extents[0]), [&](const Dim &row) {
    b.forEachVector(k, 2 * width, 2, [&](const Dim &first, LaneSet lanes) {
      b.store(read(dot.getLhs(), extents.take_front(2), row, first, lanes),
              terms, {row * 2 * pitch + first, 1}, {lanes.width});
    });
    if (!isMultiple(k, 2 * stepPairs))
      b.store(b.createSplat(terms.elementType, 0, 2 * stepPairs), terms,
              {row * 2 * pitch + k, 1}, {2 * stepPairs});
  });
}

Value PairedOperands::read(Value tile, ArrayRef<Dim> bounds, const Dim &row,
                           const Dim &column, LaneSet lanes) {
  Place place{{row, Lanes(column, 1)}, lanes};
  Value elements =
      b.toVector(lowering.getEvaluator({{tile}, {}, {}, Shape(bounds)}, place)
                     .read(tile, place.at),
                 lanes.width);
  return sumType.isF32() ? b.convert<arith::BitcastOp>(elements, b.getI16Type())
                         : b.convert<arith::TruncIOp>(elements, b.getI16Type());
}

void PairedOperands::stage(const Panel &panel) {
  auto readTerm = [&](const Dim &term, int64_t vector) {
    return b.resize(read(rhs, ArrayRef(extents).drop_front(), term,
                         panel.index * panelWidth + vector * width,
                         panel.vectors[vector]),
                    width);
  };
  auto stagePair = [&](const Dim &pair, int64_t terms) {
    Value zeros = b.createSplat(b.getI16Type(), 0, width);
    for (int64_t v : llvm::seq(std::ssize(panel.vectors))) {
      Value first = terms > 0 ? readTerm(2 * pair, v) : zeros;
      Value second = terms > 1 ? readTerm(2 * pair + 1, v) : zeros;
      b.store(reinterpret(b, b.make<vector::InterleaveOp>(first, second),
                          b.getI32Type()),
              panelWords, {pair * panelWidth + v * width, 1}, {width});
    }
  };
  auto [whole, odd] = b.divide(k, 2);
  b.loop(0, whole, [&](const Dim &pair) { stagePair(pair, 2); });
  b.when(b.isLess(0, odd), [&] { stagePair(whole, 1); });
  if (stepPairs > 1)
    b.loop(whole + odd, steps * stepPairs,
           [&](const Dim &pair) { stagePair(pair, 0); });
}

Values PairedOperands::multiply(ArrayRef<Dim> rows, int64_t vectors) {
  RegisterTile tile{std::ssize(rows), vectors, unroll};
  tile.multiplier = multiplier;
  auto starts = b.pinAll(llvm::map_to_vector<8>(
      rows, [&](const Dim &row) { return row * pitch; }));
  return tile.accumulate(
      b, Values(rows.size() * vectors, b.createSplat(sumType, 0, width)),
      LoopOverK{steps, 1, panelWidth},
      [&](int64_t row, int64_t, const Dim &offset) {
        return b.load(rowWords, starts[row] + offset, {});
      },
      [&](int64_t vector, const Dim &offset) {
        return b.load(panelWords, {offset + vector * width, 1}, {width});
      });
}

void PairedOperands::multiplyInto(const Matrix &sums, AmxTile tile,
                                  const Dim &row) {
  tile.multiply(b, {rowWords, b.pin(row * pitch), pitch, b.getBF16Type()},
                {panelWords, 0, panelWidth, b.getBF16Type()}, sums, steps,
                /*unroll=*/1, nullptr);
}

} // namespace kiln::cpu
