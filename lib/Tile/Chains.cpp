// Finds the chains that pay, and launches each in place of its links.

#include "kiln/Tile/Chains.h"
#include "Chain.h"

#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/StringExtras.h"

#include <map>

namespace kiln::codegen {

//===----------------------------------------------------------------------===//
// Links
//===----------------------------------------------------------------------===//

/// A size that the user has left open must not make a chain look worthwhile.
static int64_t getLeast(const Dim &size) {
  return getTypicalSize(size, /*unknown=*/1);
}

/// Whether `memory` moves by `pitch` from each point of `rows` to the next.
static bool goesRowByRow(const StridedAccess &memory, ArrayRef<Loop> rows,
                         Dim pitch) {
  return llvm::all_of(llvm::reverse(rows), [&](const Loop &loop) {
    return memory.strides[loop.position] ==
           std::exchange(pitch, pitch * loop.size);
  });
}

/// None unless the product is a convolution of channels-last images, whose
/// windows leave out no line.
static std::optional<Window> findWindow(const Contraction &c) {
  linalg::GenericOp op = c.op;
  AffineMap result = op.getIndexingMapsArray().back();
  ArrayRef<AffineExpr> input = c.a.source.indices;
  if (result.getNumResults() != 4 || input.size() != 4 ||
      c.columns.position != result.getDimPosition(3) ||
      (input[0] != result.getResult(0) && input[0] != 0))
    return std::nullopt;
  StridedAccess lines{nullptr, 0, Shape(op.getNumLoops())};
  if (!accumulate(input[1], 1, lines))
    return std::nullopt;
  Dim stride = std::exchange(lines.strides[result.getDimPosition(1)], 0);
  Dim span = lines.offset + 1;
  for (const Loop &loop : c.wholeK) {
    Dim step = std::exchange(lines.strides[loop.position], 0);
    if (!Dim(0).isAtMost(step))
      return std::nullopt;
    span = span + step * (loop.size - 1);
  }
  if (llvm::count(lines.strides, 0) != std::ssize(lines.strides) ||
      !stride.isConstant() || !span.isConstant() || !Dim(1).isAtMost(stride) ||
      !stride.isAtMost(span))
    return std::nullopt;
  return Window{stride.getStaticSize(), span.getStaticSize()};
}

static std::unique_ptr<Link> findLink(func::FuncOp kernel,
                                      GetTiling getTiling) {
  auto link = std::make_unique<Link>(kernel);
  KernelAnalysis &analysis = link->analysis;
  std::optional<Tiling> tiling = getTiling(analysis);
  if (!tiling)
    return nullptr;
  link->tiling = *tiling;
  auto describeResult = [&](ArrayRef<Access> results, ArrayRef<Loop> rows,
                            const Loop &columns, unsigned numLoops) {
    link->rows = getTripCount(rows);
    link->columns = columns.size;
    auto memory = analysis.getStrided(results[0], numLoops);
    link->writesRows = results.size() == 1 && memory &&
                       memory->strides[columns.position] == 1 &&
                       goesRowByRow(*memory, rows, columns.size);
  };
  if (std::holds_alternative<MapTiling>(tiling->algorithm)) {
    MapNest nest = *analysis.matchMap();
    if (!nest.columns || !nest.inner.empty() || nest.transposes)
      return nullptr;
    describeResult(nest.results, nest.rows, *nest.columns, nest.numLoops);
    return link;
  }

  Contraction &c = link->contraction.emplace(*analysis.matchContraction());
  Dim weights = Dim::product(analysis.getShape(c.b.memory.buffer));
  if (!c.batch.empty() || c.rows.empty() || !weights.isConstant())
    return nullptr;
  link->weightBytes =
      weights.getStaticSize() * getByteWidth(c.b.memory.buffer.getType());
  describeResult(c.results, c.wholeRows, c.columns, c.op.getNumLoops());
  link->window = findWindow(c);
  if (link->window)
    link->lineRows = analysis.getDim(c.op.getResult(0), 2);
  if (c.isDepthwise() &&
      (!link->window || c.rows.back().size != link->lineRows))
    return nullptr;
  return link;
}

/// Whether nothing but the product reads the elements of its A.
static bool readsOnlyAsA(const Contraction &c) {
  Value tensor = c.a.memory.buffer;
  while (true) {
    auto users = llvm::filter_to_vector(tensor.getUsers(), [](Operation *user) {
      return !isa<tensor::DimOp>(user);
    });
    if (users.size() != 1 || !isa<linalg::GenericOp>(users[0]))
      return false;
    if (users[0] == c.op)
      return true;
    tensor = users[0]->getResult(0);
  }
}

//===----------------------------------------------------------------------===//
// Chains
//===----------------------------------------------------------------------===//

namespace {
struct LaunchedChain : Chain {
  SmallVector<LaunchOp, 3> launches;
};

class Chainer {
public:
  Chainer(ModuleOp module, GetTiling getTiling, int64_t cacheBytes)
      : module(module), getTiling(getTiling), cacheBytes(cacheBytes) {}

  void run() {
    for (func::FuncOp kernel : getLinalgKernels(module))
      kernels[kernel.getNameAttr()] = kernel;
    SmallVector<LaunchOp> launches;
    module.walk([&](LaunchOp launch) { launches.push_back(launch); });
    // A window can only start a chain, and its tensor tends to be the largest.
    for (bool throughWindow : {true, false})
      for (LaunchOp launch : launches)
        join(launch, throughWindow);
    for (const LaunchedChain &chain : chains)
      replaceLaunches(chain);

    auto remaining = findLaunches(module);
    links.clear();
    for (StringAttr name : chained)
      if (!remaining.contains(name))
        kernels[name].erase();
  }

private:
  /// Null if the kernel cannot be one.
  Link *getLink(LaunchOp launch) {
    func::FuncOp kernel = kernels.lookup(launch.getKernel().getLeafReference());
    if (!kernel || launch.getUpdates())
      return nullptr;
    auto [found, isNew] = links.try_emplace(kernel);
    if (isNew)
      found->second = findLink(kernel, getTiling);
    return found->second.get();
  }

  int64_t countBytes(Value tensor) {
    return getLeast(Dim::product(shapes.getShape(tensor))) *
           getByteWidth(tensor.getType());
  }

  /// The launch whose large result only `reader` has for its A, or null.
  LaunchOp findWriter(LaunchOp reader, bool throughWindow) {
    auto isLarge = [&](Value operand) {
      return isa<RankedTensorType>(operand.getType()) &&
             !operand.getDefiningOp<ConstantOp>() &&
             countBytes(operand) > 2 * cacheBytes;
    };
    Link *link = llvm::any_of(reader.getArguments(), isLarge) ? getLink(reader)
                                                              : nullptr;
    if (!link || !link->contraction || !readsOnlyAsA(*link->contraction))
      return nullptr;
    Value tensor = getOperandAt(link->contraction->a, reader);
    if (auto reshape = tensor.getDefiningOp<ReshapeOp>();
        reshape && !throughWindow && tensor.hasOneUse())
      tensor = reshape.getInput();
    auto writer = tensor.getDefiningOp<LaunchOp>();
    return writer && tensor.hasOneUse() && isLarge(tensor) &&
                   writer->getBlock() == reader->getBlock() &&
                   getLink(writer) && getLink(writer)->writesRows
               ? writer
               : nullptr;
  }

  static tensor::PadOp getPad(Link &link) {
    auto pads = link.analysis.kernel.getOps<tensor::PadOp>();
    return pads.empty() ? nullptr : *pads.begin();
  }

  bool slidesOver(LaunchOp reader, LaunchOp writer) {
    Link &from = *getLink(writer);
    std::optional<Window> window = getLink(reader)->window;
    Shape shape = from.analysis.getShape(from.analysis.getComputedResults()[0]);
    tensor::PadOp pad = getPad(from);
    // Whole lines of the writer, whatever its own window is.
    return window && window->span > 1 && shape.size() == 4 &&
           from.columns == shape[3] &&
           (from.lineRows == 1 || from.lineRows == shape[2]) &&
           (!pad ||
            (pad.getStaticLow()[0] == 0 && pad.getStaticHigh()[0] == 0));
  }

  bool readsRowForRow(LaunchOp reader, LaunchOp writer) {
    Link &from = *getLink(writer), &to = *getLink(reader);
    const Contraction &c = *to.contraction;
    Dim pitch = getSizeAt(writer, from.columns, shapes);
    Dim last = c.a.memory.offset;
    for (const Loop &loop : c.wholeK) {
      if (!Dim(0).isAtMost(c.a.memory.strides[loop.position]))
        return false;
      last = last + c.a.memory.strides[loop.position] * (loop.size - 1);
    }
    return pitch.isConstant() && !getPad(from) && !c.isDepthwise() &&
           (last + 1).isAtMost(pitch) &&
           goesRowByRow(c.a.memory, c.wholeRows, pitch) &&
           getSizeAt(reader, to.rows, shapes) ==
               getSizeAt(writer, from.rows, shapes);
  }

  /// Finds a band that fits the cache beside the weights, and leaves tasks for
  /// many threads, if there is one.
  LogicalResult chooseBand(LaunchedChain &chain) {
    constexpr int64_t kFewestTasks = 16, kWantedTasks = 64, kFewestRows = 48;
    Link &lead = *chain.links[chain.getLead()];
    auto measure = [&](const Dim &size) {
      return getLeast(getSizeAt(chain.launches[chain.getLead()], size, shapes));
    };
    int64_t lineRows = std::max<int64_t>(measure(lead.lineRows), 1);
    int64_t lines = std::max<int64_t>(measure(lead.rows) / lineRows, 1);
    int64_t room = cacheBytes, lineBytes = 1;
    for (auto [link, launch] : llvm::zip_equal(chain.links, chain.launches)) {
      room -= 2 * link->weightBytes;
      if (link != chain.links.back() || launch != chain.launches.back())
        lineBytes += countBytes(launch->getResult(0)) / lines;
    }
    if (chain.usesWindow)
      room -= (lead.window->span - lead.window->stride) * lineBytes /
              lead.window->stride;
    int64_t fewest = llvm::divideCeilSigned(kFewestRows, lineRows);
    int64_t most = std::min(room / lineBytes / 2, lines / kFewestTasks);
    if (most < fewest)
      return failure();
    int64_t band = std::clamp(lines / kWantedTasks, fewest, most);
    // Equal bands have a static number of rows.
    int64_t height = lead.window ? measure(lead.analysis.getDim(
                                       lead.contraction->op->getResult(0), 1))
                                 : lines;
    chain.band = std::min(band, std::max<int64_t>(height, 1));
    for (int64_t equal = std::max(fewest, band / 2 + 1); equal <= band; ++equal)
      if (height % equal == 0)
        chain.band = equal;
    chain.heldBands = std::max<int64_t>(room / lineBytes / chain.band, 1);
    return success();
  }

  /// Adds `reader` to the chain of the launch before it, if that pays.
  void join(LaunchOp reader, bool throughWindow) {
    LaunchOp writer =
        owners.contains(reader) ? nullptr : findWriter(reader, throughWindow);
    if (!writer ||
        !(throughWindow ? !owners.contains(writer) && slidesOver(reader, writer)
                        : readsRowForRow(reader, writer)))
      return;
    size_t index = owners.lookup_or(writer, chains.size());
    LaunchedChain chain =
        index < chains.size()
            ? chains[index]
            : LaunchedChain{{{getLink(writer)}, throughWindow}, {writer}};
    chain.links.push_back(getLink(reader));
    chain.launches.push_back(reader);
    if (failed(chooseBand(chain)))
      return;
    chains.resize(std::max(chains.size(), index + 1));
    chains[index] = chain;
    owners[writer] = owners[reader] = index;
  }

  //===--------------------------------------------------------------------===//
  // Launches
  //===--------------------------------------------------------------------===//

  struct Built {
    func::FuncOp function;
    Dim tasks;
  };

  const Built &getKernel(const LaunchedChain &chain, TypeRange operands) {
    Built &built = functions[{{chain.links.begin(), chain.links.end()},
                              chain.usesWindow,
                              chain.band,
                              chain.heldBands}];
    if (built.function)
      return built;
    func::FuncOp last = chain.links.back()->analysis.kernel;
    OpBuilder builder(last);
    SmallVector<Type> types(operands);
    llvm::append_range(types, last.getResultTypes());
    for (Type &type : types)
      if (auto tensor = dyn_cast<RankedTensorType>(type))
        type = getBufferType(tensor);
    types.push_back(builder.getIndexType());
    auto names = llvm::map_to_vector(chain.links, [](Link *link) {
      return link->analysis.kernel.getName();
    });
    built.function =
        func::FuncOp::create(last.getLoc(), llvm::join(names, "_then_"),
                             builder.getFunctionType(types, {}));
    tables.getSymbolTable(last->getParentOp())
        .insert(built.function, last->getIterator());
    built.function->setAttr(tile::kKernelAttr, builder.getUnitAttr());
    built.function->setAttr(kChainAttr, builder.getStrArrayAttr(names));
    builder.setInsertionPointToEnd(built.function.addEntryBlock());
    func::ReturnOp::create(builder, last.getLoc());
    built.tasks = buildChain(chain, built.function);
    eraseDeadOps(built.function);
    return built;
  }

  /// As `kiln-count-work` has it, without the tensors that stay in scratch.
  Shape addUpWork(const LaunchedChain &chain) {
    enum : uint8_t { Inputs = 3, Written };
    Shape total(Written + 1);
    for (LaunchOp launch : chain.launches) {
      Shape own = llvm::map_to_vector<4>(launch.getWork(), [&](Value count) {
        return shapes.getIndex(count);
      });
      if (own.size() != total.size())
        return {};
      own[Inputs] = Dim::max(own[Inputs] - std::exchange(total[Written], 0), 0);
      for (auto [sum, count] : llvm::zip_equal(total, own))
        sum = sum + count;
    }
    return total;
  }

  void replaceLaunches(const LaunchedChain &chain) {
    LaunchOp last = chain.launches.back();
    ImplicitLocOpBuilder b(last.getLoc(), last);
    b.setLoc(b.getFusedLoc(llvm::map_to_vector(
        chain.launches, [](LaunchOp launch) { return launch.getLoc(); })));
    auto materialize = [&](const Dim &size) {
      return size.materializeValue(b, b.getLoc());
    };
    SmallVector<Value> operands;
    for (size_t index : llvm::seq(chain.launches.size())) {
      LaunchOp launch = chain.launches[index];
      chained.insert(launch.getKernel().getLeafReference());
      for (auto [number, operand] : llvm::enumerate(launch.getArguments())) {
        if (!chain.isInner(index, number)) {
          operands.push_back(operand);
          continue;
        }
        for (auto [axis, size] : llvm::enumerate(shapes.getShape(operand)))
          if (getTensorType(operand).isDynamicDim(axis))
            operands.push_back(materialize(size));
      }
    }
    const Built &built = getKernel(chain, ValueRange(operands).getTypes());
    LaunchOp lead = chain.launches[chain.getLead()];
    auto whole = LaunchOp::create(
        b, last.getResultTypes(), getKernelSymbol(built.function), operands,
        last.getSizes(), materialize(getSizeAt(lead, built.tasks, shapes)),
        Value(), llvm::map_to_vector(addUpWork(chain), materialize));
    whole->setAttr(ScheduleAttr::kName,
                   getSchedule(chain.links.back()->analysis.kernel));

    IRRewriter rewriter(module.getContext(), &shapes);
    rewriter.replaceOp(last, whole);
    for (LaunchOp launch :
         llvm::reverse(ArrayRef(chain.launches).drop_back())) {
      if (!launch->use_empty())
        rewriter.eraseOp(*launch->user_begin());
      rewriter.eraseOp(launch);
    }
  }

  ModuleOp module;
  GetTiling getTiling;
  int64_t cacheBytes;
  ShapeAnalysis shapes;
  SymbolTableCollection tables;
  DenseMap<StringAttr, func::FuncOp> kernels;
  DenseMap<Operation *, std::unique_ptr<Link>> links;
  SmallVector<LaunchedChain, 0> chains;
  /// The chain of each launch that is in one.
  DenseMap<Operation *, size_t> owners;
  std::map<std::tuple<std::vector<Link *>, bool, int64_t, int64_t>, Built>
      functions;
  llvm::SetVector<StringAttr> chained;
};
} // namespace

void chainKernels(ModuleOp module, GetTiling getTiling, int64_t cacheBytes) {
  Chainer(module, getTiling, cacheBytes).run();
}

} // namespace kiln::codegen
