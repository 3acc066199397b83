// A kernel's sites, decoded into PTX statements and the functions that run
// them.

#pragma once

#include "kiln/Emulator/Image.h"

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::emulator {

struct Thread;
struct Statement;
using Handler = void (*)(Thread &, const Statement &);

/// A slot of the frame plus a constant, or the constant alone.
struct Operand {
  int32_t slot = -1;
  uint64_t constant = 0;
};

struct Statement {
  /// Null for a branch.
  Handler run = nullptr;
  std::string opcode;
  /// What each group of the instruction's pattern matched.
  std::array<uint32_t, 6> choices = {};
  /// In the order written, with no regard to braces and brackets.
  std::vector<Operand> operands;
  /// The statement runs if this is not zero or, if inverted, if it is.
  Operand guard = {-1, 1};
  bool isGuardInverted = false;
  /// The statement that a branch goes to.
  size_t target = 0;
};

/// Some forms of a PTX instruction.
struct Instruction {
  /// In a pattern, `(a|b|)` matches any of its alternatives and gives its
  /// position, and `#` matches a number and gives its value. The name of a
  /// special register that is read follows the opcode.
  std::string_view pattern;
  Handler run;
  uint32_t minOperands = 0, maxOperands = minOperands;
};

std::span<const Instruction> getBasicInstructions();
std::span<const Instruction> getCopyInstructions();
std::span<const Instruction> getTensorCoreInstructions();

/// Enough for any kernel, and few enough for the spare bits of a `Stamp`.
constexpr uint32_t lineBits = 13;

class Program {
public:
  explicit Program(const Image &image);

  const Image &image;
  /// For each site that is not a memory access.
  std::vector<std::span<const Statement>> statements;
  /// The first instruction that could not be decoded, if any.
  std::string unknown;

  /// Each "file:line", after an empty one, and which of them each site is on.
  std::vector<std::string_view> lines = {""};
  std::vector<uint16_t> siteLines;
  /// For each parameter. Only the buffers of a kernel from Python have one.
  std::vector<std::string_view> names;

private:
  void readDescriptions();

  std::map<std::pair<std::string_view, uint32_t>, std::vector<Statement>> texts;
};

} // namespace kiln::emulator
