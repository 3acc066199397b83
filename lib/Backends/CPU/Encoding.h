// How a contraction with quantised, sparse or bf16 constant weights lays out
// its operands for the register tile.
//
// K is cut into groups, which share their scales, and each group into
// steps. A step is one or more parts, each of which is one instruction:
//
//   a row of A, in scratch   for each group: elements, scale, sum
//   a panel of B             for each group: correction, scale, zero, steps
//   a step of B              [part][column][element of a lane]
//
// Elements of B that are narrower than a byte put neighbouring parts in the
// same bytes, so that a shift and a mask decode a whole vector. Beside floats,
// integers of any width share a whole lane in that way.
//
// An instruction may want an operand signed or unsigned, so the elements are
// stored as a' = a + biasOfA and b' = b + biasOfB. The sum over a group is then
//
//   sum(a * (b - zero)) = sum(a' * b') + correction - (biasOfB + zero) * sum(a)
//   where correction = -biasOfA * sum(b')
//
// A panel may also have a list of steps, each with its own place in A. A sparse
// panel has only those. For vpmaddubsw, which saturates at 16 bits, the list
// holds the few weights that would not fit beside their neighbours.

#pragma once

#include "Multiplier.h"

#include "kiln/Backends/CPU/Schedule.h"
#include "kiln/Dialect/Constants.h"

#include "llvm/Support/Error.h"

namespace kiln::cpu {

/// Whether `instruction` also serves operands that are not encoded.
inline bool takesPairs(Instruction instruction) {
  return instruction == Instruction::Dot2 || takesBf16(instruction);
}

/// Whether a contraction's schedule asks for an encoding.
inline bool isEncoded(const Schedule &schedule) {
  return schedule.strategy == Strategy::Contraction &&
         (schedule.bits != 0 || schedule.sparse != 0 ||
          (schedule.instruction != Instruction::Fma &&
           !takesPairs(schedule.instruction)));
}

inline bool multipliesBf16(const Product &c) {
  return isa_and_present<BFloat16Type>(c.a.getNumberType()) &&
         isa_and_present<BFloat16Type>(c.b.getNumberType()) &&
         c.getAccumulatorType().isF32() && c.hasPlainFactors() &&
         !c.isDepthwise();
}

inline bool multipliesBytes(const Product &c) {
  auto isByte = [](Type type) { return type && type.isInteger(8); };
  return isByte(c.a.getNumberType()) && isByte(c.b.getNumberType()) &&
         c.getAccumulatorType().isInteger(32) && c.hasPlainFactors() &&
         !c.isDepthwise();
}

/// From so many rows on, narrow weights become floats once for all of them.
constexpr int64_t kRowsToConvertPanels = 16;

class Encoding {
public:
  /// Says why not, if the contraction or the target does not suit `schedule`.
  /// The values of the weights are for `countWeightBits` to check.
  static llvm::Expected<Encoding> get(const Product &product,
                                      const Schedule &schedule,
                                      const CpuTarget &target);

  int64_t getParts() const { return step / multiplier.getLaneK(); }
  /// The parts that share their bytes.
  int64_t getPlanes() const;
  /// Whether A is f32. B may still be integers, which become floats in
  /// registers.
  bool isFloat() const { return multiplier.instruction == Instruction::Fma; }
  bool convertsWeights() const { return isFloat() && bits < 32; }
  /// Whether so many rows share a panel that it is best converted once, into
  /// scratch. AMX can only read whole bytes, and from memory.
  bool convertsPanelsFor(int64_t rows) const {
    return usesAmx()
               ? bits < 8
               : convertsWeights() && !isSparse && rows >= kRowsToConvertPanels;
  }
  bool isBinary() const {
    return multiplier.instruction == Instruction::Popcount;
  }
  bool isBf16() const { return takesBf16(multiplier.instruction); }
  bool usesAmx() const { return multiplier.usesAmx(); }
  /// Whether each group's sums are scaled, as floats.
  bool isScaled() const {
    return isFloat() ? c->hasParameters()
                     : !isBf16() && c->getAccumulatorType().isF32();
  }
  /// Whether weights may have to wait for a listed step, lest a sum saturate.
  bool hasLeftovers() const { return multiplier.isNarrow() && bits == 8; }
  bool hasList() const { return isSparse || hasLeftovers(); }
  /// Sparse floats have the count of their NaNs and infinities in its place.
  bool hasRowSums() const {
    return isFloat() ? isSparse : biasOfB != 0 || c->b.zero;
  }

  /// The registers that a tile needs in a step. Sums that only change between
  /// steps or groups may wait on the stack.
  int64_t countRegisters(int64_t rows, int64_t vectors) const;

  /// Offsets within a group of A, and its length, in words of 32 bits.
  struct RowLayout {
    int64_t scale, sum, words;
  };
  RowLayout getRowLayout() const;
  /// Offsets within a group of B, and its length, in bytes.
  struct GroupLayout {
    int64_t scale, zero, steps, bytes;
  };
  GroupLayout getGroupLayout() const;
  int64_t getStepBytes() const { return step * columns * bits / 8; }
  int64_t getPanelBytes() const { return groupCount * getGroupLayout().bytes; }

  const Product *c;
  Multiplier multiplier;
  /// The bits of an element of B, the K of a step, and a panel's columns.
  int64_t bits, step, columns;
  bool isSparse;
  int64_t biasOfA = 0, biasOfB = 0;
  /// K's loops over groups, and those within one.
  ArrayRef<Loop> groups, k;
  int64_t groupCount, groupSize, stepsPerGroup;

private:
  void chooseBiases();
  const char *checkLegality() const;
};

/// As `countWeightBits`, for all that can be encoded.
int64_t countEncodedBits(const Contraction &contraction,
                         ArrayRef<LaunchOp> launches);

/// The listed steps for each step of K, over a sample of the panels.
double estimateListedSteps(const Encoding &encoding,
                           ArrayRef<LaunchOp> launches);

/// Gives the kernel, as its last arguments, B's panels and, if it has a list:
/// where each panel's steps start, their words of A, and the steps themselves.
void encodeWeights(func::FuncOp kernel, const Encoding &encoding,
                   ArrayRef<LaunchOp> launches);

/// On each argument that `encodeWeights` has given a kernel.
constexpr StringLiteral kEncodedAttr = "tile.encoded";

inline SmallVector<Value> getEncodedArguments(func::FuncOp kernel) {
  SmallVector<Value> found;
  for (BlockArgument argument : kernel.getArguments())
    if (kernel.getArgAttr(argument.getArgNumber(), kEncodedAttr))
      found.push_back(argument);
  return found;
}

} // namespace kiln::cpu
