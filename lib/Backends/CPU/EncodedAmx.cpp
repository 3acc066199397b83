// Runs AMX over encoded operands.

#include "EncodedOperands.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::cpu {

void EncodedOperands::multiplyGroupInto(const Matrix &sums, AmxTile tile,
                                        const Cursor &at, EachRound eachRound) {
  auto getNumbers = [&](const Factor &factor, int64_t bias) -> Type {
    Type type = factor.getNumberType();
    if (e.isBf16() || bias == 0)
      return type;
    return bias > 0 ? b.getIntegerType(8, /*isSigned=*/false) : b.getI8Type();
  };
  Matrix lhs{words, at.rows[0], pitch, getNumbers(c.a, e.biasOfA)};
  Matrix rhs{panels, at.offset + group.steps, e.getStepBytes() / e.getParts(),
             getNumbers(c.b, e.biasOfB)};
  if (converted.memref)
    rhs = {converted, locateConverted(at, 0, 0).base, e.columns, rhs.type};
  tile.parts = e.getParts();
  tile.multiply(b, lhs, rhs, sums, e.stepsPerGroup, unroll, eachRound);
}

void EncodedOperands::multiplyInto(const Matrix &sums, AmxTile tile,
                                   const Span &slots, const Dim &panel,
                                   EachRound eachRound) {
  Cursor at{{1, tile.vectors},
            {b.pin(slots.first * pitch)},
            panels,
            b.pin(panel * e.getPanelBytes())};
  if (!e.isScaled())
    return multiplyGroupInto(sums, tile, at, eachRound);

  auto forEachSum =
      [&](function_ref<void(const Dim &, int64_t, const Lanes &)> body) {
        b.loop(0, slots.count, [&](const Dim &row) {
          for (int64_t v : llvm::seq(tile.vectors))
            body(row, v, {sums.start + row * sums.pitch + v * width, 1});
        });
      };
  forEachSum([&](const Dim &, int64_t, const Lanes &address) {
    b.store(b.createSplat(sums.type, 0, width), sums.buffer, address, {width});
  });

  // The vectors scale one group's integers while AMX forms those of the next.
  int64_t size = tile.getHeight() * AmxTile::kSide * e.columns;
  Buffer integers = b.allocateScratch(b.getI32Type(), 2 * size);
  auto getIntegers = [&](const Dim &index) {
    return Matrix{integers, b.divide(index, 2).second * size, e.columns,
                  b.getI32Type()};
  };
  auto scaleGroup = [&](const Dim &index) {
    Cursor inGroup = enterGroup(at, index);
    Dim first = getIntegers(index).start;
    Values corrections = startGroup(inGroup);
    forEachSum([&](const Dim &row, int64_t v, const Lanes &address) {
      Value sum = b.make<arith::AddIOp>(
          b.load(integers, {first + row * e.columns + v * width, 1}, {width}),
          corrections[v]);
      b.store(scale(inGroup.advance(row * pitch, 0, 0), v, sum,
                    b.load(sums.buffer, address, {width})),
              sums.buffer, address, {width});
    });
  };
  b.loop(0, e.groupCount + 1, [&](const Dim &index) {
    b.when(b.isLess(index, e.groupCount), [&] {
      if (eachRound && e.groupCount > 1)
        eachRound(index);
      multiplyGroupInto(getIntegers(index), tile, enterGroup(at, index),
                        e.groupCount > 1 ? nullptr : eachRound);
    });
    b.when(b.isLess(0, index), [&] { scaleGroup(index - 1); });
  });
}

} // namespace kiln::cpu
