// ldmatrix, stmatrix, mma.sync, mma.sp and wgmma, with the PTX ISA's fragment
// and descriptor layouts.
//
// In every fragment a warp is 8 groups of 4 lanes. A register of all 32 lanes
// holds a tile of 8 rows by 16 bytes: a row to each group, and 4 bytes of it to
// each of the group's lanes.

#include "Block.h"
#include "Floats.h"
#include "Swizzle.h"

#include <cstring>

namespace kiln::emulator {
namespace {

constexpr uint32_t tileRows = 8, groupLanes = 4;

//===----------------------------------------------------------------------===//
// ldmatrix and stmatrix
//===----------------------------------------------------------------------===//

/// ldmatrix {registers}, [address] and stmatrix [address], {registers}. Lane
/// 8t + r gives the address of row r of tile t.
void moveMatrices(Thread &thread, const Statement &statement) {
  Block &block = *thread.block;
  std::span<Thread> warp = block.meetWarp(thread);
  if (warp.empty())
    return;
  bool isStore = statement.choices[0], isTransposed = statement.choices[2];
  uint32_t tiles = 1 << statement.choices[1];
  if (statement.operands.size() != tiles + 1)
    block.fault(thread, "invalid instruction",
                "gives the wrong number of "
                "registers to ",
                statement.opcode);
  for (Thread &lane : warp)
    ++lane.seen.own[ByWarp];
  Access access{
      warp, {thread.seen.own[ByWarp], thread.agents[ByWarp], ByWarp}, isStore};

  std::array<char *, warpSize> rows;
  for (uint32_t lane = 0; lane < tiles * tileRows; ++lane) {
    uint32_t address = warp[lane].get(isStore ? 0 : tiles);
    rows[lane] = block.shared.access(access, address, atomBytes, atomBytes);
    if (block.grid->isCounted)
      block.traffic.add(warp[lane].id, thread.site, true, isStore, address,
                        atomBytes, atomBytes);
  }
  for (uint32_t tile = 0; tile < tiles; ++tile)
    for (uint32_t lane = 0; lane < warpSize; ++lane) {
      uint32_t bits = isStore ? warp[lane].get(1 + tile) : 0;
      auto halves = std::bit_cast<std::array<uint16_t, 2>>(bits);
      for (uint32_t i = 0; i < 2; ++i) {
        uint32_t row = lane / groupLanes, column = lane % groupLanes * 2 + i;
        if (isTransposed)
          std::swap(row, column);
        char *element = rows[tile * tileRows + row] + 2 * column;
        isStore ? std::memcpy(element, &halves[i], 2)
                : std::memcpy(&halves[i], element, 2);
      }
      if (!isStore)
        warp[lane].set(tile, std::bit_cast<uint32_t>(halves));
    }
}

//===----------------------------------------------------------------------===//
// Fragments
//===----------------------------------------------------------------------===//

enum Element : uint32_t { F16, BF16, TF32, E4M3, S8, U8 };

constexpr uint32_t warpRows = 16, maxDepth = 32, maxColumns = 256;

uint32_t getElementsPerWord(Element type) {
  return type == TF32 ? 1 : type < TF32 ? 2 : 4;
}

/// Some elements of an operand, by position along M or N, and along K.
struct View {
  float &operator()(uint32_t outer, uint32_t k) const {
    return data[outer * outerStride + k * depthStride];
  }
  View transposed() const { return {data, depthStride, outerStride}; }

  float *data;
  uint32_t outerStride, depthStride;
};

/// Puts the elements of the `word`th 4 bytes of a row in their places.
void unpack(Element type, uint32_t bits, View to, uint32_t row, uint32_t word) {
  if (type == TF32) {
    to(row, word) = std::bit_cast<float>(bits & ~0x1fffU);
    return;
  }
  if (type > TF32) {
    for (uint32_t i = 0; i < 4; ++i, bits >>= 8)
      to(row, 4 * word + i) = type == E4M3 ? extendE4M3(bits)
                              : type == S8 ? static_cast<int8_t>(bits)
                                           : static_cast<float>(bits & 0xff);
    return;
  }
  for (uint32_t i = 0; i < 2; ++i, bits >>= 16)
    to(row, 2 * word + i) =
        type == F16 ? extendHalf(bits & 0xffff) : extendBFloat(bits);
}

/// Reads a fragment whose tiles go down `tilesDown` at a time, then along K.
void readFragment(std::span<Thread> warp, size_t firstOperand, uint32_t tiles,
                  uint32_t tilesDown, Element type, View to) {
  for (uint32_t tile = 0; tile < tiles; ++tile) {
    uint32_t row = tile % tilesDown * tileRows;
    uint32_t word = tile / tilesDown * groupLanes;
    for (uint32_t lane = 0; lane < warpSize; ++lane)
      unpack(type, warp[lane].get(firstOperand + tile), to,
             row + lane / groupLanes, word + lane % groupLanes);
  }
}

/// The sums of one row in 8 columns. A float holds any sum of 32 products of
/// bytes exactly.
constexpr uint32_t tileColumns = 8;
using Sums = std::array<float, tileColumns>;

/// What D is besides the products: nothing, or the operands from `first` on.
struct Addend {
  enum Kind : uint8_t { None, Float, Integer } kind;
  size_t first;
};

/// Each 4 accumulators of a lane belong to 8 columns: two neighbours in its
/// group's row, and two 8 rows below.
void accumulate(std::span<Thread> warp, uint32_t row, uint32_t column,
                const Sums &sums, Addend addend) {
  for (uint32_t j = 0; j < tileColumns; ++j) {
    Thread &lane = warp[row % tileRows * groupLanes + j / 2];
    size_t index = column / 2 + row / tileRows * 2 + j % 2;
    size_t from = addend.first + index;
    if (addend.kind == Addend::Integer)
      lane.set(index, lane.get(from) +
                          static_cast<uint32_t>(static_cast<int32_t>(sums[j])));
    else
      lane.setFloat(index, addend.kind == Addend::Float
                               ? sums[j] + lane.getFloat(from)
                               : sums[j]);
  }
}

/// One warp's D = A * B + C. `a` is 16 rows of `maxDepth`, and `b` is `depth`
/// rows of `columns`.
void multiply(std::span<Thread> warp, const float *a, const float *b,
              uint32_t depth, uint32_t columns, Addend addend) {
  for (uint32_t column = 0; column < columns; column += tileColumns)
    for (uint32_t row = 0; row < warpRows; ++row) {
      Sums sums = {};
      for (uint32_t k = 0; k < depth; ++k)
        for (uint32_t j = 0; j < tileColumns; ++j)
          sums[j] += a[row * maxDepth + k] * b[k * columns + column + j];
      accumulate(warp, row, column, sums, addend);
    }
}

void countMultiply(Block &block, int64_t Counters::*kind, int64_t products) {
  ++(block.counters.*kind);
  block.counters.tensorFlops += 2 * products;
  block.counters.multipliesDuringCopies += block.copiesInFlight > 0;
}

/// mma.sync {d}, {a}, {b}, {c}, for 16 rows and 8 columns.
void runMma(Thread &thread, const Statement &statement, uint32_t depth,
            Element type, Element typeOfB) {
  constexpr uint32_t columns = tileColumns, accumulators = 4;
  Block &block = *thread.block;
  std::span<Thread> warp = block.meetWarp(thread);
  if (warp.empty())
    return;
  uint32_t tilesAlong = depth / (groupLanes * getElementsPerWord(type));
  if (tilesAlong > 2 ||
      statement.operands.size() != 2 * accumulators + 3 * tilesAlong)
    block.fault(thread, "invalid instruction",
                "gives the wrong number of "
                "registers to ",
                statement.opcode);
  float a[warpRows * maxDepth], b[maxDepth * columns];
  readFragment(warp, accumulators, 2 * tilesAlong, 2, type, {a, maxDepth, 1});
  readFragment(warp, accumulators + 2 * tilesAlong, tilesAlong, 1, typeOfB,
               {b, 1, columns});
  multiply(warp, a, b, depth, columns,
           {type >= S8 ? Addend::Integer : Addend::Float,
            accumulators + 3 * tilesAlong});
  countMultiply(block, &Counters::mmas, warpRows * columns * depth);
}

void runFloatMma(Thread &thread, const Statement &statement) {
  auto type = static_cast<Element>(statement.choices[1]);
  runMma(thread, statement, 4 << statement.choices[0], type, type);
}

void runIntegerMma(Thread &thread, const Statement &statement) {
  runMma(thread, statement, maxDepth, statement.choices[0] ? U8 : S8,
         statement.choices[1] ? U8 : S8);
}

/// mma.sp {d}, {a}, {b}, {c}, metadata, selector. A row of A has 2 elements for
/// each 4 along K, and the metadata 2 bits for the position of each. Two lanes
/// of a group, picked by the selector, give that of half of K each: their own
/// row's in the low 16 bits, and in the high ones that of the row 8 below.
void runSparseMma(Thread &thread, const Statement &statement) {
  constexpr uint32_t stored = maxDepth / 2;
  constexpr size_t ofA = 4, ofB = 8, ofC = 12, metadata = 16;
  Block &block = *thread.block;
  std::span<Thread> warp = block.meetWarp(thread);
  if (warp.empty())
    return;
  bool isOrdered = statement.choices[0];
  auto type = static_cast<Element>(statement.choices[1]);
  uint32_t selector = thread.get(metadata + 1);
  if (selector > 1)
    block.fault(thread, "invalid instruction", "gives ", statement.opcode,
                " a selector other than 0 or 1");
  float a[warpRows * stored], b[maxDepth * tileColumns];
  readFragment(warp, ofA, 4, 2, type, {a, stored, 1});
  readFragment(warp, ofB, 4, 1, type, {b, 1, tileColumns});
  for (uint32_t row = 0; row < warpRows; ++row) {
    Sums sums = {};
    for (uint32_t i = 0; i < stored; i += 2) {
      Thread &lane = warp[row % tileRows * groupLanes + 2 * selector + i / 8];
      uint32_t bits = lane.get(metadata) >> (row / tileRows * 16 + i % 8 * 2);
      std::array<uint32_t, 2> places{bits & 3, bits >> 2 & 3};
      if (places[0] == places[1] || (isOrdered && places[0] > places[1]))
        block.fault(lane, "invalid instruction", "gives ", statement.opcode,
                    " positions that are equal or out of order");
      for (uint32_t half = 0; half < 2; ++half)
        for (uint32_t j = 0; j < tileColumns; ++j)
          sums[j] += a[row * stored + i + half] *
                     b[(2 * i + places[half]) * tileColumns + j];
    }
    accumulate(warp, row, 0, sums, {Addend::Float, ofC});
  }
  countMultiply(block, &Counters::mmas, warpRows * tileColumns * stored);
}

//===----------------------------------------------------------------------===//
// wgmma
//===----------------------------------------------------------------------===//

/// Where a matrix lies in shared memory.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start(getOffset(bits)), leading(getOffset(bits >> 16)),
        stride(getOffset(bits >> 32)), baseOffset(bits >> 49 & 7),
        span(bits >> 62 ? 256 >> (bits >> 62) : atomBytes) {}

  static uint32_t getOffset(uint64_t bits) { return (bits & 0x3fff) << 4; }

  /// The `atom`th 16 bytes of a row that runs along K.
  uint32_t locateKMajor(uint32_t row, uint32_t atom) const {
    uint32_t across = atom * (span == atomBytes ? leading : atomBytes);
    return swizzle(start + row % 8 * span + row / 8 * stride + across, span);
  }

  /// The `atom`th 16 bytes of row `k`, which runs along M or N.
  uint32_t locateMnMajor(uint32_t k, uint32_t atom) const {
    if (span == atomBytes)
      return start + k % 8 * span + k / 8 * leading + atom * stride;
    uint32_t bytes = atom * atomBytes;
    return swizzle(start + k % 8 * span + k / 8 * stride + bytes % span +
                       bytes / span * leading,
                   span);
  }

  uint32_t start, leading, stride, baseOffset, span;
};

/// Reads `count` positions along M or N, from `first` on, and all of K.
void readMatrix(const Access &access, Descriptor descriptor, bool isMnMajor,
                Element type, uint32_t first, uint32_t count, View to) {
  Thread &thread = access.threads.front();
  if (descriptor.baseOffset != 0)
    thread.block->fault(thread, "unknown instruction",
                        "gives wgmma a descriptor with a base offset");
  uint32_t rows = isMnMajor ? 2 * groupLanes * getElementsPerWord(type) : count;
  uint32_t atoms = isMnMajor ? count / 8 : 2;
  for (uint32_t row = 0; row < rows; ++row)
    for (uint32_t atom = 0; atom < atoms; ++atom) {
      uint32_t address = isMnMajor
                             ? descriptor.locateMnMajor(row, first / 8 + atom)
                             : descriptor.locateKMajor(first + row, atom);
      uint32_t words[groupLanes];
      std::memcpy(
          words,
          thread.block->shared.access(access, address, atomBytes, atomBytes),
          atomBytes);
      for (uint32_t i = 0; i < groupLanes; ++i)
        unpack(type, words[i], isMnMajor ? to.transposed() : to, row,
               atom * groupLanes + i);
    }
}

/// The positions of the operands in
///   wgmma {d}, a, b, scaleD, scaleA, scaleB{, transposeA}{, transposeB}
/// where `a` is a descriptor or four registers, which cannot be transposed.
/// Neither can tf32.
struct WgmmaOperands {
  WgmmaOperands(const Statement &statement, uint32_t columns, Element type)
      : a(columns / 2), transposes(type != TF32),
        isAInRegisters(statement.operands.size() > a + 7),
        b(a + (isAInRegisters ? 4 : 1)),
        count(b + 4 + (transposes ? 2 - isAInRegisters : 0)) {}

  size_t a;
  bool transposes, isAInRegisters;
  size_t b, count;
};

void runWgmma(Thread &thread, const Statement &statement) {
  Block &block = *thread.block;
  if (!thread.hasWgmmaFence && thread.chainedWgmma == 0)
    block.fault(thread, "missing wgmma.fence",
                "starts a wgmma on registers that it wrote itself");
  thread.lastWgmma = ++thread.wgmmas.issued;
  std::span<Thread> group = block.meetWarpgroup(thread);
  if (group.empty())
    return;
  uint32_t columns = statement.choices[0];
  auto type = static_cast<Element>(statement.choices[2]);
  uint32_t depth = 2 * groupLanes * getElementsPerWord(type);
  WgmmaOperands at(statement, columns, type);
  if (columns % 8 != 0 || columns - 1 >= maxColumns ||
      statement.choices[1] != depth || statement.operands.size() != at.count)
    block.fault(thread, "invalid instruction", "runs ", statement.opcode,
                " with a wrong shape or number of operands");

  Stamp stamp{thread.wgmmas.issued, thread.agents[ByWgmma], ByWgmma};
  float a[warpRows * maxDepth], b[maxDepth / 2 * maxColumns];
  for (uint32_t w = 0; w < warpgroupSize / warpSize; ++w) {
    std::span<Thread> warp = group.subspan(w * warpSize, warpSize);
    Thread &first = warp.front();
    // Each warp must know of the writes to what it reads.
    Access access{warp, stamp};
    if (at.isAInRegisters)
      readFragment(warp, at.a, 4, 2, type, {a, maxDepth, 1});
    else
      readMatrix(access, Descriptor(first.get64(at.a)),
                 at.transposes && first.get(at.count - 2), type, w * warpRows,
                 warpRows, {a, maxDepth, 1});
    if (first.get64(at.b) != thread.get64(at.b))
      block.fault(first, "invalid instruction",
                  "gives wgmma another descriptor than its warpgroup does");
    readMatrix(access, Descriptor(first.get64(at.b)),
               at.transposes && first.get(at.count - 1), type, 0, columns,
               {b, 1, columns});
    if (first.get(at.b + 2) != first.get(at.b + 3))
      for (uint32_t i = 0; i < depth * columns; ++i)
        b[i] = -b[i];
    multiply(warp, a, b, depth, columns,
             {first.get(at.b + 1) != 0 ? Addend::Float : Addend::None, 0});
  }
  countMultiply(block, &Counters::wgmmas, 4 * warpRows * columns * depth);
}

void waitForWgmmas(Thread &thread, const Statement &) {
  thread.wgmmas.wait(thread.get(0), thread.seen.own[ByWgmma]);
  thread.hasWgmmaFence = false;
}

constexpr Instruction tensorCoreInstructions[] = {
    {"(ld|st)matrix.sync.aligned.m8n8.x(1|2|4)(|.trans)(|.shared|.shared::cta)"
     ".b16",
     moveMatrices, 2, 5},
    {"mma.sync.aligned.m16n8k(4|8|16).row.col.f32."
     "(f16.f16|bf16.bf16|tf32.tf32).f32",
     runFloatMma, 11, 14},
    {"mma.sync.aligned.m16n8k32.row.col.s32.(s8|u8).(s8|u8).s32", runIntegerMma,
     14},
    {"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32",
     [](Thread &thread, const Statement &statement) {
       runMma(thread, statement, maxDepth, E4M3, E4M3);
     },
     14},
    {"mma.sp(|::ordered_metadata).sync.aligned.m16n8k32.row.col.f32."
     "(f16.f16|bf16.bf16).f32",
     runSparseMma, 18},
    {"wgmma.mma_async.sync.aligned.m64n#k#.f32.(f16.f16|bf16.bf16|tf32.tf32)",
     runWgmma, 9, maxColumns / 2 + 9},
    {"wgmma.fence.sync.aligned",
     [](Thread &thread, const Statement &) { thread.hasWgmmaFence = true; }},
    {"wgmma.commit_group.sync.aligned",
     [](Thread &thread, const Statement &) { thread.wgmmas.commit(); }},
    {"wgmma.wait_group.sync.aligned", waitForWgmmas, 1},
};

} // namespace

std::span<const Instruction> getTensorCoreInstructions() {
  return tensorCoreInstructions;
}

} // namespace kiln::emulator
