// Special registers, scalar arithmetic, barriers and the instructions that
// exchange values within a warp.

#include "Block.h"
#include "Floats.h"

#include <atomic>
#include <cmath>

namespace kiln::emulator {
namespace {

//===----------------------------------------------------------------------===//
// One thread
//===----------------------------------------------------------------------===//

void readGeometry(Thread &thread, const Statement &statement) {
  const Block &block = *thread.block;
  const uint64_t alongX[] = {thread.id, block.index, block.threads.size(),
                             static_cast<uint64_t>(block.grid->call.tasks)};
  uint32_t which = statement.choices[0];
  // Grids and blocks have one dimension: others have index 0 and size 1.
  thread.set(0, statement.choices[1] == 0 ? alongX[which] : which >= 2);
}

float flush(float value, bool flushesSubnormals) {
  return flushesSubnormals && std::fpclassify(value) == FP_SUBNORMAL
             ? std::copysign(0.0F, value)
             : value;
}

/// The ISA bounds the error of these but not their bits, so they are exact.
void approximate(Thread &thread, const Statement &statement) {
  enum { Ex2, Lg2, Rsqrt, Sqrt, Rcp, Tanh };
  bool flushes = statement.choices[1];
  float x = flush(thread.getFloat(1), flushes), y = 0;
  switch (statement.choices[0]) {
  case Ex2:
    y = std::exp2(x);
    break;
  case Lg2:
    y = std::log2(x);
    break;
  case Rsqrt:
    y = 1 / std::sqrt(static_cast<double>(x));
    break;
  case Sqrt:
    y = std::sqrt(x);
    break;
  case Rcp:
    y = 1 / x;
    break;
  default:
    y = std::tanh(x);
  }
  thread.setFloat(0, flush(y, flushes));
}

void divide(Thread &thread, const Statement &statement) {
  bool isFull = statement.choices[0], flushes = statement.choices[1];
  float a = flush(thread.getFloat(1), flushes);
  float b = flush(thread.getFloat(2), flushes);
  // div.approx multiplies by a reciprocal, which underflows for a huge divisor.
  bool underflows = !isFull && std::abs(b) > 0x1p126F;
  thread.setFloat(
      0, flush(underflows ? a * std::copysign(0.0F, b) : a / b, flushes));
}

/// Ties go away from zero.
void roundToTf32(Thread &thread, const Statement &) {
  uint32_t bits = thread.get(1);
  thread.set(0, std::isnan(thread.getFloat(1)) ? 0x7fffe000
                                               : (bits + 0x1000) & ~0x1fffU);
}

void roundPair(Thread &thread, const Statement &statement) {
  auto round = statement.choices[0] ? roundToBFloat : roundToHalf;
  thread.set(0, round(thread.getFloat(1)) << 16 | round(thread.getFloat(2)));
}

void multiplyAddPairs(Thread &thread, const Statement &statement) {
  auto extend = statement.choices[0] ? extendBFloat : extendHalf;
  auto round = statement.choices[0] ? roundToBFloat : roundToHalf;
  uint32_t result = 0;
  for (uint32_t shift : {0, 16}) {
    auto get = [&](size_t operand) -> double {
      return extend(thread.get(operand) >> shift & 0xffff);
    };
    result |= round(get(1) * get(2) + get(3)) << shift;
  }
  thread.set(0, result);
}

void compare(Thread &thread, const Statement &statement) {
  thread.set(0,
             (thread.get(1) != thread.get(2)) == (statement.choices[0] == 1));
}

void trap(Thread &thread, const Statement &) {
  thread.block->fault(thread, "trap", "reached code that must not run");
}

//===----------------------------------------------------------------------===//
// Several threads
//===----------------------------------------------------------------------===//

void runBarrier(Thread &thread, const Statement &statement) {
  bool isAligned = statement.choices[0] == 0 || statement.choices[3] == 1;
  thread.block->arriveAtBarrier(
      thread, thread.get(0), statement.operands.size() > 1 ? thread.get(1) : 0,
      /*waits=*/statement.choices[2] == 0, isAligned);
}

/// Meets the lanes that the last operand names.
uint32_t meetMembers(Thread &thread, const Statement &statement) {
  return thread.block->meetLanes(
      thread, thread.get(statement.operands.size() - 1), /*isAligned=*/false);
}

void synchronizeWarp(Thread &thread, const Statement &statement) {
  uint32_t lanes = meetMembers(thread, statement);
  if (lanes == 0)
    return;
  std::span<Thread> warp = thread.block->getWarp(thread);
  Arrivals arrivals;
  forEachLane(lanes, [&](int lane) { arrivals.add(warp[lane]); });
  Clock seen = arrivals.seen.getClock(), fenced = arrivals.fenced.getClock();
  forEachLane(lanes, [&](int lane) {
    warp[lane].seen.clock = seen;
    warp[lane].fenced.clock = fenced;
  });
}

/// shfl.sync d[|p], a, b, c, mask. It orders no memory accesses.
void shuffle(Thread &thread, const Statement &statement) {
  enum { Up, Down, Butterfly, Index };
  uint32_t lanes = meetMembers(thread, statement);
  if (lanes == 0)
    return;
  std::span<Thread> warp = thread.block->getWarp(thread);
  auto getFirstInput = [](const Thread &member) {
    return member.statement->operands.size() - 4;
  };
  // What comes from a lane that takes no part is undefined: here, a NaN.
  std::array<uint32_t, warpSize> values;
  values.fill(~0U);
  forEachLane(lanes, [&](int lane) {
    values[lane] = warp[lane].get(getFirstInput(warp[lane]));
  });
  forEachLane(lanes, [&](int lane) {
    Thread &member = warp[lane];
    size_t a = getFirstInput(member);
    int b = member.get(a + 1) & 31, clamp = member.get(a + 2) & 31;
    int segment = member.get(a + 2) >> 8 & 31;
    int first = lane & segment, limit = first | (clamp & ~segment);
    const int sources[] = {lane - b, lane + b, lane ^ b,
                           first | (b & ~segment)};
    int source = sources[statement.choices[0]];
    bool inRange =
        statement.choices[0] == Up ? source >= limit : source <= limit;
    member.set(0, values[inRange ? source : lane]);
    if (a == 2)
      member.set(1, inRange);
  });
}

void vote(Thread &thread, const Statement &statement) {
  uint32_t lanes = meetMembers(thread, statement), ballot = 0;
  std::span<Thread> warp = thread.block->getWarp(thread);
  forEachLane(lanes, [&](int lane) {
    ballot |= static_cast<uint32_t>(warp[lane].get(1) != 0) << lane;
  });
  const uint32_t results[] = {ballot == lanes, ballot != 0, ballot};
  forEachLane(lanes, [&](int lane) {
    warp[lane].set(0, results[statement.choices[0]]);
  });
}

void elect(Thread &thread, const Statement &statement) {
  uint32_t lanes = meetMembers(thread, statement);
  int leader = std::countr_zero(lanes);
  forEachLane(lanes, [&](int lane) {
    Thread &member = thread.block->getWarp(thread)[lane];
    member.set(0, leader);
    member.set(1, lane == leader);
  });
}

constexpr Instruction basicInstructions[] = {
    {"mov.u32%(tid|ctaid|ntid|nctaid).(x|y|z)", readGeometry, 1},
    {"mov.u32%laneid",
     [](Thread &thread, const Statement &) { thread.set(0, thread.getLane()); },
     1},
    {"mov.(b32|u32|f32|b64|u64)",
     [](Thread &thread, const Statement &) { thread.set(0, thread.get64(1)); },
     2},
    {"setp.(eq|ne).(b32|u32|s32)", compare, 3},
    {"selp.(b32|u32|s32)",
     [](Thread &thread, const Statement &) {
       thread.set(0, thread.get(thread.get(3) ? 1 : 2));
     },
     4},
    {"(ex2|lg2|rsqrt|sqrt|rcp|tanh).approx(|.ftz).f32", approximate, 2},
    {"div.(approx|full)(|.ftz).f32", divide, 3},
    {"cvt.rna.tf32.f32", roundToTf32, 2},
    {"cvt.rn.(f16|bf16)x2.f32", roundPair, 3},
    {"fma.rn.(f16|bf16)x2", multiplyAddPairs, 4},
    {"trap", trap},
    {"exit",
     [](Thread &thread, const Statement &) { thread.block->exit(thread); }},

    {"(bar|barrier)(|.cta).(sync|arrive)(|.aligned)", runBarrier, 1, 2},
    {"bar.warp.sync", synchronizeWarp, 1},
    // Blocks run on different threads of the host.
    {"membar.(cta|gl|sys)",
     [](Thread &, const Statement &) {
       std::atomic_thread_fence(std::memory_order_seq_cst);
     }},
    {"shfl.sync.(up|down|bfly|idx).b32", shuffle, 5, 6},
    {"vote.sync.(all|any|ballot).(pred|b32)", vote, 3},
    {"elect.sync", elect, 3},
    // There is no register file to divide, but all four warps must come.
    {"setmaxnreg.(inc|dec).sync.aligned.u32",
     [](Thread &thread, const Statement &) {
       thread.block->meetWarpgroup(thread);
     },
     1},
};

} // namespace

std::span<const Instruction> getBasicInstructions() {
  return basicInstructions;
}

} // namespace kiln::emulator
