// Runs the register tile over operands that are not encoded, in whichever way
// their elements reach its lanes soonest.

#include "Dot.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln::cpu {

/// The distance from each address to the next, if it is one constant.
static std::optional<int64_t> getCommonStride(ArrayRef<Dim> addresses) {
  Dim stride = addresses.size() > 1 ? addresses[1] - addresses[0] : 0;
  for (auto [address, next] : llvm::zip(addresses, addresses.drop_front()))
    if (next - address != stride)
      return std::nullopt;
  return stride.getConstant();
}

/// Two 16-bit elements in each lane, as they are stored.
static Value loadPairs(KernelBuilder &b, const Operand &operand,
                       const Dim &address) {
  int64_t lanes = operand.laneStride == 0 ? 1 : b.getVectorWidth(operand.type);
  Value pairs = reinterpret(
      b, b.load(operand.buffer, {address, 1}, {2 * lanes}), operand.type);
  return lanes == 1 ? b.make<vector::ExtractOp>(pairs, 0) : pairs;
}

/// The remainder of `offset`, which is known, says which member of its group
/// each lane takes.
static Value loadGroups(KernelBuilder &b, const Operand &operand,
                        const Dim &start, const Dim &offset, LaneSet lanes) {
  int64_t size = operand.groupWidth;
  if (lanes.width == size)
    return operand.load(b, start + offset, {});
  Dim first = Dim::floorDiv(offset, size) * size;
  int64_t member = (offset - first).getStaticSize();
  Value all = operand.load(b, {start + first, 1}, lanes);
  return b.make<vector::ShuffleOp>(
      all, all, llvm::map_to_vector(llvm::seq(lanes.width), [&](int64_t lane) {
        return lane - lane % size + member;
      }));
}

/// Whether the elements are bf16, side by side, and only need widening.
static bool isPlainBf16(const Operand &operand) {
  return operand.buffer.elementType.isBF16() && operand.type.isF32() &&
         operand.laneStride == 1 && operand.isPadded &&
         llvm::all_of(operand.reading.decode, llvm::IsaPred<arith::ExtFOp>);
}

/// The even or the odd ones of two vectors of those, for one shift or mask.
static Value loadAlternate(KernelBuilder &b, const Operand &operand,
                           const Dim &address, bool odd) {
  Type word = b.getI32Type();
  int64_t width = b.getVectorWidth(word);
  Value pairs =
      reinterpret(b, b.load(operand.buffer, {address, 1}, {2 * width}), word);
  return reinterpret(
      b,
      odd ? b.make<arith::AndIOp>(pairs, b.createSplat(word, -0x10000, width))
          : b.make<arith::ShLIOp>(pairs, b.createSplat(word, 16, width)),
      operand.type);
}

/// Puts the sums of the even and of the odd columns back in order.
static void rejoin(KernelBuilder &b, Value &even, Value &odd) {
  int64_t width = cast<VectorType>(even.getType()).getNumElements();
  Value both = b.make<vector::InterleaveOp>(even, odd);
  auto takeFrom = [&](int64_t first) {
    return b.make<vector::ShuffleOp>(
        both, both, llvm::to_vector(llvm::seq(first, first + width)));
  };
  even = takeFrom(0);
  odd = takeFrom(width);
}

static bool isByte(const Operand &operand) {
  return operand.buffer.elementType.isInteger(8) &&
         operand.type.isInteger(32) && operand.reading.decode.size() == 1 &&
         isa<arith::ExtSIOp, arith::ExtUIOp>(operand.reading.decode[0]);
}

Dim Operands::countSteps() const {
  return Dim::product(llvm::map_to_vector(k, std::mem_fn(&LoopOverK::count)));
}

Values Operands::multiply(Lowering &lowering, RegisterTile tile,
                          ArrayRef<Dim> startsOfA, const Dim &startOfB,
                          const Panel &panel, EachRound eachRound) const {
  KernelBuilder &builder = lowering.b;
  int64_t width = builder.getVectorWidth(b.type);
  tile.rowStride = getCommonStride(startsOfA);
  if (arePairs)
    tile.multiplier = *Multiplier::get(Instruction::Dot2, lowering.target);
  // A depthwise tile of bytes has no two terms side by side. As floats, each
  // takes one instruction, and so few of them add up exactly.
  constexpr int64_t kExactTerms = 256;
  bool asFloats = tile.isDepthwise && lowering.target.hasFma && isByte(a) &&
                  isByte(b) && countSteps().isAtMost(kExactTerms);
  Type sumType = asFloats ? builder.getF32Type() : b.type;
  int64_t alternating = !widePanel.memref && !tile.isDepthwise && isPlainBf16(b)
                            ? tile.vectors / 2 * 2
                            : 0;

  auto finish = [&](Value elements) {
    if (isa<VectorType>(elements.getType()))
      elements = builder.resize(elements, width);
    return builder.convert<arith::SIToFPOp>(elements, sumType);
  };
  auto load = [&](const Operand &operand, const Dim &start, const Dim &offset,
                  int64_t vector) {
    Dim first = start + operand.laneStride * vector * width;
    LaneSet lanes = operand.isPadded ? LaneSet{width} : panel.vectors[vector];
    if (arePairs)
      return loadPairs(builder, operand, first + offset);
    return finish(operand.groupWidth > 1
                      ? loadGroups(builder, operand, first, offset, lanes)
                      : operand.load(builder,
                                     {first + offset, operand.laneStride},
                                     lanes));
  };
  Values sums = tile.accumulate(
      builder,
      Values(tile.rows * tile.vectors, builder.createSplat(sumType, 0, width)),
      k,
      [&](int64_t row, int64_t vector, const Dim &offset) {
        return load(a, startsOfA[row], offset, vector);
      },
      [&](int64_t vector, const Dim &offset) {
        if (widePanel.memref)
          return builder.load(widePanel, {offset + vector * width, 1}, {width});
        if (vector < alternating)
          return loadAlternate(builder, b,
                               startOfB + offset + vector / 2 * 2 * width,
                               vector % 2);
        return load(b, startOfB, offset, vector);
      },
      eachRound);

  for (int64_t row : llvm::seq(tile.rows))
    for (int64_t v = 0; v < alternating; v += 2)
      rejoin(builder, sums[row * tile.vectors + v],
             sums[row * tile.vectors + v + 1]);
  for (Value &sum : sums)
    sum = builder.convert<arith::FPToSIOp>(sum, b.type);
  return sums;
}

} // namespace kiln::cpu
