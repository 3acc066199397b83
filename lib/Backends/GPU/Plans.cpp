// Works out the tiles, warps and shared memory that a schedule gives a
// contraction or an attention. It builds no IR.

#include "Engine.h"

namespace kiln::gpu {

using enum Axis;

/// The bytes at the start of shared memory that hold TMA's barriers.
static int64_t getReservedBytes(ScheduleAttr schedule) {
  return schedule.getTma() ? kTileAlignment : 0;
}

//===----------------------------------------------------------------------===//
// Contractions
//===----------------------------------------------------------------------===//

const Loop &getSlicedLoop(const Contraction &contraction) {
  if (!contraction.getGroups().empty())
    return contraction.wholeDepth.front();
  return *llvm::max_element(
      contraction.wholeDepth, [](const Loop &lhs, const Loop &rhs) {
        return lhs.size.getStaticSize() < rhs.size.getStaticSize();
      });
}

bool canSlice(const Contraction &c, int64_t slices, int64_t depth) {
  const Loop &sliced = getSlicedLoop(c);
  Dim rest = getTripCount({&sliced, c.wholeDepth.end()});
  return !c.panelWidth && sliced.size.isConstant() &&
         isMultiple(sliced.size, slices) && isMultiple(rest, slices * depth);
}

/// What kiln-gpu-prepare-contractions makes of the operands.
static Contraction foresee(Contraction c, ScheduleAttr schedule) {
  if (int64_t slices = schedule.getSlices(); slices > 1) {
    Loop &sliced = c.wholeDepth[&getSlicedLoop(c) - c.wholeDepth.begin()];
    sliced.size = Dim::floorDiv(sliced.size, slices);
    c.batch.insert(c.batch.begin(), {c.op.getNumLoops(), slices});
    for (Shape *strides : {&c.a.memory.strides, &c.b.memory.strides})
      strides->push_back((*strides)[sliced.position] * sliced.size);
  }
  if (schedule.getPack() && !c.panelWidth) {
    c.panelWidth = schedule.getTaskColumns();
    StridedAccess &memory = c.b.memory;
    memory.offset = 0;
    Dim stride = c.panelWidth;
    for (const Loop &loop : llvm::reverse(c.wholeDepth))
      memory.strides[loop.position] = std::exchange(stride, stride * loop.size);
    memory.strides[c.columns.position] = getTripCount(c.wholeDepth);
    stride = stride * Dim::ceilDiv(c.columns.size, c.panelWidth);
    for (const Loop &loop : llvm::reverse(c.batch))
      memory.strides[loop.position] = std::exchange(stride, stride * loop.size);
  }
  return c;
}

static std::optional<Encoding> findEncoding(const Contraction &contraction,
                                            ScheduleAttr schedule) {
  if (!isEncoded(schedule))
    return std::nullopt;
  return Encoding(foresee(contraction, schedule), schedule);
}

ContractionPlan::ContractionPlan(const Contraction &contraction,
                                 ScheduleAttr schedule)
    : schedule(schedule), hasScale(contraction.b.scale),
      encoding(findEncoding(contraction, schedule)),
      lhs(getLhs(foresee(contraction, schedule))),
      rhs(encoding ? encoding->getWords(nullptr)
                   : getRhs(foresee(contraction, schedule))),
      lhsTile(lhs.getTile(schedule.getTaskRows(), schedule.getDepth())),
      rhsTile(rhs.getTile(schedule.getTaskColumns(),
                          schedule.getDepth() /
                              (encoding ? encoding->getWordDepth() : 1))) {}

Resources ContractionPlan::getResources() const {
  MatrixShape sums{lhsTile.rows, rhsTile.rows, Column, sizeof(float)};
  int64_t wordDepth = encoding ? encoding->getWordDepth() : 1;
  if (isGemv(schedule)) {
    Gemv gemv(lhsTile, rhsTile);
    const Layout &fragment = gemv.stored;
    auto count = [&](Axis side) {
      return fragment.project(side, side).getInputSize(Register);
    };
    return {Gemv::kWarps, sums.getBytes() * gemv.getWarpParts(),
            fragment.getInputSize(Register) +
                lhsTile.rows * (count(Row) + count(Column) * wordDepth)};
  }
  Multiplier multiplier = getMultiplier(schedule, lhsTile, rhsTile);
  int64_t slot = getAlignedBytes(lhsTile) + getAlignedBytes(rhsTile);
  int64_t operands = multiplier.getOperandRegisters();
  if (schedule.getSparse() != 0) {
    slot += getAlignedBytes({rhsTile.rows / 2,
                             lhsTile.columns / Encoding::kPositionDepth, Column,
                             rhsTile.elementBytes});
    operands *= 2;
  } else if (encoding && schedule.getInstruction() == Instruction::Fma) {
    operands = operands * wordDepth / 4;
  } else if (hasScale) {
    // Each group has sums of its own.
    operands = 2 * operands + multiplier.getRegisters();
  }
  return {multiplier.getWarps(),
          getReservedBytes(schedule) +
              std::max(schedule.getStages() * slot, sums.getBytes()),
          multiplier.getRegisters() + operands};
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

/// `side` is the one along which the operand's positions run.
static Matrix getMatrix(const StridedAccess &memory, ArrayRef<Dim> shape,
                        Axis side) {
  Loop positions{2, shape[2]}, features{3, shape[3]};
  return {memory,
          {{0, shape[0]}, {1, shape[1]}},
          side == Row ? positions : features,
          side == Row ? features : positions};
}

static int64_t padFeatures(const Dim &features) {
  constexpr uint64_t kMinFeatures = 16;
  return static_cast<int64_t>(
      std::max(llvm::PowerOf2Ceil(features.getStaticSize()), kMinFeatures));
}

AttentionPlan::AttentionPlan(KernelAnalysis &analysis, const Attention &a,
                             ScheduleAttr schedule)
    : schedule(schedule),
      queries(getMatrix(a.query, analysis.getShape(a.op->getOperand(0)), Row)),
      keys(getMatrix(a.key, analysis.getShape(a.op->getOperand(1)), Row)),
      values(
          getMatrix(a.value, analysis.getShape(a.op->getOperand(2)), Column)),
      queryTile(queries.getTile(schedule.getTaskRows(),
                                padFeatures(queries.getSize(Column)))),
      keyTile(keys.getTile(schedule.getTaskColumns(), queryTile.columns)),
      valueTile(values.getTile(padFeatures(values.getSize(Row)), keyTile.rows)),
      weightTile{queryTile.rows, keyTile.rows, Column, sizeof(float)} {}

Multiplier AttentionPlan::getScorer() const {
  return {schedule.getInstruction(), queryTile, keyTile, schedule.getTileRows(),
          keyTile.rows};
}

Multiplier AttentionPlan::getMixer() const {
  return {schedule.getInstruction(), weightTile, valueTile,
          schedule.getTileRows(), valueTile.rows};
}

Resources AttentionPlan::getResources() const {
  Multiplier scorer = getScorer(), mixer = getMixer();
  int64_t operands =
      getAlignedBytes(queryTile) +
      (mixer.takesRegisters() ? 0 : getAlignedBytes(weightTile)) +
      schedule.getStages() *
          (getAlignedBytes(keyTile) + getAlignedBytes(valueTile));
  MatrixShape output{queryTile.rows, valueTile.rows, Column, sizeof(float)};
  // The weights are made while the scores are still there.
  return {scorer.getWarps(),
          getReservedBytes(schedule) + std::max(operands, output.getBytes()),
          mixer.getRegisters() + scorer.getRegisters() * 3 / 2 +
              mixer.getOperandRegisters()};
}

} // namespace kiln::gpu
