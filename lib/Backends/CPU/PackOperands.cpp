// Packs the operand B of each contraction into panels, so that its register
// tile reads memory in one ascending stream.

#include "Encoding.h"
#include "Schedules.h"
#include "kiln/Linalg/Analysis.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Linalg/KernelSignature.h"

#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_PACKOPERANDSPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

/// A kernel from (B, its columns, each dynamic size of the result) to packed B.
static func::FuncOp createPackKernel(const Packing &packing,
                                     func::FuncOp user) {
  const Contraction &c = packing.c;
  ImplicitLocOpBuilder b(user.getLoc(), user.getContext());
  SmallVector<Type> inputs(2 + packing.type.getNumDynamicDims(),
                           b.getIndexType());
  inputs[0] = c.b.memory.buffer.getType();
  auto kernel =
      func::FuncOp::create(b.getLoc(), ("pack_" + user.getName()).str(),
                           b.getFunctionType(inputs, packing.type));
  b.setInsertionPointToStart(kernel.addEntryBlock());
  Value source = kernel.getArgument(0), columns = kernel.getArgument(1);
  Value empty = tensor::EmptyOp::create(
      b, packing.type, ValueRange(kernel.getArguments().drop_front(2)));

  auto buildBody = [&](OpBuilder &, Location, ValueRange) {
    SmallVector<Value> loops(linalg::GenericOp(c.op).getNumLoops(),
                             arith::ConstantIndexOp::create(b, 0));
    for (auto [axis, loop] : llvm::enumerate(packing.loops))
      loops[loop.position] = linalg::IndexOp::create(b, axis);
    Value &column = loops[c.columns.position];
    column = arith::MulIOp::create(
        b, column, arith::ConstantIndexOp::create(b, packing.width));
    column = arith::AddIOp::create(
        b, column, linalg::IndexOp::create(b, packing.loops.size()));
    auto read = [&]() -> Value {
      return tensor::ExtractOp::create(
          b, source,
          llvm::map_to_vector(c.b.source.indices, [&](AffineExpr index) {
            return affine::expandAffineExpr(b, b.getLoc(), index, loops, {});
          }));
    };
    if (packing.shape[packing.panelAxis] * packing.width == c.columns.size) {
      linalg::YieldOp::create(b, read());
      return;
    }
    Type type = packing.type.getElementType();
    auto exists = scf::IfOp::create(
        b, type,
        arith::CmpIOp::create(b, arith::CmpIPredicate::slt, column, columns),
        /*withElseRegion=*/true);
    linalg::YieldOp::create(b, exists.getResults());
    b.setInsertionPointToStart(exists.thenBlock());
    scf::YieldOp::create(b, read());
    b.setInsertionPointToStart(exists.elseBlock());
    Value zero =
        arith::ConstantOp::create(b, b.getZeroAttr(getStorageType(type)));
    if (zero.getType() != type)
      zero = UnrealizedConversionCastOp::create(b, type, zero).getResult(0);
    scf::YieldOp::create(b, zero);
  };
  int64_t rank = packing.type.getRank();
  auto pack = linalg::GenericOp::create(
      b, packing.type, ValueRange(), empty, b.getMultiDimIdentityMap(rank),
      SmallVector<utils::IteratorType>(rank, utils::IteratorType::parallel),
      buildBody);
  func::ReturnOp::create(b, pack.getResults());
  return kernel;
}

/// Gives the kernel a last argument with the transformed weights. For floats,
/// the guard's gains and the plain weights come before it. The linalg op stays
/// as it is, since it still says what is computed.
static void packForWinograd(func::FuncOp kernel, const Contraction &c,
                            const Schedule &schedule,
                            ArrayRef<LaunchOp> launches) {
  Winograd winograd = *getWinograd(schedule);
  int64_t width = schedule.tile.columns;
  Packing plain(c, width);
  for (LaunchOp launch : launches) {
    if (!winograd.isInteger) {
      appendConstant(launch, measureGains(c, launch));
      plain.passConstant(launch);
    }
    ConstantData weights = *getConstantData(getOperandB(c, launch));
    appendConstant(launch, winograd.transformWeights(c, weights, width));
  }
  if (!winograd.isInteger) {
    appendArgument(kernel, plain.type.clone(plain.type.getShape().end()[-2]));
    appendArgument(kernel, plain.type);
  }
  appendArgument(kernel, winograd.getWeightType(c, width));
}

/// Gives the kernel two last arguments: whether the weights are even, and their
/// sums.
static void packForStrassen(func::FuncOp kernel, const Strassen &strassen,
                            ArrayRef<LaunchOp> launches) {
  auto flagType = RankedTensorType::get(1, Builder(kernel).getI8Type());
  DenseMap<Attribute, std::pair<int8_t, ElementsAttr>> known;
  for (LaunchOp launch : launches) {
    auto &[isEven, sums] = known[getOperandB(strassen.c, launch)
                                     .getDefiningOp<ConstantOp>()
                                     .getValue()];
    if (!sums) {
      isEven = strassen.hasEvenWeights(launch) ? 1 : 0;
      sums = strassen.sumWeights(launch);
    }
    appendConstant(launch, DenseElementsAttr::get(flagType, isEven));
    appendConstant(launch, sums);
  }
  appendArgument(kernel, flagType);
  appendArgument(kernel, strassen.getWeightType());
}

/// Has `packKernel` pack the B of `launch`, which gets that as a last operand.
static void packWhenRunning(const Packing &packing, func::FuncOp packKernel,
                            LaunchOp launch, ShapeAnalysis &shapes) {
  ImplicitLocOpBuilder b(launch.getLoc(), launch);
  auto getSize = [&](const Dim &size) {
    return getSizeAt(launch, size, shapes).materializeValue(b, b.getLoc());
  };
  SmallVector<Value> operands{getOperandB(packing.c, launch),
                              getSize(packing.c.columns.size)};
  for (const Dim &size : packing.shape)
    if (!size.isConstant())
      operands.push_back(getSize(size));
  launch.getArgumentsMutable().append(
      LaunchOp::create(b, packing.type, getKernelSymbol(packKernel), operands,
                       ArrayRef(operands).drop_front(2))
          .getResults());
}

static void packInPanels(func::FuncOp kernel, const Contraction &c,
                         ArrayRef<LaunchOp> launches, const CpuTarget &target,
                         SymbolTableCollection &tables) {
  Packing packing(c, Schedule::of(kernel).tile.columns);
  bool isStatic = packing.type.hasStaticShape() && c.columns.size.isConstant();
  ShapeAnalysis shapes;
  func::FuncOp packKernel;
  for (LaunchOp launch : launches) {
    if (isStatic && hasConstantB(c, launch)) {
      packing.passConstant(launch);
      continue;
    }
    if (!packKernel) {
      packKernel = createPackKernel(packing, kernel);
      selectPackSchedule(packKernel, c, target).attachTo(packKernel);
      tables.getSymbolTable(kernel->getParentOp())
          .insert(packKernel, kernel->getIterator());
    }
    packWhenRunning(packing, packKernel, launch, shapes);
  }
  packing.readIn(kernel);
}

static LogicalResult pack(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                          const CpuTarget &target,
                          SymbolTableCollection &tables) {
  Schedule schedule = Schedule::find(getSchedule(kernel)).value_or(Schedule());
  if (!schedule.pack)
    return success();
  std::optional<Contraction> c = KernelAnalysis(kernel).matchContraction();
  if (!c || c->panelWidth || !getEncodedArguments(kernel).empty())
    return success();

  // Any B can be cut into panels, but only some can be transformed.
  bool isTransformed =
      schedule.strategy != Strategy::Contraction || isEncoded(schedule);
  if (isTransformed && failed(verifySchedule(kernel, launches, target)))
    return failure();
  if (getWinograd(schedule))
    packForWinograd(kernel, *c, schedule, launches);
  else if (std::optional<Strassen> strassen = getStrassen(*c, schedule))
    packForStrassen(kernel, *strassen, launches);
  else if (isEncoded(schedule))
    encodeWeights(kernel, llvm::cantFail(Encoding::get(*c, schedule, target)),
                  launches);
  else
    packInPanels(kernel, *c, launches, target, tables);
  return success();
}

ScheduledWork cpu::getScheduledWork(func::FuncOp kernel) {
  KernelAnalysis analysis(kernel);
  Contraction c = *analysis.matchContraction();
  Schedule schedule = Schedule::find(getSchedule(kernel)).value_or(Schedule());
  ScheduledWork work{.replacements = getEncodedArguments(kernel)};
  std::optional<Winograd> winograd = getWinograd(schedule);
  std::optional<Convolution3x3> conv = winograd ? match3x3(c) : std::nullopt;
  Value last = kernel.getArguments().back();
  if (conv &&
      last.getType() == winograd->getWeightType(c, schedule.tile.columns)) {
    // The transforms are left out: they are the price of the saving.
    work.products = getTripCount(winograd->getBlocks(*conv)) *
                    winograd->getPoints() * winograd->getPoints() *
                    conv->channels.size * c.columns.size;
    work.replacements = {last};
  } else if (schedule.strategy == Strategy::Strassen && last.use_empty()) {
    work.products =
        Dim::floorDiv(7 * Dim::product(analysis.getLoopSizes(c.op)), 8);
    work.replacements = {last};
  } else if (work.replacements.empty()) {
    return {};
  } else if (schedule.sparse != 0) {
    Dim steps =
        Dim::product(analysis.getShape(kernel.getArguments().end()[-2]));
    work.products = Dim::min(Dim::product(analysis.getLoopSizes(c.op)),
                             getTripCount(c.rows) * steps * schedule.sparse *
                                 schedule.tile.columns);
  }
  for (const std::optional<Reading> &reading : {{c.b}, c.b.scale, c.b.zero})
    if (reading)
      work.replaced.push_back(reading->memory.buffer);
  return work;
}

namespace {
struct PackOperandsPass : impl::PackOperandsPassBase<PackOperandsPass> {
  void runOnOperation() override {
    SymbolTableCollection tables;
    if (failed(forEachKernel(getOperation(), getCpuTarget(getOperation()), pack,
                             tables)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
