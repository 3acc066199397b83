// Measures the gains at compile time, and the energies as the kernel runs.

#include "WinogradGuard.h"
#include "Tasks.h"
#include "kiln/Linalg/Packing.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <cmath>

namespace kiln::cpu {

constexpr int64_t kCellSide = 2;
/// The most energy that a block may have for each of its cells, over that of
/// the weakest. Errors grow by up to its root. Padding alone makes it 4, and
/// ResNet-50 reaches about 15 on photographs.
constexpr double kMaxImbalance = 64;
/// A lane is faint if another has this many times its energy. ResNet-50 reaches
/// about 6,000.
constexpr double kMaxDominance = 0x1p16;
/// Keeps the squares of tiny inputs from underflowing.
constexpr double kMagnification = 0x1p24;
/// A channel that no filter reads goes through the transforms all the same.
constexpr double kLeastGain = 0x1p-40;

/// Filters count alike, whatever scale has been folded into them: a gain is the
/// greatest share that the channel has in one, times the greatest filter's
/// norm.
ElementsAttr measureGains(const Contraction &c, LaunchOp launch) {
  ConstantOperand weights(c, c.b, c.wholeDepth, launch);
  int64_t channels = c.wholeDepth.back().size.getStaticSize();
  std::vector<double> shares(channels), energies(channels);
  double greatest = 0;
  for (int64_t filter : llvm::seq(weights.columns)) {
    llvm::fill(energies, 0);
    for (int64_t tap = 0; tap < std::ssize(weights.depths); tap += channels)
      for (int64_t channel : llvm::seq(channels)) {
        double weight =
            weights.data.load<float>(weights.locate(0, tap + channel, filter));
        energies[channel] += weight * weight;
      }
    double total = llvm::sum_of(energies);
    greatest = std::isnan(total) ? INFINITY : std::max(greatest, total);
    if (total > 0)
      for (auto [share, energy] : llvm::zip_equal(shares, energies))
        share = std::max(share, energy / total);
  }
  auto gains = llvm::map_to_vector(shares, [&](double share) -> float {
    return kMagnification * std::max(std::sqrt(share), kLeastGain) *
           std::sqrt(std::max(greatest, 1.0));
  });
  return DenseElementsAttr::get(
      RankedTensorType::get(channels, c.getAccumulatorType()), ArrayRef(gains));
}

/// Whether most of the first `lanes` of `energy` are faint.
static Value isDominated(KernelBuilder &b, Value energy, int64_t lanes) {
  int64_t width = cast<VectorType>(energy.getType()).getNumElements();
  Value greatest = b.reduceLanes(
      energy, [&](Value x, Value y) { return b.make<arith::MaxNumFOp>(x, y); });
  Value isFaint = b.make<arith::CmpFOp>(
      arith::CmpFPredicate::OLT,
      b.make<arith::MulFOp>(
          energy, b.createSplat(b.getF32Type(), kMaxDominance, width)),
      greatest);
  Value count = b.make<vector::ReductionOp>(
      vector::CombiningKind::ADD,
      b.convert<arith::ExtUIOp>(b.resize(isFaint, lanes), b.getI32Type()));
  return b.isLess(lanes / 2,
                  toDim(b.make<arith::IndexCastOp>(b.getIndexType(), count)));
}

Value isUneven(KernelBuilder &b, const Contraction &c, const Winograd &winograd,
               Buffer gains, const Position &corner) {
  Convolution3x3 conv = *match3x3(c);
  Type type = c.getAccumulatorType();
  int64_t width = b.getVectorWidth(type);
  int64_t cells = winograd.getPoints() / kCellSide;
  const Dim &down = c.a.memory.strides[conv.height.position];
  const Dim &right = c.a.memory.strides[conv.width.position];

  // A cell that would cross the edge of the image moves back inside.
  auto starts = llvm::map_to_vector(llvm::seq(cells * cells), [&](int64_t i) {
    Position cell = corner;
    auto move = [&](const Loop &side, int64_t steps) {
      Dim &index = cell[side.position].base;
      index = index + steps * kCellSide;
      if (steps > 0 && !isMultiple(side.size, winograd.getOutputs()))
        index = Dim::min(index, side.size);
    };
    move(conv.height, i / cells);
    move(conv.width, i % cells);
    return locate(c.a.memory, cell);
  });
  auto pinned = b.pinAll(starts);

  auto addChannels = [&](const Dim &channel, LaneSet lanes, ValueRange before) {
    Value gain = b.load(gains, {channel, 1}, lanes);
    Values energies(before);
    for (int64_t pixel : llvm::seq(kCellSide * kCellSide)) {
      Dim offset =
          pixel / kCellSide * down + pixel % kCellSide * right + channel;
      for (auto [start, energy] : llvm::zip_equal(pinned, energies)) {
        Value input = b.load(b.getArgument(c.a.memory.buffer),
                             {start + offset, 1}, lanes);
        Value term = b.resize(b.make<arith::MulFOp>(input, gain), width);
        energy = b.make<vector::FMAOp>(term, term, energy);
      }
    }
    return energies;
  };
  Values energies = b.forEachVector(
      conv.channels.size, width, 1,
      Values(starts.size(), b.createSplat(type, 0, width)), addChannels);

  using enum arith::CmpFPredicate;
  auto add = [&](Value x, Value y) { return b.make<arith::AddFOp>(x, y); };
  Value byLane = energies.front(), least = b.reduceLanes(byLane, add);
  for (Value lanes : llvm::drop_begin(energies)) {
    byLane = add(byLane, lanes);
    Value energy = b.reduceLanes(lanes, add);
    least = b.make<arith::SelectOp>(b.make<arith::CmpFOp>(OLT, energy, least),
                                    energy, least);
  }
  // An infinite total is greater than the least energy, or else leaves NaN.
  Value excess = b.make<arith::SubFOp>(
      b.reduceLanes(byLane, add),
      b.make<arith::MulFOp>(
          least, b.createSplat(type, kMaxImbalance * cells * cells, width)));
  Value hasWeakCell = b.make<vector::ExtractOp>(
      b.make<arith::CmpFOp>(UGT, excess, b.createSplat(type, 0, width)), 0);
  int64_t lanes = std::min(width, conv.channels.size.getStaticSize());
  return b.make<arith::OrIOp>(hasWeakCell, isDominated(b, byLane, lanes));
}

} // namespace kiln::cpu
