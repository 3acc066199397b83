// Multiplies tiles with FMA, `mma.sync` or `wgmma`.

#include "Multiplier.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln::gpu {

using enum Axis;

/// The columns that one `mma.sync` covers.
constexpr int64_t kMmaColumns = 8;
/// The K of one tensor-core instruction.
constexpr int64_t kStepBytes = 32;

InstructionShape getInstructionShape(Instruction instruction,
                                     int64_t elementBytes) {
  switch (instruction) {
  case Instruction::Fma:
    return {4, 8, 4};
  case Instruction::Mma:
    // An `ldmatrix.x4` fills the right operands of two.
    return {16, 2 * kMmaColumns, kStepBytes / elementBytes};
  case Instruction::Wgmma:
    return {16 * kWarpsInGroup, 2 * kMmaColumns, kStepBytes / elementBytes};
  }
  llvm_unreachable("unknown instruction");
}

Multiplier::Multiplier(Instruction instruction, const MatrixShape &lhs,
                       const MatrixShape &rhs, int64_t warpRows,
                       int64_t warpColumns)
    : instruction(instruction), elementBytes(rhs.elementBytes),
      unit(getInstructionShape(instruction, elementBytes)),
      rowTiles(llvm::divideCeilSigned(warpRows, unit.rows)) {
  if (instruction == Instruction::Fma) {
    unit = {std::min(unit.rows, warpRows), std::min(unit.columns, warpColumns),
            std::min(unit.k, lhs.columns)};
    // Neighbouring lanes read neighbouring chunks, whichever way these run.
    int64_t each = warpColumns / unit.columns;
    int64_t run = rhs.inner == Row ? std::min(each, rhs.getChunk()) : 1;
    layout = Layout::identity(Register, run, Column) *
             Layout::identity(Lane, unit.columns, Column) *
             Layout::identity(Register, each / run, Column) *
             Layout::identity(Lane, unit.rows, Row) *
             Layout::broadcast(Lane, kMmaLanes / unit.rows / unit.columns);
  } else {
    layout = getMmaSums() *
             Layout::identity(Register, warpColumns / kMmaColumns, Column) *
             Layout::identity(Warp, isAsynchronous() ? kWarpsInGroup : 1, Row);
  }
  layout = layout * Layout::identity(Register, rowTiles, Row) *
           Layout::identity(Warp, rhs.rows / warpColumns, Column) *
           Layout::identity(Warp, lhs.rows / warpRows, Row);
}

int64_t Multiplier::getOperandRegisters() const {
  int64_t rows = layout.project(Row, Row).getInputSize(Register);
  switch (instruction) {
  case Instruction::Fma:
    return unit.k * rows + getRegisters() / rows;
  case Instruction::Mma:
    return rowTiles * kLhsWords + getRegisters() / rows;
  case Instruction::Wgmma:
    return 0;
  }
  llvm_unreachable("unknown instruction");
}

Values Multiplier::finish(WarpBuilder &t, ValueRange sums) const {
  if (!isAsynchronous())
    return sums;
  t.waitForWgmma(0);
  return t.fenceOperands(sums);
}

//===----------------------------------------------------------------------===//
// FMA
//===----------------------------------------------------------------------===//

/// What a thread needs of an operand for one step of `k`.
Layout Multiplier::getFmaLayout(Axis side, const MatrixShape &tile,
                                int64_t k) const {
  Layout rows = layout.project(side, Row);
  Layout run = Layout::identity(Register, k, Column);
  return tile.inner == Column ? run * rows : rows * run;
}

static Values loadStep(WarpBuilder &t, const SharedTile &tile,
                       const Layout &fragment, const Dim &step) {
  int64_t steps = tile.shape.columns / fragment.getOutputSize(Column);
  return t.load(tile, fragment * Layout::identity(Step, steps, Column),
                t.toInt(step));
}

Values Multiplier::runFma(WarpBuilder &t, const SharedTile &lhs,
                          const Layout &ofRhs,
                          function_ref<Values(const Dim &)> rhs,
                          ValueRange sums, int64_t k) const {
  int64_t stepK = ofRhs.getOutputSize(Column);
  Layout ofLhs = getFmaLayout(Row, lhs.shape, stepK);
  auto addStep = [&](const Dim &step, ValueRange before) {
    Values left = loadStep(t, lhs, ofLhs, step), right = rhs(step);
    Values after(before);
    for (int64_t k : llvm::seq(stepK)) {
      for (auto [slot, sum] : llvm::enumerate(after)) {
        Point at = layout({Register, static_cast<int64_t>(slot)});
        auto find = [&](const Layout &fragment, Axis side) {
          return *fragment.find(Register,
                                Point(Row, at[side]) ^ Point(Column, k));
        };
        Value x = left[find(ofLhs, Row)], y = right[find(ofRhs, Column)];
        sum = isa<FloatType>(sum.getType())
                  ? t.b.make<math::FmaOp>(x, y, sum)
                  : t.b.make<arith::AddIOp>(t.b.make<arith::MulIOp>(x, y), sum);
      }
    }
    return after;
  };
  return t.b.loop(0, Dim::ceilDiv(k, stepK), 1, sums, addStep);
}

//===----------------------------------------------------------------------===//
// mma.sync
//===----------------------------------------------------------------------===//

/// Registers come in the order of one instruction's, then the instructions
/// along `side`, then the steps along K.
Layout Multiplier::getOperandLayout(Axis side, const MatrixShape &tile) const {
  int64_t bytes = tile.elementBytes;
  Layout single = side == Row ? getMmaLhs(bytes) : getMmaRhs(bytes);
  Layout spread = layout.project(side, Row);
  SmallVector<Point, 0> registers(single.getImages(Register));
  llvm::append_range(registers, spread.getImages(Register).drop_front());
  return single.with(Register, registers).with(Warp, spread.getImages(Warp)) *
         Layout::identity(Register, tile.columns * bytes / kStepBytes, Column);
}

/// A register of the elements from `first` on, each read on its own.
static Value gatherWord(WarpBuilder &t, const WarpBuilder::Locator &locate,
                        int64_t first, int64_t elementBytes) {
  Type type = t.b.getIntegerType(8 * elementBytes);
  auto elements = llvm::map_to_vector(
      llvm::seq(first, first + 4 / elementBytes),
      [&](int64_t slot) { return t.load(locate(slot), type, 1).front(); });
  if (elements.size() == 1)
    return elements.front();
  return t.toWord(t.b.make<vector::FromElementsOp>(
      VectorType::get(std::ssize(elements), type), elements));
}

Fragment Multiplier::load(WarpBuilder &t, const SharedTile &tile, Axis side,
                          int64_t step) const {
  BlockBuilder &b = t.b;
  int64_t bytes = tile.shape.elementBytes;
  // `ldmatrix` can only transpose 16-bit elements.
  bool transposes = tile.shape.inner == Row, isPlain = transposes && bytes != 2;
  Layout fragment = getOperandLayout(side, tile.shape);
  Layout accesses =
      isPlain ? fragment : getLdmatrixLayout(fragment, tile.shape);
  WarpBuilder::Locator locate(t, tile, accesses);
  int64_t count = accesses.getInputSize(Register) * kStepBytes /
                  (tile.shape.columns * bytes);
  Values words;
  for (int64_t slot = step * count; slot < (step + 1) * count;
       slot += isPlain ? 4 / bytes : 1)
    words.append(isPlain ? Values{gatherWord(t, locate, slot, bytes)}
                         : t.loadMatrices(locate(slot), transposes));
  for (Value &word : words) {
    if (tile.type.isF32())
      word = t.roundToTF32(b.make<arith::BitcastOp>(tile.type, word));
    // The bytes 1 and 0 become 1 and -1.
    if (tile.type.isInteger(1))
      word = b.make<arith::XOrIOp>(b.make<arith::MulIOp>(word, t.getInt(0xfe)),
                                   t.getInt(-1));
  }
  return {tile.type, words};
}

Values Multiplier::runMma(WarpBuilder &t, const Fragment &lhs,
                          const Fragment &rhs, ValueRange sums) const {
  auto take = [](const Fragment &all, int64_t tile, int64_t words) {
    return Fragment{all.type,
                    Values(ArrayRef(all.words).slice(tile * words, words))};
  };
  int64_t columnTiles = getColumnTiles();
  Values after;
  for (int64_t tile : llvm::seq(rowTiles * columnTiles))
    after.append(t.mma(take(lhs, tile / columnTiles, kLhsWords),
                       take(rhs, tile % columnTiles, kRhsWords),
                       sums.slice(tile * kSums, kSums)));
  return after;
}

//===----------------------------------------------------------------------===//
// wgmma
//===----------------------------------------------------------------------===//

/// The first row of an operand that each warp's group takes, for the `side` of
/// `sums` that it gives.
static Layout getGroupRows(const Layout &sums, Axis side) {
  SmallVector<Point, 0> warps(sums.project(side, Row).getImages(Warp));
  std::fill_n(warps.begin(), llvm::Log2_64(kWarpsInGroup), Point());
  return Layout().with(Warp, warps);
}

/// The descriptor of the part of `tile` that starts `origin` after the first
/// row that `groups` gives this warp.
static WarpBuilder::WgmmaOperand describe(WarpBuilder &t,
                                          const SharedTile &tile,
                                          const Layout &groups, Point origin) {
  constexpr int kLeadingShift = 16, kStrideShift = 32, kSwizzleShift = 62;
  constexpr int64_t kAddressMask = 0x3FFFF, kCoreRows = 8;
  BlockBuilder &b = t.b;
  const MatrixShape &shape = tile.shape;
  auto countChunks = [&](Axis side, int64_t distance) -> uint64_t {
    if (distance >= shape.getSize(side))
      return 1;
    return tile.layout({side, distance})[Offset] / shape.getChunk();
  };
  // 1, 2 and 3 stand for swizzles of 128, 64 and 32 bytes.
  uint64_t swizzle =
      1 + llvm::Log2_64(kBankRowBytes / shape.elementBytes / shape.getSpan());
  uint64_t leading = shape.inner == Row ? countChunks(Row, shape.getSpan()) : 1;
  uint64_t stride = countChunks(getOther(shape.inner), kCoreRows);
  uint64_t fields = swizzle << kSwizzleShift | stride << kStrideShift |
                    leading << kLeadingShift;

  Value first = b.make<arith::MulIOp>(t.apply(groups.then(tile.layout), Offset),
                                      t.getInt(shape.elementBytes));
  Value address = t.getSharedAddress(b.make<arith::AddIOp>(tile.start, first));
  address = b.make<arith::DivUIOp>(
      b.make<arith::AndIOp>(address, t.getInt(kAddressMask)),
      t.getInt(kChunkBytes));
  address = b.make<arith::AddIOp>(
      address, t.getInt(tile.layout(origin)[Offset] / shape.getChunk()));
  return {{b.make<arith::OrIOp>(
              b.make<arith::ExtUIOp>(b.getI64Type(), address),
              b.make<arith::ConstantIntOp>(static_cast<int64_t>(fields), 64))},
          shape.inner == Row};
}

Values Multiplier::runWgmma(WarpBuilder &t, OperandAt lhs,
                            const SharedTile &rhs, ValueRange sums,
                            int64_t k) const {
  int64_t each = getRegisters() / rowTiles;
  Values current(sums);
  t.fenceWgmma();
  for (int64_t step : llvm::seq(llvm::divideCeilSigned(k, unit.k))) {
    auto right =
        describe(t, rhs, getGroupRows(layout, Column), {Column, step * unit.k});
    for (int64_t tile : llvm::seq(rowTiles)) {
      auto part = MutableArrayRef(current).slice(tile * each, each);
      llvm::copy(t.wgmma(rhs.type, lhs(tile, step), right, ValueRange(part)),
                 part.begin());
    }
  }
  t.commitWgmma();
  return current;
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

Values Multiplier::multiply(WarpBuilder &t, const SharedTile &lhs,
                            const SharedTile &rhs, ValueRange sums,
                            int64_t k) const {
  if (instruction == Instruction::Fma) {
    Layout ofRhs = getFmaLayout(Column, rhs.shape, unit.k);
    return runFma(
        t, lhs, ofRhs,
        [&](const Dim &step) { return loadStep(t, rhs, ofRhs, step); }, sums,
        k);
  }
  if (instruction == Instruction::Mma) {
    Values current(sums);
    for (int64_t step : llvm::seq(llvm::divideCeilSigned(k, unit.k))) {
      Fragment left = load(t, lhs, Row, step);
      current = runMma(t, left, load(t, rhs, Column, step), current);
    }
    return current;
  }
  Layout groups = getGroupRows(layout, Row);
  return runWgmma(
      t,
      [&](int64_t tile, int64_t step) {
        return describe(t, lhs, groups,
                        Point(Row, tile * unit.rows) ^
                            Point(Column, step * unit.k));
      },
      rhs, sums, k);
}

Values Multiplier::multiply(WarpBuilder &t, Values words, const SharedTile &rhs,
                            ValueRange sums) const {
  int64_t k = rhs.shape.columns;
  auto getWords = [&](int64_t first, int64_t tiles) {
    return Values(ArrayRef(words).slice(first * kLhsWords, tiles * kLhsWords));
  };
  if (instruction == Instruction::Mma) {
    Values current(sums);
    for (int64_t step : llvm::seq(k / unit.k))
      current = runMma(t, {rhs.type, getWords(step * rowTiles, rowTiles)},
                       load(t, rhs, Column, step), current);
    return current;
  }
  words = t.fenceOperands(words);
  return runWgmma(
      t,
      [&](int64_t tile, int64_t step) {
        return WarpBuilder::WgmmaOperand{getWords(step * rowTiles + tile, 1)};
      },
      rhs, t.fenceOperands(sums), k);
}

Multiplier getMultiplier(const Schedule &schedule, const MatrixShape &lhs,
                         const MatrixShape &rhs) {
  Instruction instruction = schedule.instruction;
  // In attention, a warp has whole rows of both products.
  int64_t rows = schedule.tile.rows;
  int64_t columns = schedule.strategy == Strategy::Attention
                        ? rhs.rows
                        : schedule.tile.columns;
  MatrixShape decoded{rhs.rows, lhs.columns, rhs.inner, lhs.elementBytes};
  if (schedule.sparse != 0)
    return {instruction, decoded, lhs, columns, rows};
  return {instruction, lhs, decoded, rows, columns};
}

//===----------------------------------------------------------------------===//
// GEMV
//===----------------------------------------------------------------------===//

/// Neighbouring chunks of encoded weights are those of different columns.
Gemv::Gemv(const MatrixShape &a, const MatrixShape &b) : rows(a.rows) {
  int64_t wordK = a.columns / b.columns;
  int64_t span = wordK > 1 ? b.getChunk() : b.getSize(b.inner);
  stored = getCoalescedLayout(b, std::min(b.getChunk(), span), span, kMmaLanes,
                              kWarps);
  rhs = Layout::identity(Register, wordK, Column) * stored;
  Layout allRows = Layout::identity(Register, rows, Row);
  lhs = rhs.project(Column, Column) * allRows;
  sums = rhs.project(Row, Column) * allRows;
}

Layout Gemv::getLayout() const {
  Layout layout = sums;
  int64_t row = rows;
  for (Axis from : {Warp, Lane}) {
    SmallVector<Point, 0> images(sums.getImages(from));
    for (auto [image, source] : llvm::zip_equal(images, rhs.getImages(from)))
      if (source[Column] != 0)
        image = {Row, std::exchange(row, 2 * row)};
    layout = layout.with(from, images);
  }
  return layout;
}

int64_t Gemv::getWarpParts() const {
  return int64_t{1} << llvm::popcount<uint64_t>(rhs.getMask(Warp, Column));
}

Values Gemv::multiply(WarpBuilder &t, ValueRange x, ValueRange y,
                      ValueRange before) const {
  Values after(before);
  for (int64_t slot : llvm::seq(std::ssize(y))) {
    Point at = rhs({Register, slot});
    for (int64_t row : llvm::seq(rows)) {
      auto find = [&](const Layout &layout, int64_t column) {
        return *layout.find(Register, Point(Row, row) ^ Point(Column, column));
      };
      Value &sum = after[find(sums, at[Row])];
      sum = t.b.make<math::FmaOp>(x[find(lhs, at[Column])], y[slot], sum);
    }
  }
  return after;
}

} // namespace kiln::gpu
