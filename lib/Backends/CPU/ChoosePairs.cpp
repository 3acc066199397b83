// The default schedules of the instructions that take two terms of 16 bits.

#include "AmxTile.h"
#include "CostModel.h"

namespace kiln::cpu {

using enum Instruction;

Instruction chooseBf16Instruction(const CpuTarget &target) {
  if (Multiplier::get(AmxBf16, target))
    return AmxBf16;
  // Intel's cores take longer for `bfdot` than for two multiply-adds.
  bool isIntel =
      target.hasFeature("sse2") && !StringRef(target.cpu).starts_with("znver");
  return !isIntel && Multiplier::get(BfDot, target) ? BfDot : Fma;
}

Schedule pairTerms(Schedule choice, Instruction instruction, int64_t rows,
                   const CpuTarget &target) {
  constexpr int64_t kFewestRows = 16, kTaskRows = 64, kTaskColumns = 128;
  constexpr int64_t kLongestStep = 1024;
  if (instruction == Fma || rows < kFewestRows)
    return choice;
  choice.instruction = instruction;
  auto &[height, panel] = choice.tile;
  if (isAmx(instruction))
    height = panel = 2 * AmxTile::kSide;
  // A product that is not fused with its sum takes a register.
  int64_t vectors = ceilDiv(panel * sizeof(int32_t), target.vectorBytes);
  if (height > 1 && countRegisters(height, vectors) == target.vectorRegisters &&
      Multiplier::get(instruction, target)->countOperations() > 1)
    --height;
  choice.task = {ceilDiv(kTaskRows, height) * height,
                 ceilDiv(kTaskColumns, panel) * panel};
  choice.unroll = 4;
  choice.stage = choice.prefetch = false;
  if (choice.strategy == Strategy::Attention) {
    choice.blockK = choice.task.columns;
  } else {
    choice.outer = Side::Columns;
    choice.blockK = kLongestStep;
  }
  return choice;
}

} // namespace kiln::cpu
