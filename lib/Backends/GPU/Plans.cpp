// Works out the tiles, warps and shared memory that a schedule gives a
// contraction or an attention. It builds no IR.

#include "Engine.h"
#include "Pipeline.h"

namespace kiln::gpu {

using enum Axis;

constexpr int64_t kGemvWarps = 8;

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
                                 ScheduleAttr schedule, Value encoded)
    : schedule(schedule), hasScale(contraction.b.scale),
      encoding(findEncoding(contraction, schedule)),
      lhs(getLhs(foresee(contraction, schedule))),
      rhs(encoding ? encoding->getWords(encoded)
                   : getRhs(foresee(contraction, schedule))),
      lhsTile(lhs.getTile(schedule.getTaskRows(), schedule.getDepth())),
      rhsTile(rhs.getTile(schedule.getTaskColumns(),
                          schedule.getDepth() /
                              (encoding ? encoding->getWordDepth() : 1))) {}

Multiplier ContractionPlan::getMultiplier() const {
  Instruction instruction = schedule.getInstruction();
  int64_t rows = schedule.getTileRows(), columns = schedule.getTileColumns();
  TileShape decoded{rhsTile.rows, lhsTile.columns, rhsTile.inner,
                    lhsTile.elementBytes};
  if (schedule.getSparse() != 0)
    return {instruction, decoded, lhsTile, columns, rows};
  return {instruction, lhsTile, decoded, rows, columns};
}

TileShape ContractionPlan::getPositionTile() const {
  return {rhsTile.rows / 2, lhsTile.columns / Encoding::kPositionDepth, Column,
          rhsTile.elementBytes};
}

/// Neighbouring chunks of encoded weights are those of different columns.
Layout ContractionPlan::getGemvFragment() const {
  int64_t span = encoding ? rhsTile.getChunk() : rhsTile.getSize(rhsTile.inner);
  return getCoalescedLayout(rhsTile, std::min(rhsTile.getChunk(), span), span,
                            kGemvWarps);
}

/// The number of warps that have different parts of the depth.
static int64_t countParts(const Layout &fragment) {
  return int64_t{1} << llvm::popcount<uint64_t>(fragment.getMask(Warp, Column));
}

Resources ContractionPlan::getResources() const {
  TileShape sums{lhsTile.rows, rhsTile.rows, Column, sizeof(float)};
  int64_t wordDepth = encoding ? encoding->getWordDepth() : 1;
  if (isGemv(schedule)) {
    Layout fragment = getGemvFragment();
    auto count = [&](Axis side) {
      return fragment.project(side, side).getInputSize(Register);
    };
    return {kGemvWarps, sums.getBytes() * countParts(fragment),
            fragment.getInputSize(Register) +
                lhsTile.rows * (count(Row) + count(Column) * wordDepth)};
  }
  Multiplier multiplier = getMultiplier();
  int64_t slot = getAlignedBytes(lhsTile) + getAlignedBytes(rhsTile);
  int64_t operands = multiplier.getOperandRegisters();
  if (schedule.getSparse() != 0) {
    slot += getAlignedBytes(getPositionTile());
    operands *= 2;
  } else if (encoding && schedule.getInstruction() == Instruction::Fma) {
    operands = operands * wordDepth / 4;
  } else if (hasScale) {
    // Each group has sums of its own.
    operands = 2 * operands + multiplier.getRegisters();
  }
  return {multiplier.getWarps(),
          Pipeline::getReservedBytes(schedule) +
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

int64_t AttentionPlan::getQueryStart() const {
  return Pipeline::getReservedBytes(schedule);
}

int64_t AttentionPlan::getWeightStart() const {
  return getQueryStart() + getAlignedBytes(queryTile);
}

int64_t AttentionPlan::getRingStart() const {
  return getWeightStart() +
         (getMixer().takesRegisters() ? 0 : getAlignedBytes(weightTile));
}

Resources AttentionPlan::getResources() const {
  Multiplier scorer = getScorer(), mixer = getMixer();
  int64_t ring = schedule.getStages() *
                 (getAlignedBytes(keyTile) + getAlignedBytes(valueTile));
  TileShape output{queryTile.rows, valueTile.rows, Column, sizeof(float)};
  // The weights are made while the scores are still there.
  return {scorer.getWarps(),
          std::max(getRingStart() + ring, getQueryStart() + output.getBytes()),
          mixer.getRegisters() + scorer.getRegisters() * 3 / 2 +
              mixer.getOperandRegisters()};
}

} // namespace kiln::gpu
