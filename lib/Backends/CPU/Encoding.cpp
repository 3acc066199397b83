// Decides whether a contraction can be encoded as a schedule says, and works
// out the layout.

#include "Encoding.h"
#include "AmxTile.h"

namespace kiln::cpu {

using enum Instruction;

/// The most that a sum in narrow lanes can hold.
constexpr int64_t kNarrowLimit = std::numeric_limits<int16_t>::max();
constexpr int64_t kMaxPopcountParts = 4, kMaxParts = 64;

static bool hasStaticLayout(const Reading &operand) {
  return cast<ShapedType>(operand.memory.buffer.getType()).hasStaticShape();
}

llvm::Expected<Encoding> Encoding::get(const Product &c,
                                       const Schedule &schedule,
                                       const CpuTarget &target) {
  if (llvm::Error error = checkSupport(schedule.instruction, target))
    return error;
  Dim columns = c.columns.size * getTripCount(c.batch);
  if (c.isDepthwise() || c.panelWidth || !hasStaticLayout(c.b) ||
      (c.b.scale && !hasStaticLayout(*c.b.scale)) ||
      (c.b.zero && !hasStaticLayout(*c.b.zero)) ||
      (columns * getTripCount(c.k)).getConstant().value_or(0) == 0)
    return llvm::createStringError(
        "only weights of a static shape can be encoded, and not those of a "
        "depthwise convolution");

  Encoding e;
  e.c = &c;
  e.multiplier = *Multiplier::get(schedule.instruction, target);
  e.bits = e.isFloat() && schedule.bits == 0 ? 32 : schedule.bits;
  e.isSparse = schedule.sparse != 0;
  e.step = e.isSparse ? schedule.sparse : schedule.blockK;
  e.columns = schedule.tile.columns;
  e.groups = c.getGroups();
  e.k = ArrayRef(c.k).drop_front(e.groups.size());
  e.groupCount = getTripCount(e.groups).getStaticSize();
  e.groupSize = getTripCount(e.k).getStaticSize();
  if (const char *error = e.checkLegality())
    return llvm::createStringError(error);
  if (e.usesAmx() && e.bits < 8 && schedule.outer != Side::Columns)
    return llvm::createStringError(
        "`amx` needs `outer = columns` for fewer than 8 bits");
  e.stepsPerGroup = llvm::divideCeilSigned(e.groupSize, e.step);
  e.chooseBiases();
  return e;
}

const char *Encoding::checkLegality() const {
  Type lhs = c->a.getNumberType(), rhs = c->b.getNumberType();
  Type sums = c->getAccumulatorType();
  auto isUpTo = [](Type type, unsigned width) {
    return type && (type.isInteger(8) ||
                    (width == 16 && type.isSignlessInteger(width)));
  };
  switch (multiplier.instruction) {
  case Fma:
    if (!sums.isF32() || lhs != sums || c->a.zero)
      return "sparse or narrow weights need f32 beside them for `fma`";
    if (!convertsWeights() && (rhs != sums || !c->hasPlainFactors()))
      return "sparse floats must be f32, with no scale";
    if (convertsWeights() &&
        (!isUpTo(rhs, 16) || bits < 2 || bits > rhs.getIntOrFloatBitWidth()))
      return "`bits` must be from 2 to the width of the weights' integers";
    break;
  case Popcount:
    if (!c->a.isSign || !c->b.isSign || bits != 1 || isSparse ||
        getParts() > kMaxPopcountParts || c->hasParameters())
      return "`popcount` needs booleans with no scale, `bits = 1` and a depth "
             "up to 128";
    break;
  case Amx:
    if (!isUpTo(lhs, 8) || !isUpTo(rhs, 8) || c->a.zero || isSparse ||
        (step != 32 && step != 64) || bits < 2 || bits > 8 ||
        (bits < 8 && !isScaled()))
      return "`amx` needs dense 8-bit integers, `bits = 8` unless they have "
             "scales, and a `depth` of 32 or 64";
    break;
  case BfDot:
  case AmxBf16:
    if (!multipliesBf16(*c) || bits != 16 || isSparse ||
        step != (usesAmx() ? 2 * AmxTile::kSide : 2))
      return "`bfdot` and `amx_bf16` need dense operands of bf16, `bits = 16` "
             "and a `depth` of 2 and 32";
    return nullptr;
  default:
    unsigned widest = multiplier.instruction == Dot2 ? 16 : 8;
    if (!isUpTo(lhs, widest) || !isUpTo(rhs, 16) || c->a.zero)
      return "`dot4` needs 8-bit integers, and `dot2` those or i16";
    if (bits < 2 || bits > std::min(widest, rhs.getIntOrFloatBitWidth()))
      return "`bits` must be from 2 to the width of the weights' elements";
  }
  if (!sums.isF32() && (!sums.isInteger(32) || c->hasParameters()))
    return "the sums must be f32 or, if there are no scales, i32";
  if (step == 0 || step % (multiplier.getLaneK() * getPlanes()) != 0 ||
      getParts() > kMaxParts)
    return "`depth` or `sparse` must be a small multiple of what one vector "
           "of the weights covers";
  if (isScaled() && hasList())
    return "weights with scales cannot be sparse, or saturate `dot4`";

  if (isFloat() || isBinary())
    return nullptr;
  int64_t largestOfA = lhs.isInteger(8) ? 255 : kNarrowLimit + 1;
  int64_t largestOfB = bits < 8 || multiplier.getLaneK() == 4 ? (1 << bits) - 1
                                                              : 1 << (bits - 1);
  if (multiplier.isNarrow() && bits < 8 &&
      2 * getParts() * largestOfB * 128 > kNarrowLimit)
    return "the 16-bit sums of a step this deep could overflow";
  if (isScaled() && !llvm::isInt<32>(groupSize * largestOfA * largestOfB))
    return "the sums of a group could overflow";
  return nullptr;
}

void Encoding::chooseBiases() {
  // AMX takes either sign. With scales, it shares its weights with `dot4`.
  if (isFloat() || isBinary() || isBf16() || (usesAmx() && !isScaled()))
    return;
  bool isUnsignedA = c->a.getNumberType().isUnsignedInteger();
  bool isUnsignedB = c->b.getNumberType().isUnsignedInteger();
  // A mask leaves narrow weights unsigned.
  bool wantsUnsignedB = bits < 8;
  if (multiplier.getLaneK() == 4) {
    if (multiplier.mixesSigns()) {
      multiplier.isLhsUnsigned = bits == 8 && (isUnsignedA || hasLeftovers());
      wantsUnsignedB = !multiplier.isLhsUnsigned;
    }
    biasOfA = 128 * (multiplier.isLhsUnsigned - isUnsignedA);
  }
  biasOfB = (1 << (bits - 1)) * (wantsUnsignedB - isUnsignedB);
}

int64_t Encoding::getPlanes() const {
  if (isFloat())
    return 32 / bits;
  return bits < 8 && !isBinary() ? 8 / bits : 1;
}

int64_t Encoding::countRegisters(int64_t rows, int64_t vectors) const {
  // A vector of B is held both as it was loaded and as it is decoded.
  int64_t operands = vectors * (getPlanes() > 1 ? 2 : 1) + 1;
  if (convertsPanelsFor(getTripCount(c->rows).getConstant().value_or(0)))
    return rows * vectors + vectors + 1;
  // The mask and the exponent of a conversion.
  operands += convertsWeights() ? 2 : 0;
  constexpr int64_t kPopcountTemporaries = 4;
  // With a single part, the ones that widen it are in use all the time.
  operands += multiplier.isNarrow() && getParts() == 1;
  return rows * vectors + operands +
         (isBinary() ? kPopcountTemporaries : multiplier.countOperations() > 1);
}

Encoding::RowLayout Encoding::getRowLayout() const {
  int64_t scale = stepsPerGroup * getParts();
  int64_t sum = scale + c->a.scale.has_value();
  return {scale, sum, sum + hasRowSums()};
}

Encoding::GroupLayout Encoding::getGroupLayout() const {
  auto getBytes = [&](const std::optional<Reading> &parameter) {
    return parameter
               ? columns * getByteWidth(parameter->memory.buffer.getType())
               : 0;
  };
  int64_t scale = biasOfA ? columns * sizeof(int32_t) : 0;
  int64_t zero = scale + getBytes(c->b.scale);
  int64_t steps = zero + getBytes(c->b.zero);
  return {scale, zero, steps,
          steps + (isSparse ? 0 : stepsPerGroup * getStepBytes())};
}

} // namespace kiln::cpu
