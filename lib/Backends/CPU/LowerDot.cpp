// Checks the schedule of a `tile.dot`, and finds the form of its weights.

#include "AmxTile.h"
#include "Dot.h"
#include "Encoding.h"
#include "Schedules.h"

namespace kiln::cpu {

/// With scales, a few rows run faster on `dot4`, which reads the same weights.
static void lowerEncoded(Lowering &lowering, const Sink &sink,
                         const Schedule &schedule, const TileProduct &product,
                         const Encoding &encoding) {
  KernelBuilder &b = lowering.b;
  ScratchMemo memo(b);
  auto lowerWhole = [&] {
    emitDot(lowering, sink, schedule, {&product, &encoding, &memo});
  };
  if (!encoding.usesAmx() || !encoding.isScaled())
    return lowerWhole();
  constexpr int64_t kFewRows = 12, kLowTile = 4;
  Schedule few = schedule;
  few.instruction = Instruction::Dot4;
  few.tile.rows = kLowTile;
  auto lowerFew = [&] {
    Encoding bytes =
        llvm::cantFail(Encoding::get(product, few, lowering.target));
    emitDot(lowering, sink, few, {&product, &bytes, &memo});
  };
  b.when(b.isLess(kFewRows, lowering.translate(getTripCount(product.rows))),
         lowerWhole, lowerFew);
}

/// What an encoding needs is for the encoding to check.
static llvm::Error checkInstruction(tile::DotOp dot, const Schedule &schedule,
                                    const CpuTarget &target) {
  if (isEncoded(schedule) || schedule.instruction == Instruction::Fma)
    return llvm::Error::success();
  auto suits = [&](Value tile) {
    Operation *op = tile.getDefiningOp();
    return tile::getShape(tile).size() == 2 &&
           (takesBf16(schedule.instruction)
                ? getElementTypeOrSelf(tile).isBF16()
                : isa_and_present<arith::ExtSIOp, arith::ExtUIOp>(op) &&
                      getElementTypeOrSelf(op->getOperand(0)).isInteger(8));
  };
  if (!takesPairs(schedule.instruction) || !suits(dot.getLhs()) ||
      !suits(dot.getRhs()) ||
      dot.getType().getElementType().getIntOrFloatBitWidth() != 32 ||
      schedule.outer != Side::Columns || schedule.stage)
    return llvm::createStringError(
        "without `bits`, `dot2` takes two operands of bytes, and `bfdot` and "
        "`amx_bf16` two of bf16, with `outer = columns` and no `stage`");
  return checkSupport(schedule.instruction, target);
}

void lowerDot(Lowering &lowering, const Sink &sink) {
  tile::DotOp dot = sink.dot;
  auto refuse = [&] { return lowering.refuse(dot) << "illegal schedule: "; };
  Schedule schedule;
  if (llvm::Error error =
          getDotSchedule(dot, lowering.target).moveInto(schedule)) {
    refuse() << llvm::toString(std::move(error));
    return;
  }
  int64_t width = lowering.b.getVectorWidth(dot.getType().getElementType());
  if (schedule.tile.columns % width != 0 ||
      schedule.tile.rows * schedule.tile.columns >
          lowering.target.vectorRegisters * width * AmxTile::kSide) {
    refuse() << "the tile of a product must be whole vectors of " << width
             << " lanes that fit the registers";
    return;
  }
  if (llvm::Error error = checkInstruction(dot, schedule, lowering.target)) {
    refuse() << llvm::toString(std::move(error));
    return;
  }
  if (!isEncoded(schedule))
    return emitDot(lowering, sink, schedule);

  std::optional<TileProduct> product = matchProduct(dot, lowering.b.analysis);
  if (!product || getEncodedArguments(lowering.b.analysis.kernel).empty()) {
    refuse() << "the product's weights are not encoded";
    return;
  }
  llvm::Expected<Encoding> encoding =
      Encoding::get(*product, schedule, lowering.target);
  if (!encoding) {
    refuse() << llvm::toString(encoding.takeError());
    return;
  }
  lowerEncoded(lowering, sink, schedule, *product, *encoding);
}

} // namespace kiln::cpu
