// The loops of a 3x3 convolution by Winograd's algorithm.
//
// The rows of the schedule are blocks of outputs. A task transforms the inputs
// of its blocks into scratch, unless the one before left them there. Then, for
// each of its panels, it runs one small matmul per point on the contraction
// engine, transforms the products back and applies the epilogue. Nothing in the
// transformed domain leaves the caches.
//
// A block of floats that the guard finds uneven gets its outputs from the
// direct form instead.

#include "Nests.h"
#include "Prefetch.h"
#include "RegisterTile.h"
#include "WinogradGuard.h"
#include "kiln/Backends/Common/ElementEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <cmath>
#include <functional>

namespace kiln::cpu {

namespace {
class WinogradNest {
public:
  WinogradNest(KernelBuilder &b, const Contraction &contraction,
               ScheduleAttr schedule, const Multiplier &multiplier)
      : b(b), c(contraction), conv(*match3x3(c)), schedule(schedule),
        winograd(*Winograd::get(schedule)), multiplier(multiplier),
        together(multiplier.getDepth()), points(winograd.getPoints()),
        outputs(winograd.getOutputs()), width(b.getVectorWidth(b.getF32Type())),
        panelWidth(schedule.getTileColumns()),
        blocks(winograd.getBlocks(conv)) {
    // One cache line more keeps the points from falling into one cache set.
    constexpr int64_t kSkew = 16;
    inputPitch = schedule.getTaskRows() * getDepth() + kSkew;
    productPitch = schedule.getTaskRows() * panelWidth + kSkew;
  }

  Dim emit() {
    ScratchMemo memo(b);
    inputs =
        b.allocateScratch(c.getAccumulatorType(), points * points * inputPitch);
    inputElements =
        winograd.isInteger ? b.viewAs(inputs, b.getI16Type()) : inputs;
    products = b.allocateScratch(c.getAccumulatorType(),
                                 points * points * productPitch);
    if (!winograd.isInteger)
      unevenBlocks = b.allocateScratch(b.getI1Type(), schedule.getTaskRows());
    RowTiles tiles(getTripCount(blocks), schedule.getTileRows());
    TaskGrid grid(tiles.count, Dim::ceilDiv(c.columns.size, panelWidth),
                  schedule);
    TaskGrid::Block task = grid.locate(b, b.task);
    firstBlock = b.pin(tiles.getFirstRow(task.firstTile));
    endBlock = b.pin(tiles.getFirstRow(task.endTile));

    memo.update(firstBlock, [&] {
      forEachBlock([&](const Dim &slot, const Position &corner) {
        b.forEachVector(conv.channels.size, width * together, 1,
                        [&](const Dim &channel, LaneSet lanes) {
                          transformInput(slot, corner, channel, lanes);
                        });
        if (!winograd.isInteger)
          b.store(isUneven(b, c, winograd, getConstant(Gains), corner),
                  unevenBlocks, slot, {});
      });
    });
    b.loop(task.firstPanel, task.endPanel, [&](const Dim &panel) {
      b.loop(0, points * points, [&](const Dim &point) {
        tiles.forEach(b, task.firstTile, task.endTile,
                      [&](const Dim &tile, ArrayRef<Dim> rows) {
                        multiply(panel, point, rows, tile, task);
                      });
      });
      forEachBlock([&](const Dim &slot, const Position &corner) {
        b.when(
            winograd.isInteger ? b.isLess(0, 0)
                               : b.load(unevenBlocks, slot, {}),
            [&] { convolveDirectly(panel, slot, corner); },
            [&] {
              forEachColumn(
                  panel, slot, corner,
                  std::bind_front(&WinogradNest::transformOutput, this));
            });
      });
    });
    return grid.getCount();
  }

private:
  /// The kernel's last arguments.
  enum Constant : int8_t { Gains = -3, PlainWeights, TransformedWeights };
  Buffer getConstant(Constant which) {
    return b.getArgument(b.analysis.kernel.getArguments().end()[which]);
  }

  /// The lanes of 32 bits that the channels take.
  int64_t getDepth() const {
    return conv.channels.size.getStaticSize() / together;
  }

  Value splatLike(Value vector, double value) {
    auto type = cast<VectorType>(vector.getType());
    return b.createSplat(type.getElementType(), value, type.getDimSize(0));
  }

  /// Gives each block's place in scratch, and the position of its first output.
  void forEachBlock(function_ref<void(const Dim &, const Position &)> body) {
    b.loop(firstBlock, endBlock, [&](const Dim &block) {
      Position corner(c.a.memory.strides.size());
      b.delinearize(block, blocks, corner);
      for (const Loop &side : {conv.height, conv.width})
        corner[side.position].base = corner[side.position].base * outputs;
      body(block - firstBlock, corner);
    });
  }

  /// Calls `body` for each vector of a panel, with its place in a point of
  /// `products` and its position in the result.
  void forEachColumn(
      const Dim &panel, const Dim &slot, Position at,
      function_ref<void(const Dim &, const Position &, LaneSet)> body) {
    Dim first = panel * panelWidth, count = panelWidth;
    if (c.columns.size.getStaticSize() % panelWidth != 0)
      count = b.pin(Dim::min(c.columns.size - first, panelWidth));
    b.forEachVector(count, width, 1, [&](const Dim &column, LaneSet lanes) {
      at[c.columns.position] = {first + column, 1};
      body(slot * panelWidth + column, at, lanes);
    });
  }

  /// sum + factor * value, where a null sum is zero.
  Value addScaled(Value sum, double factor, Value value) {
    if (factor == 0)
      return sum;
    if (winograd.isInteger) {
      Value term = b.make<arith::MulIOp>(value, splatLike(value, factor));
      return sum ? b.make<arith::AddIOp>(sum, term) : term;
    }
    if (sum && std::abs(factor) == 1)
      return factor > 0 ? b.make<arith::AddFOp>(sum, value)
                        : b.make<arith::SubFOp>(sum, value);
    if (factor == 1)
      return value;
    Value splat = splatLike(value, factor);
    return sum ? b.make<vector::FMAOp>(splat, value, sum)
               : b.make<arith::MulFOp>(splat, value);
  }

  Values toPoints(ArrayRef<Value> x) {
    // Sums every other term of a polynomial, from `highest` down, over the
    // coefficient of that term.
    auto sumTerms = [&](ArrayRef<double> polynomial, int64_t highest) {
      Value sum;
      for (int64_t i = highest; i >= 0; i -= 2)
        sum = addScaled(sum, polynomial[i] / polynomial[highest], x[i]);
      return sum;
    };
    Values result{sumTerms(winograd.getPolynomial(0), points - 2)};
    // The points +a and -a differ only in the sign of their odd terms.
    for (auto [pair, a] : llvm::enumerate(winograd.pairs)) {
      SmallVector<double> polynomial = winograd.getPolynomial(1 + 2 * pair);
      Value even = sumTerms(polynomial, points - 2);
      Value odd = sumTerms(polynomial, points - 3);
      result.append({addScaled(even, a, odd), addScaled(even, -a, odd)});
    }
    result.push_back(sumTerms(winograd.getPolynomial(points - 1), points - 1));
    return result;
  }

  Values fromPoints(ArrayRef<Value> x) {
    Values result(outputs);
    result.front() = x.front();
    result.back() = addScaled(nullptr, winograd.getGainAtInfinity(), x.back());
    for (auto [pair, a] : llvm::enumerate(winograd.pairs)) {
      Value plus = x[1 + 2 * pair], minus = x[2 + 2 * pair];
      std::array byParity{addScaled(plus, 1, minus),
                          addScaled(plus, -1, minus)};
      for (auto [i, sum] : llvm::enumerate(result))
        sum = addScaled(sum, std::pow(a, i), byParity[i % 2]);
    }
    return result;
  }

  /// Applies a transform along both dimensions of a square that `get` reads.
  void transform(Values (WinogradNest::*apply)(ArrayRef<Value>),
                 function_ref<Value(int64_t, int64_t)> get,
                 function_ref<void(int64_t, int64_t, Value)> put) {
    auto rows = llvm::map_to_vector(llvm::seq(points), [&](int64_t i) {
      return (this->*apply)(llvm::map_to_vector(
          llvm::seq(points), [&](int64_t j) { return get(i, j); }));
    });
    for (int64_t j : llvm::seq(std::ssize(rows.front()))) {
      Values column = (this->*apply)(
          llvm::map_to_vector(rows, [&](const Values &row) { return row[j]; }));
      for (auto [i, value] : llvm::enumerate(column))
        put(i, j, value);
    }
  }

  /// Whether step `i` of a block lies within `side`, even in the last block.
  bool isAlwaysInside(const Loop &side, int64_t i) const {
    std::optional<int64_t> size = side.size.getConstant();
    return i <= (size ? (*size - 1) % outputs : 0);
  }

  void transformInput(const Dim &slot, const Position &corner,
                      const Dim &channel, LaneSet lanes) {
    const Shape &strides = c.a.memory.strides;
    Dim start = c.a.memory.offset + channel;
    for (const Loop &image : conv.images)
      start = start + corner[image.position].base * strides[image.position];
    // Past the edge any finite input will do, as its outputs are dropped.
    auto getOffset = [&](const Loop &side, int64_t i) {
      Dim index = corner[side.position].base + i;
      if (!isAlwaysInside(side, i - 2))
        index = Dim::min(index, side.size + 1);
      return index * strides[side.position];
    };
    transform(
        &WinogradNest::toPoints,
        [&](int64_t i, int64_t j) {
          Dim at = start + getOffset(conv.height, i) + getOffset(conv.width, j);
          return b.extend(
              b.load(b.getArgument(c.a.memory.buffer), {at, 1}, lanes),
              c.a.getNumberType(), inputElements.elementType);
        },
        [&](int64_t i, int64_t j, Value value) {
          Dim first = (i * points + j) * inputPitch + slot * getDepth();
          b.store(value, inputElements, {first * together + channel, 1}, lanes);
        });
  }

  void multiply(const Dim &panel, const Dim &point, ArrayRef<Dim> rows,
                const Dim &tile, const TaskGrid::Block &task) {
    Buffer weights = getConstant(TransformedWeights);
    const Dim &channels = conv.channels.size;
    Dim start =
        b.pin((panel * points * points + point) * channels * panelWidth);
    auto startsOfA = b.pinAll(llvm::map_to_vector<8>(rows, [&](const Dim &row) {
      return point * inputPitch + (row - firstBlock) * getDepth();
    }));
    RegisterTile registers{std::ssize(rows), panelWidth / width,
                           schedule.getUnroll()};
    registers.multiplier = multiplier;
    auto emitDepth = [&](EachRound eachRound) {
      return registers.accumulate(
          b,
          Values(registers.rows * registers.vectors,
                 b.createSplat(c.getAccumulatorType(), 0, width)),
          DepthLoop{getDepth(), 1, panelWidth * together},
          [&](int64_t i, int64_t, const Dim &offset) {
            return b.load(inputs, startsOfA[i] + offset, {});
          },
          [&](int64_t vector, const Dim &offset) {
            return b.load(weights,
                          {start + offset + vector * width * together, 1},
                          {width * together});
          },
          eachRound);
    };
    Values sums =
        prefetchNextPanel(b,
                          {weights, start + channels * panelWidth, getDepth(),
                           panelWidth * together, schedule.getUnroll()},
                          tile, task, schedule, emitDepth);
    for (int64_t i : llvm::seq(std::ssize(sums))) {
      Dim slot = rows[i / registers.vectors] - firstBlock;
      b.store(sums[i], products,
              {point * productPitch + slot * panelWidth +
                   i % registers.vectors * width,
               1},
              {width});
    }
  }

  /// Divides by the gain of both dimensions, which leaves no remainder.
  Value removeGain(Value sums) {
    if (!winograd.isInteger)
      return sums;
    APInt gain(32, winograd.getGain() * winograd.getGain());
    unsigned shift = gain.countr_zero();
    sums = addScaled(
        nullptr, gain.lshr(shift).multiplicativeInverse().getSExtValue(), sums);
    return b.make<arith::ShRSIOp>(sums, splatLike(sums, shift));
  }

  void transformOutput(const Dim &offset, const Position &corner,
                       LaneSet lanes) {
    transform(
        &WinogradNest::fromPoints,
        [&](int64_t i, int64_t j) {
          return b.load(products, {(i * points + j) * productPitch + offset, 1},
                        lanes);
        },
        [&](int64_t i, int64_t j, Value value) {
          Position at = corner;
          auto moveInside = [&](const Loop &side, int64_t step) {
            Dim &index = at[side.position].base;
            index = index + step;
            return isAlwaysInside(side, step) ? b.isLess(0, 1)
                                              : b.isLess(index, side.size);
          };
          Value isRow = moveInside(conv.height, i);
          b.when(b.make<arith::AndIOp>(isRow, moveInside(conv.width, j)),
                 [&] { emitEpilogue(removeGain(value), at, lanes); });
        });
  }

  void emitEpilogue(Value sums, const Position &at, LaneSet lanes) {
    ElementEmitter emitter(b, lanes);
    emitter.define(c.op->getResult(0), sums);
    emitter.write(0, c.result, at);
  }

  /// The direct form for one line of a block, from the output at `first` on.
  Values multiplyLine(const Dim &panel, const Position &first) {
    auto starts =
        b.pinAll(llvm::map_to_vector<8>(llvm::seq(outputs), [&](int64_t j) {
          Position at = first;
          Dim &index = at[conv.width.position].base;
          index = Dim::min(index + j, conv.width.size - 1);
          return locate(c.a.memory, at);
        }));
    SmallVector<DepthLoop> depth;
    Dim stride = panelWidth;
    for (const Loop &loop : llvm::reverse(c.wholeDepth)) {
      depth.insert(depth.begin(),
                   {loop.size, c.a.memory.strides[loop.position], stride});
      stride = stride * loop.size;
    }
    RegisterTile registers{outputs, panelWidth / width};
    return registers.accumulate(
        b,
        Values(registers.rows * registers.vectors,
               b.createSplat(c.getAccumulatorType(), 0, width)),
        depth,
        [&](int64_t j, int64_t, const Dim &offset) {
          return b.load(b.getArgument(c.a.memory.buffer), starts[j] + offset,
                        {});
        },
        [&](int64_t vector, const Dim &offset) {
          return b.load(getConstant(PlainWeights),
                        {panel * stride + offset + vector * width, 1}, {width});
        });
  }

  /// The sums wait where the block's products are, so that one copy of the
  /// epilogue serves them all.
  void convolveDirectly(const Dim &panel, const Dim &slot,
                        const Position &corner) {
    auto forEachOutput =
        [&](const Loop &side, const Position &from,
            function_ref<void(const Dim &, const Position &)> body) {
          const Dim &start = from[side.position].base;
          b.loop(0, Dim::min(side.size - start, outputs), [&](const Dim &i) {
            Position at = from;
            at[side.position].base = start + i;
            body(i, at);
          });
        };
    int64_t vectors = panelWidth / width;
    forEachOutput(conv.height, corner, [&](const Dim &, const Position &line) {
      for (auto [i, sums] : llvm::enumerate(multiplyLine(panel, line)))
        b.store(sums, products,
                {i / vectors * productPitch + slot * panelWidth +
                     i % vectors * width,
                 1},
                {width});
      forEachOutput(conv.width, line, [&](const Dim &j, const Position &pixel) {
        forEachColumn(
            panel, slot, pixel,
            [&](const Dim &offset, const Position &at, LaneSet lanes) {
              emitEpilogue(
                  b.load(products, {j * productPitch + offset, 1}, lanes), at,
                  lanes);
            });
      });
    });
  }

  KernelBuilder &b;
  const Contraction &c;
  Convolution3x3 conv;
  ScheduleAttr schedule;
  Winograd winograd;
  Multiplier multiplier;
  /// The channels in one lane.
  int64_t together;
  int64_t points, outputs, width, panelWidth;
  /// The loops over blocks of outputs.
  Loops blocks;
  /// [point][block][channel], and [point][block][column] for one panel.
  Buffer inputs, products;
  /// A boolean for each block of the task.
  Buffer unevenBlocks;
  /// `inputs`, by channels and not by lanes.
  Buffer inputElements;
  Dim inputPitch, productPitch;
  Dim firstBlock, endBlock;
};
} // namespace

Dim emitWinograd(KernelBuilder &b, const Contraction &contraction,
                 ScheduleAttr schedule, const CpuTarget &target) {
  return WinogradNest(b, contraction, schedule,
                      *Multiplier::get(schedule.getInstruction(), target))
      .emit();
}

} // namespace kiln::cpu
