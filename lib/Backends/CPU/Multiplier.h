// The instructions that a register tile multiplies with. Each adds, to every
// 32-bit lane of a vector of sums, the products of the elements that its two
// operands hold in that lane.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Backends/CPU/Schedule.h"

namespace kiln::cpu {

using namespace codegen;

class Multiplier {
public:
  /// One element in each lane, of any type.
  Multiplier() = default;
  /// None if the target has no such instruction.
  static std::optional<Multiplier> get(Instruction instruction,
                                       const CpuTarget &target);

  /// The elements in a lane of an operand.
  int64_t getLaneK() const;
  /// Whether products first gather in narrow lanes, which `widen` then adds to
  /// the sums. Those can overflow, so the caller must bound their terms.
  bool isNarrow() const;
  /// Whether one operand's bytes must be unsigned, where otherwise both are
  /// signed.
  bool mixesSigns() const { return getLaneK() == 4 && isX86; }
  bool usesAmx() const { return isAmx(instruction); }
  /// The vector operations in one `multiplyAdd`.
  int64_t countOperations() const;

  /// A narrow `sum` starts as null. For `amx`, this is `dot4`.
  Value multiplyAdd(KernelBuilder &b, Value lhs, Value rhs, Value sum) const;
  Value widen(KernelBuilder &b, Value narrow, Value sum) const;

  Instruction instruction = Instruction::Fma;
  /// With `mixesSigns`, which operand is the unsigned one.
  bool isLhsUnsigned = false;

private:
  Value keepInOrder(KernelBuilder &b, Value sum) const;
  Value multiplyPairs(KernelBuilder &b, Value lhs, Value rhs) const;
  Value callX86(KernelBuilder &b, ArrayRef<StringRef> namesByWidth,
                int64_t resultBits, ValueRange operands) const;

  int64_t vectorBytes = 0;
  /// Whether x86's integer multiplies reach the full width of a vector.
  bool isX86 = false;
  /// Whether one instruction both multiplies and adds.
  bool isFused = true;
};

/// Says so if the target has no such instruction.
llvm::Error checkSupport(Instruction instruction, const CpuTarget &target);

/// The bits of `vector`, as elements of another type.
Value reinterpret(KernelBuilder &b, Value vector, Type elementType);

} // namespace kiln::cpu
