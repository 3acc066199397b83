// Emits the code that writes and reads the layout of Encoding.h.

#include "EncodedOperands.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/SaveAndRestore.h"

#include <cmath>

namespace kiln::cpu {

constexpr int64_t kWordBytes = 4, kWordBits = 32;

EncodedOperands::EncodedOperands(KernelBuilder &b, const Encoding &encoding,
                                 int64_t rows, int64_t unroll)
    : b(b), e(encoding), c(*e.c), row(e.getRowLayout()),
      group(e.getGroupLayout()), width(b.getVectorWidth(b.getI32Type())),
      unroll(unroll) {
  // An odd number of cache lines keeps the rows of a tile in different sets.
  constexpr int64_t kLineWords = kCacheLineBytes / kWordBytes;
  pitch = (llvm::divideCeilSigned(e.groupCount * row.words, kLineWords) | 1) *
          kLineWords;
  words = b.allocateScratch(b.getI32Type(), rows * pitch);
  if (e.isBinary())
    signs = b.allocateScratch(b.getI1Type(), row.scale * kWordBits);
  else if (e.isFloat() || e.isBf16())
    elements = b.viewAs(words, c.a.getNumberType());
  else
    elements =
        b.viewAs(words, b.getIntegerType(kWordBits / e.multiplier.getLaneK()));

  auto constants = llvm::map_to_vector(
      getEncodedArguments(b.analysis.kernel),
      [&](Value argument) { return b.getArgument(argument); });
  panels = constants[0];
  if (e.hasList())
    std::tie(listStarts, listWords, listSteps) =
        std::tuple(constants[1], constants[2], constants[3]);
}

//===----------------------------------------------------------------------===//
// Staging A
//===----------------------------------------------------------------------===//

Value EncodedOperands::decodeA(Value loaded, Type type) {
  if (e.biasOfA == 0)
    return b.extend(loaded, c.a.getNumberType(), type);
  int64_t lanes = cast<VectorType>(loaded.getType()).getNumElements();
  return b.make<arith::XOrIOp>(loaded, b.createSplat(type, -128, lanes));
}

/// Copies one group, and pads it with zeros to whole steps.
void EncodedOperands::copyElements(const Dim &source, Buffer to,
                                   const Dim &first) {
  // The windows of a convolution are runs of whole pixels.
  SmallVector<LoopOverK> loops{{1, 0, 0}};
  for (const Loop &loop : e.k) {
    LoopOverK next{loop.size, c.a.memory.strides[loop.position], 0};
    if (loops.back().count == 1 ||
        loops.back().strideOfA == next.strideOfA * next.count)
      next.count = next.count * loops.pop_back_val().count;
    loops.push_back(next);
  }
  int64_t lanes = b.getVectorWidth(to.elementType);
  int64_t padded = e.stepsPerGroup * e.step;
  for (int64_t at = e.groupSize; at < padded; at += lanes) {
    int64_t count = std::min(lanes, padded - at);
    b.store(b.createSplat(to.elementType, 0, count), to, {first + at, 1},
            {count});
  }

  Buffer from = b.getArgument(c.a.memory.buffer);
  if (c.a.isSign)
    from.elementType = b.getI1Type();
  auto descend = [&](auto &self, ArrayRef<LoopOverK> rest, const Dim &offset,
                     const Dim &runs) -> void {
    const LoopOverK &loop = rest.front();
    if (rest.size() > 1) {
      constexpr int64_t kShortRuns = 8;
      bool isShort = rest.size() == 2 && rest.back().count.isAtMost(lanes);
      b.unrolledLoop(loop.count, isShort ? kShortRuns : 1, {},
                     [&](const Dim &i, int64_t, ValueRange) {
                       self(self, rest.drop_front(),
                            offset + i * loop.strideOfA, runs * loop.count + i);
                       return Values();
                     });
      return;
    }
    int64_t most = loop.strideOfA == 1 ? lanes : width;
    b.forEachVector(loop.count, most, 2, [&](const Dim &i, LaneSet active) {
      Value loaded =
          b.load(from, {offset + i * loop.strideOfA, loop.strideOfA}, active);
      b.store(decodeA(b.toVector(loaded, active.width), to.elementType), to,
              {first + runs * loop.count + i, 1}, active);
    });
  };
  descend(descend, loops, source, 0);
}

void EncodedOperands::packSigns(const Dim &source, const Dim &word) {
  copyElements(source, signs, 0);
  b.loop(0, row.scale, [&](const Dim &i) {
    Value bits = b.load(signs, {i * kWordBits, 1}, {kWordBits});
    b.store(reinterpret(b, bits, b.getI32Type()), words, {word + i, 1}, {1});
  });
}

/// The sum of the group that is staged at `word`, without its bias.
Value EncodedOperands::sumRow(const Dim &word) {
  int64_t lane = e.multiplier.getLaneK();
  // A byte times 1 is the same whichever of them is the unsigned one.
  Value factor = b.createSplat(elements.elementType, 1, width * lane);
  Value start = b.createSplat(b.getI32Type(), 0, width);
  Value sums = b.forEachVector(
      row.scale * lane, width * lane, 1, start,
      [&](const Dim &i, LaneSet lanes, ValueRange in) -> Values {
        Value part = b.resize(b.load(elements, {word * lane + i, 1}, lanes),
                              width * lane);
        if (!e.multiplier.isNarrow())
          return {e.multiplier.multiplyAdd(b, part, factor, in[0])};
        return {e.multiplier.widen(
            b, e.multiplier.multiplyAdd(b, part, factor, nullptr), in[0])};
      })[0];
  Value total = b.make<arith::SubIOp>(
      b.make<vector::ReductionOp>(vector::CombiningKind::ADD, sums),
      b.make<arith::ConstantIntOp>(
          static_cast<int32_t>(e.biasOfA * e.groupSize), kWordBits));
  return e.isScaled() ? b.make<arith::SIToFPOp>(b.getF32Type(), total) : total;
}

/// How many of `count` staged floats, from `word` on, are NaN or infinite.
Value EncodedOperands::countNonFinite(const Dim &word, int64_t count) {
  Value counts = b.forEachVector(
      count, width, 1, b.createSplat(b.getI32Type(), 0, width),
      [&](const Dim &i, LaneSet lanes, ValueRange in) -> Values {
        Value x = b.resize(b.load(elements, {word + i, 1}, lanes), width);
        Value isBad = b.make<arith::CmpFOp>(
            arith::CmpFPredicate::UEQ, b.make<math::AbsFOp>(x),
            b.createSplat(b.getF32Type(), INFINITY, width));
        return {b.make<arith::AddIOp>(
            in[0], b.convert<arith::ExtUIOp>(isBad, b.getI32Type()))};
      })[0];
  return b.make<vector::ReductionOp>(vector::CombiningKind::ADD, counts);
}

static Dim locate(const StridedAccess &memory, const Position &point) {
  Dim address = memory.offset;
  for (auto [index, stride] : llvm::zip_first(point, memory.strides))
    address = address + index.base * stride;
  return address;
}

void EncodedOperands::stage(const Dim &slot, const Position &point) {
  auto storeTerm = [&](Value term, const Dim &word) {
    b.store(b.make<arith::BitcastOp>(b.getI32Type(), term), words, word, {});
  };
  b.loop(0, e.groupCount, [&](const Dim &index) {
    Position at(point.begin(), point.end());
    b.delinearize(index, e.groups, at);
    Dim word = slot * pitch + index * row.words;
    Dim source = b.pin(locate(c.a.memory, at));
    if (e.isBinary())
      return packSigns(source, word);
    copyElements(source, elements, word * e.multiplier.getLaneK());
    if (const std::optional<Reading> &scale = c.a.scale)
      storeTerm(b.decode(*scale,
                         b.load(b.getArgument(scale->memory.buffer),
                                locate(scale->memory, at), {}),
                         {}),
                word + row.scale);
    if (e.hasRowSums())
      storeTerm(e.isFloat() ? countNonFinite(word, row.scale) : sumRow(word),
                word + row.sum);
  });
}

//===----------------------------------------------------------------------===//
// Decoding B
//===----------------------------------------------------------------------===//

/// `count` elements of `type`, at `offset` bytes past the cursor.
Value EncodedOperands::loadB(const Cursor &at, int64_t offset, Type type,
                             int64_t count) {
  Value bytes =
      b.load(at.weights, {at.offset + offset, 1}, {count * getByteWidth(type)});
  return reinterpret(b, bytes, type);
}

Lanes EncodedOperands::locateConverted(const Cursor &at, int64_t vector,
                                       int64_t part) const {
  return {(at.steps * e.getParts() + part) * e.columns + vector * width, 1};
}

void EncodedOperands::withConverted(const Dim &panel, int64_t vectors,
                                    function_ref<void()> body) {
  Buffer lanes = b.allocateScratch(
      e.isFloat() ? Type(b.getF32Type()) : b.getI32Type(),
      e.groupCount * e.stepsPerGroup * e.getParts() * e.columns);
  Cursor start{{0, vectors}, {}, panels, b.pin(panel * e.getPanelBytes())};
  b.loop(0, e.groupCount, [&](const Dim &index) {
    Cursor inGroup = enterGroup(start, index);
    b.loop(0, e.stepsPerGroup, [&](const Dim &number) {
      Cursor at = enterStep(inGroup, number);
      for (int64_t part : llvm::seq(e.getParts()))
        for (int64_t v : llvm::seq(vectors))
          b.store(reinterpret(b, decodeB(at, v, part), lanes.elementType),
                  lanes, locateConverted(at, v, part), {width});
    });
  });
  llvm::SaveAndRestore scope(converted, lanes);
  body();
}

Value EncodedOperands::decodeB(const Cursor &at, int64_t vector, int64_t part) {
  if (converted.memref)
    return b.load(converted, locateConverted(at, vector, part), {width});
  int64_t planes = e.getPlanes();
  int64_t laneBytes = e.multiplier.getLaneK() * e.bits * planes / 8;
  int64_t offset = (part / planes * e.columns + vector * width) * laneBytes;
  if (e.convertsWeights())
    return convertB(at, loadB(at, offset, b.getI32Type(), width), vector,
                    part % planes);
  if (laneBytes == kWordBytes && planes == 1)
    return loadB(at, offset,
                 e.isFloat() ? elements.elementType : b.getI32Type(), width);

  // No CPU shifts bytes, and the mask clears what a wider shift brings in.
  auto halves = VectorType::get(2 * width, b.getI16Type());
  bool isWidened = laneBytes < kWordBytes;
  Value value =
      loadB(at, offset, isWidened ? b.getI8Type() : b.getI16Type(), 2 * width);
  if (planes == 1)
    return b.make<arith::ExtSIOp>(halves, value);
  if (isWidened)
    value = b.make<arith::ExtUIOp>(halves, value);
  auto splat = [&](int64_t number) {
    return b.createSplat(b.getI16Type(), number, 2 * width);
  };
  int64_t mask = ((1 << e.bits) - 1) * (isWidened ? 1 : 0x101);
  value = b.make<arith::ShRUIOp>(value, splat(part % planes * e.bits));
  return b.make<arith::AndIOp>(value, splat(mask));
}

/// `weight - zero` as f32, for one plane of `lanes`. The field stays where it
/// is, and gets the exponent at which its lowest bit counts in ones.
/// Subtracting that power of two then leaves the integer.
Value EncodedOperands::convertB(const Cursor &at, Value lanes, int64_t vector,
                                int64_t plane) {
  constexpr int64_t kHalfBits = kWordBits / 2, kMantissaBits = 23;
  auto splat = [&](int64_t bits) {
    return b.createSplat(b.getI32Type(), bits, width);
  };
  int64_t shift = plane * e.bits % kHalfBits;
  int64_t sign =
      c.b.getNumberType().isUnsignedInteger() ? 0 : 1 << (e.bits - 1);
  float power = std::ldexp(1.0F, kMantissaBits - shift);
  lanes = b.make<arith::ShRUIOp>(lanes, splat(plane * e.bits - shift));
  lanes = b.make<arith::AndIOp>(lanes, splat(((1 << e.bits) - 1) << shift));
  lanes = b.make<arith::XOrIOp>(
      lanes, splat(llvm::bit_cast<int32_t>(power) | sign << shift));
  Value offset = b.createSplat(b.getF32Type(), power + sign, width);
  if (c.b.zero)
    offset = b.make<arith::AddFOp>(offset, at.zeros[vector]);
  return b.make<arith::SubFOp>(reinterpret(b, lanes, b.getF32Type()), offset);
}

Value EncodedOperands::loadParameter(const Cursor &at, const Reading &parameter,
                                     int64_t offset, int64_t vector) {
  Type type = getStorageType(getElementTypeOrSelf(parameter.memory.buffer));
  return b.decode(
      parameter,
      loadB(at, offset + vector * width * getByteWidth(type), type, width),
      {width});
}

Value EncodedOperands::loadRowTerm(const Dim &word, Type type) {
  return b.toVector(b.make<arith::BitcastOp>(type, b.load(words, word, {})),
                    width);
}

//===----------------------------------------------------------------------===//
// Multiplying
//===----------------------------------------------------------------------===//

EncodedOperands::Cursor
EncodedOperands::Cursor::advance(const Dim &words, const Dim &bytes,
                                 const Dim &more) const {
  Cursor moved = *this;
  for (Dim &start : moved.rows)
    start = start + words;
  moved.offset = offset + bytes;
  moved.steps = steps + more;
  return moved;
}

EncodedOperands::Cursor EncodedOperands::enterGroup(const Cursor &at,
                                                    const Dim &index) {
  Cursor moved = at.advance(index * row.words, index * group.bytes,
                            index * e.stepsPerGroup);
  if (e.isFloat() && c.b.zero && !converted.memref)
    moved.zeros =
        llvm::map_to_vector(llvm::seq(at.tile.vectors), [&](int64_t v) {
          return loadParameter(moved, *c.b.zero, group.zero, v);
        });
  return moved;
}

EncodedOperands::Cursor EncodedOperands::enterStep(const Cursor &at,
                                                   const Dim &index) const {
  return at.advance(index * e.getParts(),
                    group.steps + index * e.getStepBytes(), index);
}

Values EncodedOperands::step(const Cursor &at, ValueRange sums) {
  return at.tile.step(
      b, sums, e.getParts(),
      [&](int64_t i, int64_t, int64_t part) {
        return b.load(e.isFloat() ? elements : words, at.rows[i] + part, {});
      },
      [&](int64_t vector, int64_t part) { return decodeB(at, vector, part); });
}

Values EncodedOperands::startGroup(const Cursor &at) {
  Type type = e.isFloat() || e.isBf16() ? Type(b.getF32Type()) : b.getI32Type();
  int64_t vectors = at.tile.vectors;
  return llvm::map_to_vector(llvm::seq(at.tile.rows * vectors), [&](int64_t i) {
    return e.biasOfA ? loadB(at, i % vectors * width * kWordBytes, type, width)
                     : b.createSplat(type, 0, width);
  });
}

/// The sums of the steps that are not listed.
Values EncodedOperands::multiplyGroup(const Cursor &at, EachRound eachRound) {
  return sumOver(b, e.isSparse ? 0 : e.stepsPerGroup, e.step, unroll,
                 startGroup(at),
                 [&](const Dim &index, int64_t copy, ValueRange sums) {
                   if (eachRound && copy == 0)
                     eachRound(index);
                   return step(enterStep(at, index), sums);
                 });
}

Values EncodedOperands::multiplyListed(const Cursor &at, const Dim &panel,
                                       ValueRange sums, EachRound eachRound) {
  Dim first = b.loadIndex(listStarts, panel);
  Dim count = b.pin(b.loadIndex(listStarts, panel + 1) - first);
  // Where all of K is short, so is every list.
  Dim terms = needsTotals(e.groupSize) ? e.step : 0;
  return sumOver(
      b, count, terms, 1, sums, [&](const Dim &i, int64_t, ValueRange carried) {
        if (eachRound)
          eachRound(i);
        Cursor moved = at.advance(b.loadIndex(listWords, first + i), 0, 0);
        moved.weights = listSteps;
        moved.offset = (first + i) * e.getStepBytes();
        return step(moved, carried);
      });
}

/// A skipped product of floats is 0, or NaN if it has a NaN or an infinity of
/// the row. That is so if the panel's steps meet fewer of those than there are.
Values EncodedOperands::addSkipped(const Cursor &at, const Dim &panel,
                                   Values sums) {
  auto toIndex = [&](Value count) {
    return toDim(b.make<arith::IndexCastOp>(b.getIndexType(), count));
  };
  Shape counts = llvm::map_to_vector<4>(at.rows, [&](const Dim &word) {
    return b.loadIndex(words, word + row.sum);
  });
  auto spoil = [&] {
    Values unmet = b.loop(
        b.loadIndex(listStarts, panel), b.loadIndex(listStarts, panel + 1), 1,
        llvm::map_to_vector(
            counts, [&](const Dim &count) { return b.materialize(count); }),
        [&](const Dim &index, ValueRange before) {
          Dim word = b.loadIndex(listWords, index);
          Values after;
          for (auto [start, count] : llvm::zip_equal(at.rows, before))
            after.push_back(b.materialize(
                toDim(count) - toIndex(countNonFinite(start + word, e.step))));
          return after;
        });
    Value nan = b.createSplat(b.getF32Type(), NAN, width);
    return llvm::map_to_vector(llvm::seq(std::ssize(sums)), [&](int64_t i) {
      return b.make<arith::SelectOp>(
          b.isLess(0, toDim(unmet[i / at.tile.vectors])), nan, sums[i]);
    });
  };
  return b.branch(b.isLess(0, llvm::sum_of(counts, Dim(0))), spoil,
                  [&] { return sums; });
}

/// totals + (sums - (biasOfB + zero) * sum(a)) * both scales
Value EncodedOperands::scale(const Cursor &at, int64_t index, Value sums,
                             Value totals) {
  Type type = b.getF32Type();
  const Dim &word = at.rows[index / at.tile.vectors];
  int64_t vector = index % at.tile.vectors;
  Value value = b.convert<arith::SIToFPOp>(sums, type);
  if (e.hasRowSums()) {
    Value offset = b.createSplat(type, -e.biasOfB, width);
    if (c.b.zero)
      offset = b.make<arith::SubFOp>(
          offset, loadParameter(at, *c.b.zero, group.zero, vector));
    value =
        b.make<vector::FMAOp>(offset, loadRowTerm(word + row.sum, type), value);
  }
  Value factor = c.a.scale ? loadRowTerm(word + row.scale, type)
                           : b.createSplat(type, 1, width);
  if (c.b.scale)
    factor = b.make<arith::MulFOp>(
        factor, loadParameter(at, *c.b.scale, group.scale, vector));
  return b.make<vector::FMAOp>(value, factor, totals);
}

/// What is left to do for integer sums.
Value EncodedOperands::correct(const Cursor &at, int64_t index, Value sums) {
  auto splat = [&](int64_t value) {
    return b.createSplat(b.getI32Type(), value, width);
  };
  // Each bit that differs turns a product from 1 to -1.
  if (e.isBinary())
    return b.make<arith::SubIOp>(splat(e.groupSize),
                                 b.make<arith::AddIOp>(sums, sums));
  if (e.biasOfB == 0)
    return sums;
  Value sumOfA =
      loadRowTerm(at.rows[index / at.tile.vectors] + row.sum, b.getI32Type());
  return b.make<arith::SubIOp>(sums,
                               b.make<arith::MulIOp>(sumOfA, splat(e.biasOfB)));
}

Values EncodedOperands::multiply(ArrayRef<Dim> slots, const Dim &panel,
                                 int64_t vectors, EachRound eachRound) {
  Cursor at{{std::ssize(slots), vectors},
            b.pinAll(llvm::map_to_vector<8>(
                slots, [&](const Dim &slot) { return slot * pitch; })),
            panels,
            b.pin(panel * e.getPanelBytes())};
  at.tile.multiplier = e.multiplier;
  if (!e.isScaled()) {
    Values sums = multiplyGroup(at, eachRound);
    if (e.hasList())
      sums = multiplyListed(at, panel, sums, e.isSparse ? eachRound : nullptr);
    if (e.isFloat())
      return e.isSparse ? addSkipped(at, panel, sums) : sums;
    for (auto [i, sum] : llvm::enumerate(sums))
      sum = correct(at, i, sum);
    return sums;
  }

  auto addGroup = [&](const Dim &index, int64_t, ValueRange totals) {
    if (eachRound && e.groupCount > 1)
      eachRound(index);
    Cursor moved = enterGroup(at, index);
    Values sums = multiplyGroup(moved, e.groupCount > 1 ? nullptr : eachRound);
    for (auto [i, sum] : llvm::enumerate(sums))
      sum = scale(moved, i, sum, totals[i]);
    return sums;
  };
  Values zeros(slots.size() * vectors, b.createSplat(b.getF32Type(), 0, width));
  return sumOver(b, e.groupCount, 1, 1, zeros, addGroup);
}

Stream EncodedOperands::getStream(const Dim &panel, const Dim &tiles) {
  // A lone tile is bound by memory, which is fastest as one stream.
  constexpr int64_t kLeadBytes = 1024;
  auto choose = [&](const Dim &start, const Dim &end) {
    return b.select(b.isLess(1, tiles), end, start + kLeadBytes);
  };
  if (e.isSparse) {
    Dim first = b.loadIndex(listStarts, panel);
    Dim end = b.loadIndex(listStarts, panel + 1);
    return {listSteps, choose(first * e.getStepBytes(), end * e.getStepBytes()),
            end - first, e.getStepBytes(), 1};
  }
  Dim next = choose(panel * e.getPanelBytes(), (panel + 1) * e.getPanelBytes());
  if (e.groupCount > 1)
    return {panels, next, e.groupCount, group.bytes, 1};
  return {panels, next, e.stepsPerGroup, e.getStepBytes(), unroll};
}

} // namespace kiln::cpu
