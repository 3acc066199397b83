// Changes one decision of a schedule at a time. The verifier alone says which
// of the results are legal.

#include "CostModel.h"
#include "Encoding.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Program.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::cpu {

/// Bounds a task along a side of unknown size, and so its scratch.
constexpr int64_t kMaxTaskSide = 1024;

namespace {
/// The kernel as a strategy sees it. A size is a constant only if it is known.
struct Problem {
  Dim rows, columns;
  std::optional<int64_t> k;
  /// The lanes of a vector.
  int64_t width = 1;
  bool isDepthwise = false, hasConstantB = false;
};

/// Lists the moves from one schedule, in the order in which to try them.
class Explorer {
public:
  Explorer(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
           const CpuTarget &target, ScheduleAttr schedule)
      : analysis(kernel), launches(launches), target(target),
        start(*Schedule::find(schedule)) {}

  /// The schedule as the moves would spell it.
  ScheduleAttr stay() {
    if (std::optional<Problem> found = describe(start.strategy)) {
      problem = *found;
      add([](Schedule &) {});
    }
    return moves.empty() ? start.get(getContext()) : moves.front();
  }

  SmallVector<ScheduleAttr> run() {
    ScheduleAttr same = stay();
    if (moves.empty())
      return {};
    if (start.strategy == Strategy::Map)
      exploreMap();
    else if (isEncoded(start))
      exploreEncoded();
    else
      exploreTiled();
    moves.remove(same);
    return moves.takeVector();
  }

private:
  MLIRContext *getContext() { return analysis.kernel.getContext(); }

  /// None for a strategy that this file cannot search.
  std::optional<Problem> describe(Strategy strategy) {
    auto getWidth = [&](Type type) {
      return target.vectorBytes / getByteWidth(type);
    };
    if (strategy == Strategy::Map) {
      MapNest nest = *analysis.matchMap();
      bool isShared = nest.columns && !nest.columnsAreInner;
      return Problem{getTripCount(nest.rows), isShared ? nest.columns->size : 1,
                     std::nullopt};
    }
    if (strategy == Strategy::Attention) {
      Attention attention = *analysis.matchAttention();
      Shape value = analysis.getShape(attention.op.getValue());
      return Problem{analysis.getDim(attention.op.getQuery(), 2), value[3],
                     value[2].getConstant(),
                     getWidth(attention.getAccumulatorType())};
    }
    std::optional<Contraction> c = analysis.matchContraction();
    if (!c)
      return std::nullopt;
    Problem found{getTripCount(c->rows),
                  c->columns.size,
                  getTripCount(c->k).getConstant(),
                  getWidth(c->getAccumulatorType()),
                  c->isDepthwise(),
                  hasConstantB(*c, launches)};
    if (std::optional<int64_t> maxRows = getMaxRows(analysis.kernel))
      found.rows = *maxRows;
    if (strategy == Strategy::Contraction || strategy == Strategy::Strassen)
      return found;
    std::optional<Winograd> winograd = getWinograd({.strategy = strategy});
    std::optional<Convolution3x3> conv = match3x3(*c);
    if (!winograd || !conv)
      return std::nullopt;
    found.rows = getTripCount(winograd->getBlocks(*conv));
    found.k = 0;
    return found;
  }

  /// Spells alike the schedules that give the same code, so that only one of
  /// them is measured.
  static Schedule simplify(Schedule choice, const Problem &problem) {
    bool isOneRun = false, isOneTile = false;
    auto evenOut = [&](const Dim &size, int64_t tile, int64_t &task) {
      int64_t tiles = std::max<int64_t>(llvm::divideNearest(task, tile), 1);
      if (std::optional<int64_t> total = size.getConstant()) {
        int64_t all = std::max<int64_t>(ceilDiv(*total, tile), 1);
        tiles = ceilDiv(all, ceilDiv(all, tiles));
        isOneRun |= tiles == all;
      }
      isOneTile |= tiles == 1;
      task = tiles * tile;
    };
    int64_t halves = choice.strategy == Strategy::Strassen ? 2 : 1;
    evenOut(problem.rows, halves * choice.tile.rows, choice.task.rows);
    evenOut(problem.columns, halves * choice.tile.columns, choice.task.columns);
    if (isOneRun)
      choice.split = Side::Rows;
    if (isOneTile)
      choice.outer = Side::Rows;
    if (choice.strategy == Strategy::Attention)
      choice.blockK = llvm::alignTo(
          std::max<int64_t>(
              std::min(choice.blockK, problem.k.value_or(kMaxTaskSide)), 1),
          choice.tile.columns);
    else if (choice.instruction == Instruction::Fma && choice.bits == 0 &&
             choice.blockK >= problem.k.value_or(0))
      choice.blockK = 0;
    return choice;
  }

  void add(function_ref<void(Schedule &)> change) {
    Schedule choice = start;
    change(choice);
    std::optional<Problem> seen =
        choice.strategy == start.strategy ? problem : describe(choice.strategy);
    if (!seen)
      return;
    choice = simplify(choice, *seen);
    // A variant shares its weights with the general kernel.
    if (getMaxRows(analysis.kernel) && seen->hasConstantB &&
        (choice.strategy != start.strategy ||
         choice.tile.columns != start.tile.columns ||
         (isEncoded(start) && choice.blockK != start.blockK)))
      return;
    moves.insert(choice.get(getContext()));
  }

  void scaleTask(double rows, double columns) {
    auto scale = [](const Dim &size, int64_t task, double factor) {
      return std::min<int64_t>(
          task * factor,
          std::max(task, size.getConstant().value_or(kMaxTaskSide)));
    };
    add([&](Schedule &choice) {
      choice.task = {scale(problem.rows, choice.task.rows, rows),
                     scale(problem.columns, choice.task.columns, columns)};
    });
  }

  void setUnroll(int64_t unroll) {
    add([&](Schedule &choice) { choice.unroll = unroll; });
  }

  void scaleBlockK(double factor) {
    add([&](Schedule &choice) {
      choice.blockK =
          factor * (choice.blockK ? choice.blockK : problem.k.value_or(0));
    });
  }

  /// The other tiles that the cost model takes for nearly the best, in order.
  SmallVector<TileSize> rankTiles() {
    constexpr double kMargin = 1.25;
    SmallVector<std::pair<double, TileSize>> ranked;
    int64_t vectors = ceilDiv(
        problem.columns.getConstant().value_or(kMaxTaskSide), problem.width);
    int64_t rows = problem.rows.getConstant().value_or(kMaxTaskSide);
    for (int64_t v = 1; v <= std::min(vectors, target.vectorRegisters); ++v)
      for (int64_t r = 1;
           r <= rows && countRegisters(r, v) <= target.vectorRegisters; ++r)
        ranked.push_back({estimateCycles({r, v}, problem.rows, vectors,
                                         problem.isDepthwise, target),
                          {r, v * problem.width}});
    llvm::sort(ranked);
    SmallVector<TileSize> tiles;
    for (auto [cycles, tile] : ranked)
      if (tile != start.tile && cycles <= kMargin * ranked.front().first)
        tiles.push_back(tile);
    return tiles;
  }

  void setTiles(ArrayRef<TileSize> tiles) {
    for (TileSize tile : tiles)
      add([&](Schedule &choice) { choice.tile = tile; });
  }

  /// A row of Winograd's is a block of outputs, so tasks are sized afresh.
  void switchAlgorithm() {
    constexpr int64_t kDirectTiles = 16, kWinogradTiles = 4, kPanels = 4;
    if (start.strategy == Strategy::Strassen)
      add([](Schedule &choice) {
        choice.strategy = Strategy::Contraction;
        choice.outer = Side::Columns;
        choice.stage = true;
      });
    if (!describe(Strategy::Winograd2))
      return;
    for (Strategy strategy :
         {Strategy::Winograd4, Strategy::Winograd2, Strategy::Contraction}) {
      if (strategy == start.strategy)
        continue;
      bool isDirect = strategy == Strategy::Contraction;
      add([&](Schedule &choice) {
        choice = {
            .strategy = strategy,
            .tile = start.tile,
            .task = {start.tile.rows *
                         (isDirect ? kDirectTiles : kWinogradTiles),
                     isDirect ? start.tile.columns * kPanels : kMaxTaskSide}};
        choice.unroll = start.unroll;
        choice.outer = isDirect ? Side::Columns : Side::Rows;
        choice.pack = choice.prefetch = true;
      });
    }
  }

  void exploreMap() {
    for (int64_t unroll : {4, 1, 2})
      setUnroll(unroll);
    add([](Schedule &choice) { choice.tile.columns *= 2; });
    add([](Schedule &choice) {
      choice.tile.columns = ceilDiv(choice.tile.columns, 2);
    });
    for (double factor : {4.0, 0.25}) {
      scaleTask(factor, 1);
      scaleTask(1, factor);
    }
  }

  static void flip(Side &side) {
    side = side == Side::Rows ? Side::Columns : Side::Rows;
  }

  void exploreEncoded() {
    int64_t rows = start.tile.rows, columns = start.tile.columns;
    setTiles({{rows + 1, columns},
              {std::max<int64_t>(rows - 1, 1), columns},
              {ceilDiv(rows, 2), 2 * columns},
              {2 * rows, ceilDiv(columns, 2)}});
    add([](Schedule &choice) { flip(choice.outer); });
    for (double factor : {2.0, 0.5}) {
      scaleTask(factor, 1);
      scaleTask(1, factor * factor);
      add([&](Schedule &choice) { choice.blockK *= factor; });
    }
    add([](Schedule &choice) { choice.prefetch = !choice.prefetch; });
    for (int64_t unroll : {1, 2, 4})
      setUnroll(unroll);
  }

  /// What decides the traffic between caches comes first, since the cost model
  /// knows it least well.
  void exploreTiled() {
    bool isAttention = start.strategy == Strategy::Attention;
    bool isDirect = start.strategy == Strategy::Contraction;
    constexpr size_t kFirstTiles = 2, kMaxTiles = 6;
    auto tiles = rankTiles();

    setTiles(ArrayRef(tiles).take_front(kFirstTiles));
    if (isDirect) {
      add([&](Schedule &choice) { flip(choice.outer); });
      // The copy is made in runs of `unroll` elements, best a whole vector.
      add([&](Schedule &choice) {
        choice.stage = !choice.stage;
        choice.unroll = choice.stage ? problem.width : choice.unroll;
      });
    }
    switchAlgorithm();
    for (double factor : {2.0, 0.5}) {
      scaleTask(factor, 1);
      if (!isAttention)
        scaleTask(1, factor * factor);
      scaleBlockK(factor);
    }
    if (!isAttention) {
      add([](Schedule &choice) { choice.prefetch = !choice.prefetch; });
      add([&](Schedule &choice) { flip(choice.split); });
    }
    if (isDirect && !problem.hasConstantB)
      add([](Schedule &choice) { choice.pack = !choice.pack; });
    setTiles(ArrayRef(tiles).take_front(kMaxTiles));
    for (int64_t unroll : {8, 2, 4})
      setUnroll(unroll);
    if (isAttention)
      return;
    for (double factor : {2.0, 0.5}) {
      scaleTask(1, factor);
      scaleTask(factor * factor, 1);
    }
  }

  KernelAnalysis analysis;
  ArrayRef<LaunchOp> launches;
  const CpuTarget &target;
  Schedule start;
  Problem problem;
  llvm::SetVector<ScheduleAttr, SmallVector<ScheduleAttr>> moves;
};

class CpuSearchSpace final : public SearchSpace {
public:
  CpuSearchSpace(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                 ScheduleAttr initial, CpuTarget target)
      : SearchSpace(kernel, launches, initial), target(std::move(target)) {
    auto root = kernel->getParentOp()->getParentOfType<ModuleOp>();
    std::optional<Contraction> c = KernelAnalysis(kernel).matchContraction();
    allowsWinograd = c && match3x3(*c) && !root->hasAttr(kNoWinogradAttr);
    allowsStrassen = !root->hasAttr(kNoWinogradAttr);
  }

  bool encodesAsDefault(ScheduleAttr schedule) const override {
    Schedule own = *Schedule::find(schedule),
             usual = *Schedule::find(getDefault());
    return own.bits == usual.bits && own.sparse == usual.sparse;
  }

  ScheduleAttr simplify(ScheduleAttr schedule) const override {
    return Explorer(getKernel(), getLaunches(), target, schedule).stay();
  }

private:
  std::string describeTarget() const override {
    // This is part of a record's key, and every CPU with AMX has its bf16.
    StringRef features = target.features;
    features.consume_back(",+amx-bf16");
    return llvm::formatv("{0} {1} {2} {3} {4} {5}", target.triple, target.cpu,
                         features, target.l1Bytes, target.l2Bytes,
                         allowsWinograd);
  }

  std::string describeWeights() const override {
    std::optional<Contraction> c =
        KernelAnalysis(getKernel()).matchContraction();
    if (!c)
      return "";
    auto isSparse = [&](LaunchOp launch) { return looksSparse(*c, launch); };
    return llvm::formatv("{0} {1}", countWeightBits(*c, getLaunches()),
                         llvm::all_of(getLaunches(), isSparse));
  }

  ScheduleAttr verify() const override {
    if (failed(verifySchedule(getKernel(), getLaunches(), target)))
      return nullptr;
    Schedule schedule = Schedule::of(getKernel());
    if (getWinograd(schedule)
            ? allowsWinograd
            : allowsStrassen || schedule.strategy != Strategy::Strassen)
      return schedule.get(getKernel().getContext());
    getKernel()->emitError("Winograd's algorithms are turned off");
    return nullptr;
  }

  SmallVector<ScheduleAttr> listMoves(ScheduleAttr schedule) const override {
    return llvm::to_vector(
        Explorer(getKernel(), getLaunches(), target, schedule).run());
  }

  CpuTarget target;
  bool allowsWinograd = false, allowsStrassen = false;
};
} // namespace

SearchSpaces listSearchSpaces(ModuleOp module, const CpuTarget &target) {
  // A kernel that has no default is for kiln-select-schedule to report.
  ErrorTrap trap(module.getContext());
  auto launches = findLaunches(module);
  SearchSpaces spaces;
  for (func::FuncOp kernel : getLinalgKernels(module)) {
    if (kernel->hasAttr(ScheduleAttr::kName))
      continue;
    ArrayRef<LaunchOp> callers = launches[kernel.getNameAttr()];
    FailureOr<Schedule> initial = selectSchedule(kernel, callers, target);
    if (succeeded(initial))
      spaces.push_back(std::make_shared<CpuSearchSpace>(
          kernel, callers, initial->get(module.getContext()), target));
  }
  return spaces;
}

} // namespace kiln::cpu
