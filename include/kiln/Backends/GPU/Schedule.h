// The schedule of a kernel or a `tile.dot` on a GPU. docs/gpu.md explains each
// parameter.

#pragma once

#include "kiln/Target/Schedule.h"

namespace kiln::gpu {

/// A GEMV reads its operands straight into registers, which suits a product of
/// so few rows that no element is used often.
enum class Strategy : uint8_t { Map, Contraction, Gemv, Attention };
enum class Instruction : uint8_t { Fma, Mma, Wgmma };

struct Schedule : TypedSchedule<Schedule> {
  static constexpr StringLiteral kDevice = "a GPU";
  static constexpr int64_t kMaxStages = 16;

  void map(ScheduleMapper &mapper);
  bool isGemv() const { return strategy == Strategy::Gemv; }
  /// Whether it is for a matmul or a convolution.
  bool isForContraction() const {
    return strategy == Strategy::Contraction || isGemv();
  }

  Strategy strategy = Strategy::Contraction;
  /// A GEMV has no `tile`.
  TileSize tile = {}, task = {};
  int64_t blockK = 0, unroll = 1;
  bool pack = false;
  Instruction instruction = Instruction::Fma;
  int64_t stages = 0, splitK = 1;
  bool tma = false;
  int64_t bits = 0, sparse = 0;
};

} // namespace kiln::gpu
