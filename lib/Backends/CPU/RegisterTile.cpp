// Emits the multiply-adds of a register tile.

#include "RegisterTile.h"
#include "kiln/Backends/Common/LongSum.h"

#include <map>

namespace kiln::cpu {

/// The terms in a block of a long sum, which is one of more than two blocks.
constexpr int64_t kBlockTerms = 1024;

bool needsTotals(const Dim &terms) { return !terms.isAtMost(2 * kBlockTerms); }

Values sumOver(KernelBuilder &b, const Dim &count, const Dim &terms,
               int64_t unroll, ValueRange sums,
               function_ref<Values(const Dim &, int64_t, ValueRange)> body) {
  auto type = cast<VectorType>(sums[0].getType());
  if (!type.getElementType().isF32() || !needsTotals(count * terms))
    return b.unrolledLoop(count, unroll, sums, body);

  int64_t width = type.getNumElements();
  LongSum totals(b, sums, b.isLess(2 * kBlockTerms, count * terms),
                 b.allocateScratch(b.getF64Type(), std::ssize(sums) * width), 0,
                 width);
  int64_t each = terms.getConstant().value_or(kBlockTerms);
  int64_t block = unroll * llvm::divideCeilSigned(kBlockTerms, unroll * each);
  auto addBlock = [&](const Dim &first, ValueRange before) {
    Dim length = isMultiple(count, block)
                     ? block
                     : b.pin(Dim::min(count - first, block));
    return totals.spill(b.unrolledLoop(
        length, unroll, before, [&](const Dim &i, int64_t copy, ValueRange in) {
          return body(first + i, copy, in);
        }));
  };
  return totals.finish(b.loop(0, count, block, sums, addBlock));
}

Values RegisterTile::step(KernelBuilder &b, ValueRange accumulators,
                          int64_t parts, PartOfA getA, PartOfB getB) const {
  int64_t width = cast<VectorType>(accumulators[0].getType()).getNumElements();
  Values sums(accumulators), narrow(sums.size());
  Values &gathered = multiplier.isNarrow() ? narrow : sums;
  for (int64_t part : llvm::seq(parts)) {
    Values columns = llvm::map_to_vector(llvm::seq(vectors), [&](int64_t v) {
      return b.toVector(getB(v, part), width);
    });
    Value factor;
    for (int64_t i : llvm::seq(rows * vectors)) {
      int64_t v = i % vectors;
      if (v == 0 || isDepthwise)
        factor = b.toVector(getA(i / vectors, v, part), width);
      gathered[i] = multiplier.multiplyAdd(b, factor, columns[v], gathered[i]);
      // The product of a single part need not take up a register.
      if (multiplier.isNarrow() && parts == 1)
        sums[i] = multiplier.widen(b, narrow[i], sums[i]);
    }
  }
  if (multiplier.isNarrow() && parts > 1)
    for (auto [sum, terms] : llvm::zip_equal(sums, narrow))
      sum = multiplier.widen(b, terms, sum);
  return sums;
}

/// Holds the weights of a short window, and multiplies each element of A into
/// every row whose window covers it.
Values RegisterTile::slide(KernelBuilder &b, Values sums,
                           const LoopOverK &window, const Dim &offsetOfA,
                           const Dim &offsetOfB, LoadA loadA,
                           LoadB loadB) const {
  int64_t width = cast<VectorType>(sums[0].getType()).getNumElements();
  int64_t taps = window.count.getStaticSize();
  std::map<int64_t, SmallVector<std::pair<int64_t, int64_t>>> readers;
  for (int64_t row : llvm::seq(rows))
    for (int64_t tap : llvm::seq(taps))
      readers[row * *rowStride + tap * window.strideOfA.getStaticSize()]
          .emplace_back(row, tap);

  for (int64_t v : llvm::seq(vectors)) {
    Values weights = llvm::map_to_vector(llvm::seq(taps), [&](int64_t tap) {
      return b.toVector(loadB(v, offsetOfB + tap * window.strideOfB), width);
    });
    for (const auto &[offset, uses] : readers) {
      Value element = b.toVector(loadA(0, v, offsetOfA + offset), width);
      for (auto [row, tap] : uses) {
        Value &sum = sums[row * vectors + v];
        sum = multiplier.multiplyAdd(b, element, weights[tap], sum);
      }
    }
  }
  return sums;
}

Values RegisterTile::accumulate(
    KernelBuilder &b, ValueRange accumulators, ArrayRef<LoopOverK> loopsOverK,
    LoadA loadA, LoadB loadB, function_ref<void(const Dim &)> eachRound) const {
  auto descend = [&](auto &self, ArrayRef<LoopOverK> loops, const Dim &steps,
                     const Dim &offsetOfA, const Dim &offsetOfB,
                     ValueRange sums) -> Values {
    if (loops.empty())
      return step(
          b, sums, 1,
          [&](int64_t row, int64_t v, int64_t) {
            return loadA(row, v, offsetOfA);
          },
          [&](int64_t v, int64_t) { return loadB(v, offsetOfB); });
    const LoopOverK &loop = loops.front();
    bool isInnermost = loops.size() == 1;
    bool isShort = loop.count.isConstant() && loop.count.isAtMost(kShortLoop);
    if (isInnermost && isShort && isDepthwise && rowStride &&
        loop.strideOfA.isConstant())
      return slide(b, sums, loop, offsetOfA, offsetOfB, loadA, loadB);
    bool isMembers = isDepthwise && loop.strideOfA == 1;
    int64_t copies = isShort && (isInnermost || isMembers) ? kShortLoop
                     : isInnermost                         ? unroll
                                                           : 1;
    Dim terms = mayBeLong ? 1 : 0;
    for (const LoopOverK &inner : loops.drop_front())
      terms = terms * inner.count;
    return sumOver(b, loop.count, terms, copies, sums,
                   [&](const Dim &k, int64_t copy, ValueRange carried) {
                     Dim done = steps * loop.count + k;
                     if (isInnermost && copy == 0 && eachRound)
                       eachRound(done);
                     return self(self, loops.drop_front(), done,
                                 offsetOfA + k * loop.strideOfA,
                                 offsetOfB + k * loop.strideOfB, carried);
                   });
  };
  return descend(descend, loopsOverK, 0, 0, 0, accumulators);
}

} // namespace kiln::cpu
