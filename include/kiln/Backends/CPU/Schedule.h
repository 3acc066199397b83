// The schedule of a kernel or a `tile.dot` on a CPU. docs/code-generation.md
// explains each parameter.

#pragma once

#include "kiln/Target/Schedule.h"

namespace kiln::cpu {

enum class Strategy : uint8_t {
  Map,
  Contraction,
  Attention,
  Winograd2,
  Winograd4,
  Strassen
};
enum class Side : uint8_t { Rows, Columns };
enum class Instruction : uint8_t {
  Fma,
  Dot2,
  Dot4,
  Popcount,
  Amx,
  BfDot,
  AmxBf16
};
constexpr StringRef kInstructionNames[] = {
    "fma", "dot2", "dot4", "popcount", "amx", "bfdot", "amx_bf16"};

inline bool isAmx(Instruction instruction) {
  return instruction == Instruction::Amx || instruction == Instruction::AmxBf16;
}
inline bool takesBf16(Instruction instruction) {
  return instruction == Instruction::BfDot ||
         instruction == Instruction::AmxBf16;
}

struct Schedule : TypedSchedule<Schedule> {
  static constexpr StringLiteral kDevice = "a CPU";

  void map(ScheduleMapper &mapper) {
    constexpr int64_t kMaxUnroll = 64, kMaxBits = 16, kMaxBlock = 64;
    mapper.mapStrategy(strategy, {"map", "contraction", "attention",
                                  "winograd2", "winograd4", "strassen"});
    mapper.map("tile", tile);
    mapper.map("task", task);
    mapper.map("depth", blockK, 0);
    mapper.map("unroll", unroll, 1, kMaxUnroll);
    mapper.map("outer", outer, {"rows", "columns"});
    mapper.map("split", split, {"rows", "columns"});
    mapper.map("pack", pack);
    mapper.map("prefetch", prefetch);
    mapper.map("stage", stage);
    mapper.map("instruction", instruction, kInstructionNames);
    mapper.map("bits", bits, 0, kMaxBits);
    mapper.require(bits == 0 || llvm::isPowerOf2_64(bits),
                   "`bits` must be 0, 1, 2, 4, 8 or 16");
    mapper.map("sparse", sparse, 0, kMaxBlock);
  }

  Strategy strategy = Strategy::Contraction;
  TileSize tile = {}, task = {};
  int64_t blockK = 0, unroll = 1;
  Side outer = Side::Rows, split = Side::Rows;
  bool pack = false, prefetch = false, stage = false;
  Instruction instruction = Instruction::Fma;
  int64_t bits = 0, sparse = 0;
};

} // namespace kiln::cpu
