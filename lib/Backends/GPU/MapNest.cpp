// A kernel that evaluates each element on its own: elementwise chains, copies,
// gathers, pooling, reductions, softmax and norms.
//
// Its results are cut into items, within which every reduction stays the same:
// a row of a softmax, or one vector of an elementwise chain. Each item goes to
// a team of threads, who share out the terms of its reductions and then its
// elements. A schedule's `task` is the teams in a block and the size of each.

#include "Nests.h"
#include "kiln/Backends/Common/Border.h"
#include "kiln/Backends/Common/Choice.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <bit>

namespace kiln::gpu {

/// The usual block, and the largest team.
constexpr int64_t kBlockThreads = 256, kMaxTeam = 512;
/// A row of up to this many vectors for each thread stays within one warp, and
/// its loops are written out so that it is read only once.
constexpr int64_t kMaxRounds = 8;
/// Stands for a dynamic size when a schedule is chosen.
constexpr int64_t kTypicalMapSize = 128;

namespace {
/// Some loops of a nest, of which the last may count vectors of columns.
struct Space {
  Space(ArrayRef<Loop> whole, std::optional<Loop> columns, int64_t width)
      : loops(whole), columns(columns), width(width) {
    if (columns)
      loops.push_back({columns->position, Dim::ceilDiv(columns->size, width)});
  }

  static Space ofItems(const MapNest &nest, int64_t width) {
    return {nest.rows, nest.columnsAreInner ? std::nullopt : nest.columns,
            width};
  }
  static Space withinItem(const MapNest &nest, int64_t width) {
    return {nest.inner, nest.columnsAreInner ? nest.columns : std::nullopt,
            width};
  }

  Dim getSize() const { return getTripCount(loops); }

  /// Moves `position` to point `index`, and gives an emitter for its lanes.
  ElementEmitter visit(BlockBuilder &b, const Dim &index, Position &position,
                       const ElementEmitter &emitter) const {
    b.delinearize(index, loops, position);
    if (!columns)
      return emitter;
    Lanes &column = position[columns->position];
    column = {column.base * width, 1};
    return emitter.on(
        b.getLanes(columns->size - column.base, columns->size, width));
  }

  Loops loops;
  std::optional<Loop> columns;
  int64_t width;
};
} // namespace

//===----------------------------------------------------------------------===//
// Schedules
//===----------------------------------------------------------------------===//

static int64_t estimate(const Dim &size) {
  Dim typical = size.substitute([](DimSymbol) { return Dim(kTypicalMapSize); });
  return std::max<int64_t>(typical.getConstant().value_or(kTypicalMapSize), 1);
}

static int64_t roundUpToPower(int64_t count) {
  return std::bit_ceil<uint64_t>(count);
}

/// The loops of the longest reduction that a team could share.
static Loops findLongestReduction(KernelAnalysis &analysis,
                                  const MapNest &nest) {
  Loops longest;
  for (const Access &access : nest.hoisted) {
    auto op = access.tensor.getDefiningOp<linalg::GenericOp>();
    Loops reduced;
    for (auto [loop, size] : llvm::enumerate(analysis.getLoopSizes(op)))
      if (size != 1 && !op.getIndexingMapsArray().back().isFunctionOfDim(loop))
        reduced.push_back({static_cast<unsigned>(loop), size});
    if (getCombiner(op) &&
        estimate(getTripCount(reduced)) > estimate(getTripCount(longest)))
      longest = reduced;
  }
  return longest;
}

/// The lanes that make a full access of the widest type, leaving out operands
/// such as a bias. There are fewer if static rows would not stay aligned.
static int64_t chooseWidth(KernelAnalysis &analysis, const MapNest &nest,
                           ArrayRef<Loop> reduced) {
  FunctionType type = analysis.kernel.getFunctionType();
  int64_t bytes = 1;
  for (Type each :
       llvm::concat<const Type>(type.getInputs(), type.getResults()))
    if (auto tensor = dyn_cast<RankedTensorType>(each);
        tensor && tensor.getRank() >= nest.numLoops)
      bytes = std::max(bytes, getByteWidth(tensor));
  int64_t width = GpuTarget::kAccessBytes / bytes;
  if (!nest.columns && reduced.empty())
    return 1;
  int64_t length =
      (nest.columns ? *nest.columns : reduced.back()).size.getStaticSize();
  if (length <= 0)
    return width;
  if (nest.rows.empty() && nest.inner.empty())
    return std::min(width, roundUpToPower(length));
  return std::min(width, length & -length);
}

ScheduleAttr selectMapSchedule(KernelAnalysis &analysis, const MapNest &nest,
                               const GpuTarget &target) {
  Loops reduced = findLongestReduction(analysis, nest);
  int64_t width = chooseWidth(analysis, nest, reduced);
  int64_t items = estimate(Space::ofItems(nest, width).getSize());
  int64_t terms = estimate(getTripCount(reduced));
  int64_t steps = std::max(
      nest.reducesInLanes ? terms : llvm::divideCeilSigned(terms, width),
      estimate(Space::withinItem(nest, width).getSize()));

  int64_t size = roundUpToPower(llvm::divideCeilSigned(steps, kMaxRounds));
  int64_t fewestTeams = 1;
  if (nest.reducesInLanes) {
    // Neighbouring teams read neighbouring columns, so a block needs several,
    // and larger teams only serve to fill the GPU.
    fewestTeams = std::min(roundUpToPower(items), kMaxRounds);
    int64_t toFill = target.multiprocessors * GpuTarget::kMaxBlockThreads;
    size = std::min({steps < kWarpLanes ? 1 : size, kBlockThreads / fewestTeams,
                     roundUpToPower(llvm::divideCeilSigned(toFill, items))});
  } else {
    size =
        std::clamp(size, std::min(roundUpToPower(steps), kWarpLanes), kMaxTeam);
  }
  int64_t teams = std::min(
      kBlockThreads / size,
      roundUpToPower(llvm::divideCeilSigned(items, target.multiprocessors)));
  teams = std::max({teams, fewestTeams, kWarpLanes / size});

  bool isDynamic = !getTripCount(reduced).isConstant();
  int64_t rounds = std::max<int64_t>(steps / size, 1);
  int64_t unroll = isDynamic ? 2 : rounds <= kMaxRounds ? rounds : 4;
  Choice choice{Strategy::Map, {1, width}, {teams, size}};
  choice.unroll = size == 1 ? 1 : unroll;
  return choice.get(analysis.kernel.getContext());
}

LogicalResult verifyMapSchedule(ScheduleAttr schedule, Refusal refuse) {
  int64_t width = schedule.getTileColumns();
  if (schedule.getTileRows() != 1 || !llvm::isPowerOf2_64(width) ||
      width > GpuTarget::kAccessBytes)
    return refuse() << "a map's tile is one row of 1, 2, 4, 8 or 16 lanes";
  int64_t threads = schedule.getTaskRows() * schedule.getTaskColumns();
  if (!llvm::isPowerOf2_64(threads) || threads < kWarpLanes ||
      threads > GpuTarget::kMaxBlockThreads)
    return refuse() << "a map's task is a block of " << threads
                    << " threads, which is no power of two from " << kWarpLanes
                    << " to " << GpuTarget::kMaxBlockThreads;
  return success();
}

//===----------------------------------------------------------------------===//
// Code
//===----------------------------------------------------------------------===//

/// Runs `body` for this member's share of `count` points.
static void share(BlockBuilder &b, const Team &team, const Dim &count,
                  function_ref<void(const Dim &)> body) {
  auto [rounds, left] = b.divide(count, team.size);
  b.unrolledLoop(rounds, team.unroll, {},
                 [&](const Dim &round, int64_t, ValueRange) {
                   body(round * team.size + team.member);
                   return Values();
                 });
  if (left != 0)
    b.when(b.isLess(team.member, left),
           [&] { body(count - left + team.member); });
}

Dim emitMap(BlockBuilder &b, const MapNest &nest, ScheduleAttr schedule) {
  int64_t width = schedule.getTileColumns();
  int64_t teams = schedule.getTaskRows(), size = schedule.getTaskColumns();
  b.threads = teams * size;

  // Neighbouring threads take whatever lies side by side in memory: the terms
  // of one item, or the columns of different ones.
  bool interleaves = nest.reducesInLanes && size > 1;
  auto [place, member] = b.divide(b.thread, interleaves ? teams : size);
  if (interleaves)
    std::swap(place, member);
  auto reduce = [&](Value value, Combiner combine) {
    return b.reduceThreads(value, size, interleaves ? teams : 1, combine);
  };
  Team team{size, member, width, schedule.getUnroll(), reduce};

  Space items = Space::ofItems(nest, width);
  Space elements = Space::withinItem(nest, width);
  Dim count = items.getSize(), item = b.pin(b.task * teams + place);
  Dim blocks = Dim::ceilDiv(count, teams);
  Value exists = b.isLess(blocks * teams == count ? count - 1 : item, count);
  Position position(nest.numLoops);
  auto reduceItem = [&](const Dim &index) {
    ElementEmitter emitter = items.visit(b, index, position, {b, {}});
    for (const Access &access : nest.hoisted)
      if (size == 1)
        emitter.read(access, position);
      else
        emitter.readTogether(access, position, team);
    return emitter;
  };
  auto writeItem = [&](const ElementEmitter &reduced) {
    share(b, team, elements.getSize(), [&](const Dim &index) {
      ElementEmitter emitter = elements.visit(b, index, position, reduced);
      for (auto [number, result] : llvm::enumerate(nest.results))
        emitter.write(number, result, position);
    });
  };

  if (size == 1) {
    b.when(exists, [&] { writeItem(reduceItem(item)); });
  } else {
    // A team with no item still takes part in shuffles and barriers.
    ElementEmitter reduced = reduceItem(b.select(exists, item, count - 1));
    b.when(exists, [&] { writeItem(reduced); });
  }
  return blocks;
}

/// A thread fills one vector of one of the border's runs.
Dim emitBorder(BlockBuilder &b, tensor::PadOp pad, const Dim &block) {
  auto [interior, strides, low, high, value] = Border(b, pad);
  int64_t width = b.getVectorWidth(value.getType());
  Dim index = b.pin(block * b.threads + b.thread), done = 0;

  Loops outer;
  auto fill = [&](const Dim &start, const Dim &length) {
    auto axis = static_cast<unsigned>(outer.size());
    Loops loops = outer;
    loops.push_back({axis, Dim::ceilDiv(length, width)});
    Dim first = std::exchange(done, done + getTripCount(loops));
    if (first == done)
      return;
    Value isMine = b.make<arith::AndIOp>(b.isLess(first - 1, index),
                                         b.isLess(index, done));
    b.when(isMine, [&] {
      Position at(loops.size());
      b.delinearize(b.pin(index - first), loops, at);
      Dim offset = at[axis].base * width, address = start + offset;
      for (unsigned i : llvm::seq(axis))
        address = address + (low[i] + at[i].base) * strides[i];
      b.store(value, b.getResult(0), {address, 1},
              b.getLanes(length - offset, length, width));
    });
  };
  for (auto [axis, stride] : llvm::enumerate(strides)) {
    fill(0, low[axis] * stride);
    fill((low[axis] + interior[axis]) * stride, high[axis] * stride);
    outer.push_back({static_cast<unsigned>(axis), interior[axis]});
  }
  return Dim::ceilDiv(done, b.threads);
}

} // namespace kiln::gpu
