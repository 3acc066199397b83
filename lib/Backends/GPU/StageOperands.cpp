// Turns each `tile.dot` into a `block.dot`, and puts its operands where the
// instruction reads them:
//
//   dot(load(A), load(B), sums)  ->  copy(load(A), a); copy(load(B), b)
//                                    commit; wait 0
//                                    block.dot(a, b, sums)
//
// An operand that is computed is stored to shared memory, unless the
// instruction takes it from registers. One that a loop does not change is
// stored once, before the loop.

#include "Decoder.h"
#include "Engine.h"
#include "Hoisting.h"
#include "SharedOperands.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln {
#define GEN_PASS_DEF_GPUSTAGEOPERANDSPASS
#include "kiln/Backends/GPU/Passes.h.inc"
} // namespace kiln

namespace kiln::gpu {

using enum Axis;

static Factor getOpaqueFactor(Value tile) {
  Factor factor;
  factor.source.tensor = tile;
  return factor;
}

/// Looks through the ops that widen `tile`, and for encoded weights through
/// those that make floats of them.
static Factor getFactor(Value tile, bool isEncoded) {
  auto matchReading = [&](Value value, Reading &reading) {
    Operation *op = value.getDefiningOp();
    if (isa_and_present<arith::ExtFOp, arith::ExtSIOp, arith::ExtUIOp>(op) ||
        (isEncoded && isa_and_present<arith::SIToFPOp, arith::UIToFPOp>(op)))
      reading.decode.push_back(op);
    reading.source.tensor = reading.decode.empty() ? value : op->getOperand(0);
    return true;
  };
  Factor factor;
  return matchFactor(tile, factor, matchReading) &&
                 (isEncoded || (!factor.scale && !factor.zero))
             ? factor
             : getOpaqueFactor(tile);
}

namespace {
/// Stages one product. It leaves the old op, with no uses.
class DotStager {
public:
  DotStager(TileBuilder &b, tile::DotOp dot, const TilePlan &plan,
            SharedOperands &operands)
      : b(b), dot(dot), operands(operands), demand(plan.getDemand(dot)),
        given(Schedule::find(dot->getAttr(ScheduleAttr::kName))),
        k(dot.getDepth() ? b.analysis.getIndex(dot.getDepth())
                         : tile::getShape(dot.getRhs())[0]) {
    b.setLoc(dot.getLoc());
    b.setInsertionPoint(dot);
  }

  LogicalResult run(const GpuTarget &target, const DotScheduler &scheduler) {
    if (dot->hasAttr(ScheduleAttr::kName) && failed(Schedule::read(dot)))
      return failure();
    if (ErrorMessage error = choose(target, scheduler))
      return emitError(dot.getLoc(), "on a GPU, ") << *error;
    if (schedule.isGemv())
      stageGemv();
    else
      stageTiles();
    return success();
  }

private:
  /// Finds the numbers that are multiplied, their slices and the schedule.
  ErrorMessage choose(const GpuTarget &target, const DotScheduler &scheduler) {
    if (tile::getShape(dot.getLhs()).size() != 2)
      return "tile.dot takes two matrices";
    if (ErrorMessage error = chooseTypes(target))
      return error;
    Type type = getNumberType(product.a);
    if (ErrorMessage error = checkLegality(dot, type, given, target))
      return error;
    schedule = given ? *given : scheduler.choose(dot, type);
    if (given || dot.getDepth()) {
      lhs = findSlice(product.a, Row);
      rhs = findSlice(product.b, Column);
    }
    if (schedule.isGemv() && (!lhs || !rhs))
      return "a `gemv` must multiply plain loads";
    if (isEncoded(schedule) && !findEncoded())
      return "`bits` and `sparse` need the weights that "
             "kiln-gpu-prepare-contractions has encoded for this schedule";
    return std::nullopt;
  }

  /// What no instruction takes as it is becomes as wide as the sums.
  ErrorMessage chooseTypes(const GpuTarget &target) {
    bool hasWords = given && isEncoded(*given);
    product.a = getFactor(dot.getLhs(), /*isEncoded=*/false);
    product.b = getFactor(dot.getRhs(), hasWords);
    product.accumulator = dot.getType().getElementType();
    if (hasEngineTypes(product) && (hasWords || !needsBits(product))) {
      Type type = getNumberType(product.a);
      bool isTaken = given
                         ? given->isGemv() || type.isInteger() ||
                               given->instruction != Instruction::Fma
                         : fitsTensorCores(dot, type) &&
                               (target.hasFP8 || !isa<Float8E4M3FNType>(type));
      if (isTaken || hasWords)
        return std::nullopt;
    }
    Type wide = product.accumulator;
    if (given && (!wide.isF32() || hasWords))
      return "a tile.dot with a schedule adds products of floats up in f32, "
             "and those of 8-bit integers in i32";
    if (!wide.isF32() && !wide.isF64() && !wide.isInteger(32) &&
        !wide.isInteger(64))
      return "tile.dot adds products up in numbers of 32 or 64 bits";
    product.a = getOpaqueFactor(b.convert<arith::ExtFOp>(dot.getLhs(), wide));
    product.b = getOpaqueFactor(b.convert<arith::ExtFOp>(dot.getRhs(), wide));
    return std::nullopt;
  }

  /// The load of an operand that gives the result its `side`, with K as its
  /// last axis. None unless it is a whole tile of a matrix that never changes.
  std::optional<Slice> findSlice(const Reading &reading, Axis side) {
    auto [tile, swaps] = skipTranspositions(reading.source.tensor);
    auto load = tile.getDefiningOp<tile::LoadOp>();
    if (!load || load.getMask() || !isReadOnly(getAccessedBuffer(load)))
      return std::nullopt;
    Slice slice = Slice::of(load, b.analysis);
    auto swapLast = [](auto &list) { std::swap(list.end()[-2], list.back()); };
    if (swaps != (side == Column)) {
      swapLast(slice.view.axes);
      swapLast(slice.origin);
      swapLast(slice.shape);
      swapLast(slice.extents);
    }
    // The padding of a panel only reaches sums that nothing needs.
    if (demand[side == Row ? 0 : 1].isAtMost(slice.extents[0]) &&
        isWithinBuffer(slice.view, b.analysis))
      slice.extents[0] = slice.getBounds()[0];
    if (!slice.extents[1].isAtMost(k) || !makeWholeTile(slice) ||
        (!given && !GlobalTile(slice).shape.hasChunks()))
      return std::nullopt;
    return slice;
  }

  /// Points `rhs` at the words, and finds what goes with them.
  bool findEncoded() {
    Value words = findWords(b.analysis.kernel, schedule);
    if (!words || !lhs || !rhs || rhs->origin.size() != 3 ||
        !llvm::equal(rhs->shape,
                     ArrayRef({schedule.task.columns, schedule.blockK})))
      return false;
    Shape sizes = llvm::map_to_vector<4>(rhs->view.axes, codegen::getSize);
    if (!llvm::all_of(sizes, std::mem_fn(&Dim::isConstant)))
      return false;
    int64_t bytes = getByteWidth(getNumberType(product.a));
    Encoding encoding(schedule, getNumberType(product.a),
                      getStaticShape(sizes));
    if (b.analysis.getDim(words, 0) != encoding.countAll())
      return false;

    auto findParameter = [&](const std::optional<Reading> &reading,
                             std::optional<Slice> &slice) {
      if (!reading)
        return true;
      slice = findSlice(*reading, Column);
      return slice && (schedule.instruction != Instruction::Mma ||
                       getUniformK(GlobalTile(*slice)) >=
                           getInstructionShape(Instruction::Mma, bytes).k);
    };
    auto shrink = [&](const Matrix &matrix, int64_t rows, int64_t columns) {
      return Slice{{words,
                    matrix.type,
                    matrix.offset,
                    {matrix.batch, matrix.rows, matrix.columns}},
                   {rhs->origin[0], Dim::floorDiv(rhs->origin[1], rows),
                    Dim::floorDiv(rhs->origin[2], columns)},
                   {rhs->shape[0] / rows, rhs->shape[1] / columns}};
    };
    if (encoding.isSparse)
      positions =
          shrink(encoding.getPositions(words), 2, Encoding::kPositionTerms);
    rhs = shrink(encoding.getWords(words), 1, encoding.getWordK());
    return findParameter(product.b.zero, zero) &&
           findParameter(product.b.scale, scale);
  }

  //===--------------------------------------------------------------------===//
  // Operands
  //===--------------------------------------------------------------------===//

  /// The operand for `side` in shared memory, with K as its last axis; or null
  /// if it has to be computed.
  Value copy(const Factor &factor, const std::optional<Slice> &slice,
             Axis side) {
    Value tile = factor.source.tensor;
    if (slice) {
      b.setLoc(skipTranspositions(tile).first.getLoc());
      Value copied = operands.copy(*slice, dot);
      b.setLoc(dot.getLoc());
      return copied;
    }
    if (dot.getDepth() || (given && !findSharedLoad(tile)))
      return nullptr;
    tile = operands.findOrCopy(tile, dot);
    return tile && side == Column ? b.transpose(tile) : tile;
  }

  /// The operand for `side`, with K as its last axis and zeros beyond the
  /// K.
  Value compute(const Factor &factor, Axis side) {
    Value tile = factor.source.tensor;
    if (dot.getDepth())
      tile = keepFirst(b, tile, side == Row ? 1 : 0, dot.getDepth(),
                       b.getZeroAttr(getElementTypeOrSelf(tile)));
    return side == Row ? tile : b.transpose(tile);
  }

  /// What is transposed is stored as it was computed, and read the other way.
  Value share(Value tile, Axis side) {
    auto [source, swaps] = skipTranspositions(tile);
    if (given || swaps == (side == Column))
      return operands.store(tile, getOther(side));
    Value stored = operands.store(source, Column);
    return swaps ? b.transpose(stored) : stored;
  }

  block::DotOp createDot(Value left, Value right, Value accumulator) {
    auto load = [&](const std::optional<Slice> &slice) {
      return slice ? b.load(*slice) : Value();
    };
    Value places = positions ? operands.copy(*positions, dot) : Value();
    Value zeros = load(zero), scales = load(scale);
    int64_t all = tile::getShape(left)[1];
    return block::DotOp::create(
        b, accumulator.getType(), left, right, accumulator, places, zeros,
        scales, getNumberType(product.a), getNumberType(product.b),
        std::clamp<int64_t>(k.getConstant().value_or(all), 0, all),
        schedule.get(b.getContext()),
        /*async=*/false);
  }

  void stageTiles() {
    Value left = copy(product.a, lhs, Row);
    bool isComputed = !left;
    if (isComputed)
      left = compute(product.a, Row);
    Value right = copy(product.b, rhs, Column);
    if (!right)
      right = share(compute(product.b, Column), Column);
    MatrixShape ofRhs = getSharedShape(right);
    Multiplier multiplier =
        getMultiplier(schedule, getMatrixShape(left), ofRhs);
    SmallVector<Layout, 2> layouts{positions
                                       ? multiplier.getLayout().transpose()
                                       : multiplier.getLayout()};
    if (isComputed && multiplier.takesRegisters() && !canHoist(left, dot) &&
        (given || !skipTranspositions(left).second))
      layouts.push_back(multiplier.getOperandLayout(Row, ofRhs));
    else if (isComputed)
      left = share(left, Row);
    block::DotOp staged = createDot(left, right, dot.getAccumulator());
    setLayouts(staged, layouts);
    dot->replaceAllUsesWith(staged);
  }

  /// Each thread keeps partial sums through the loop around the product. They
  /// meet after it: those of a warp in shuffles, and the rest in shared memory.
  void stageGemv() {
    Gemv gemv(GlobalTile(*lhs).shape, GlobalTile(*rhs).shape);
    RankedTensorType whole = dot.getType();
    auto getType = [&](int64_t rows) {
      return whole.clone({rows, whole.getDimSize(1)});
    };
    int64_t rows = gemv.getLayout().getOutputSize(Row);
    OpResult carried = getAccumulatedResult(dot, dot.getAccumulator());
    Operation *owner = carried ? carried.getOwner() : dot.getOperation();
    Value result = carried ? Value(carried) : dot.getTile();
    auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));

    b.setInsertionPoint(owner);
    Value sums = createSplat(b, getType(rows), b.getF32FloatAttr(0));
    Value start = dot.getAccumulator();
    if (carried) {
      OpOperand *init = cast<scf::ForOp>(owner).getTiedLoopInit(carried);
      carried.setType(sums.getType());
      start.setType(sums.getType());
      Value outside = init->get();
      init->set(sums);
      sums = std::exchange(start, outside);
    }
    b.setInsertionPoint(dot);
    Value left = b.load(*lhs), right = b.load(*rhs);
    block::DotOp staged = createDot(left, right, sums);
    setLayouts(staged, gemv.getLayout());
    if (carried)
      dot->replaceAllUsesWith(staged);

    using enum vector::CombiningKind;
    b.setInsertionPointAfter(owner);
    int64_t ofWarps = whole.getDimSize(0) * gemv.getWarpParts();
    Value total = block::FoldOp::create(b, getType(ofWarps), ADD,
                                        carried ? result : staged.getTile(), 0,
                                        rows - ofWarps);
    total = combineInShared(b, ADD, total, 0, whole);
    if (!isZero(start))
      total = b.make<arith::AddFOp>(start, total);
    for (OpOperand *use : uses)
      use->set(total);
  }

  TileBuilder &b;
  tile::DotOp dot;
  SharedOperands &operands;
  Shape demand;
  std::optional<Schedule> given;
  Schedule schedule;
  /// The terms that count.
  Dim k;
  Product product;
  std::optional<Slice> lhs, rhs, positions, zero, scale;
};
} // namespace

static LogicalResult stageOperands(func::FuncOp kernel, ArrayRef<LaunchOp>,
                                   const GpuTarget &target) {
  SmallVector<tile::DotOp> dots;
  kernel.walk([&](tile::DotOp dot) { dots.push_back(dot); });
  if (dots.empty())
    return success();
  KernelAnalysis analysis(kernel);
  TilePlan plan(analysis, kPlanOptions);
  TileBuilder b(analysis, kernel);
  SharedOperands operands(b, target);
  DotScheduler scheduler(kernel, target);
  for (tile::DotOp dot : dots)
    if (failed(DotStager(b, dot, plan, operands).run(target, scheduler)))
      return failure();
  eraseDeadOps(kernel);
  return success();
}

} // namespace kiln::gpu

namespace kiln {
namespace {
struct GpuStageOperandsPass
    : impl::GpuStageOperandsPassBase<GpuStageOperandsPass> {
  void runOnOperation() override {
    if (failed(codegen::forEachKernel<gpu::getTileKernels>(
            getOperation(), getGpuTarget(getOperation()), gpu::stageOperands)))
      signalPassFailure();
  }
};
} // namespace
} // namespace kiln
