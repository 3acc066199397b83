// Moves each group of ops into a kernel and launches that in its place. Kernels
// that turn out equal, as a model's layers do, are kept once.

#include "Fusion.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Dialect/Rounding.h"
#include "kiln/Dialect/Schedule.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

#include <unordered_map>

namespace kiln {
#define GEN_PASS_DEF_FUSEPASS
#include "kiln/Graph/Passes.h.inc"

/// Takes each tensor.dim from the symbols, so that it keeps no tensor alive.
static void resolveDims(func::FuncOp function) {
  ShapeAnalysis shapes;
  IRRewriter rewriter(function.getContext(), &shapes);
  function.walk([&](tensor::DimOp dim) {
    if (isa<BlockArgument>(dim.getSource()) || !dim.getConstantIndex())
      return;
    rewriter.setInsertionPoint(dim);
    rewriter.replaceOp(dim, shapes.getIndex(dim.getResult())
                                .materializeValue(rewriter, dim.getLoc()));
  });
}

/// Has a kernel fill in each large splat that a launch starts from. As a weight
/// it would be spelled out in the artifact, and copied in each run.
static void computeUpdatedSplats(LaunchOp launch) {
  constexpr int64_t kMaxCopiedElements = 1024;
  OpBuilder builder(launch);
  for (OpOperand &use : launch->getOpOperands()) {
    auto cast = use.get().getDefiningOp<tensor::CastOp>();
    SplatElementsAttr splat;
    if (!isUpdatedByLaunch(use) ||
        !matchPattern(cast ? cast.getSource() : use.get(),
                      m_Constant(&splat)) ||
        splat.size() <= kMaxCopiedElements)
      continue;
    Location loc = launch.getLoc();
    Value element = ConstantOp::create(
        builder, loc,
        splat.resizeSplat(RankedTensorType::get({}, splat.getElementType())));
    Value filled = BroadcastOp::create(builder, loc, element, ValueRange(),
                                       splat.getType().getShape());
    use.set(cast ? tensor::CastOp::create(builder, loc, cast.getType(), filled)
                 : filled);
  }
}

/// The graph passes may have erased the last launch of a model's own kernel.
static void eraseUnlaunchedKernels(ModuleOp module) {
  DenseSet<StringAttr> launched;
  module.walk([&](LaunchOp launch) {
    launched.insert(launch.getKernel().getLeafReference());
  });
  for (func::FuncOp kernel : getKernels(module))
    if (kernel.getNumResults() == 0 && !launched.contains(kernel.getNameAttr()))
      kernel.erase();
}

/// Whether a kernel computes `value` itself, rather than take it as an
/// argument.
static bool isCopiedIntoKernel(Value value, Operation *user) {
  if (isa<RankedTensorType>(value.getType()))
    return isPointwise(user) && getSplatValue(value);
  Operation *op = value.getDefiningOp();
  return op && op->getNumRegions() == 0 &&
         (!value.getType().isIndex() || isa<arith::ConstantOp>(op));
}

/// Such as `conv_add_relu`.
static std::string getKernelName(const FusionGroup &group) {
  llvm::SetVector<StringRef> words;
  for (Operation *op : group.ops)
    if (isAnchor(op))
      words.insert(op->getName().stripDialect());
  for (Operation *op : group.ops)
    if (words.size() < 4 && (op == group.ops.back() || isPointwise(op) ||
                             isa<GatherOp, ConcatOp>(op)))
      words.insert(op->getName().stripDialect());
  return llvm::join(words, "_");
}

namespace {
/// A group's ops, cloned into a function that belongs to no module yet.
class Outliner {
public:
  Outliner(const FusionGroup &group, Location loc)
      : builder(loc.getContext()),
        kernel(func::FuncOp::create(loc, getKernelName(group),
                                    builder.getFunctionType({}, {}))) {
    builder.setInsertionPointToStart(kernel->addEntryBlock());
    for (Operation *op : group.ops)
      clone(op);
    auto results = llvm::map_to_vector(
        group.results, [&](Value result) { return mapping.lookup(result); });
    func::ReturnOp::create(builder, loc, results);
    kernel->setType(builder.getFunctionType(ValueRange(arguments).getTypes(),
                                            ValueRange(results).getTypes()));
  }

  OpBuilder builder;
  OwningOpRef<func::FuncOp> kernel;
  SmallVector<Value> arguments;

private:
  void clone(Operation *op) {
    llvm::SetVector<Value> inputs(op->operand_begin(), op->operand_end());
    getUsedValuesDefinedAbove(op->getRegions(), inputs);
    for (Value input : inputs) {
      if (mapping.contains(input))
        continue;
      if (isCopiedIntoKernel(input, op)) {
        clone(input.getDefiningOp());
        continue;
      }
      arguments.push_back(input);
      mapping.map(input, builder.getBlock()->addArgument(input.getType(),
                                                         input.getLoc()));
    }
    Operation *copy = builder.clone(*op, mapping);
    for (StringRef name : {ScheduleAttr::kName, kFullPrecisionAttr})
      if (Attribute value = copy->removeAttr(name))
        (*kernel)->setAttr(name, value);
  }

  IRMapping mapping;
};

/// The nested module of kernels, which holds each distinct one once.
class KernelTable {
public:
  explicit KernelTable(ModuleOp module) : symbols(getOrCreateModule(module)) {}

  SymbolRefAttr intern(OwningOpRef<func::FuncOp> kernel) {
    SmallVector<func::FuncOp, 1> &similar = byHash[hash(*kernel)];
    auto *equal = llvm::find_if(similar, [&](func::FuncOp other) {
      return other.getFunctionType() == kernel->getFunctionType() &&
             other.getArgAttrsAttr() == kernel->getArgAttrsAttr() &&
             other->getDiscardableAttrDictionary() ==
                 (*kernel)->getDiscardableAttrDictionary() &&
             OperationEquivalence::isRegionEquivalentTo(
                 &other.getBody(), &kernel->getBody(),
                 OperationEquivalence::IgnoreLocations);
    });
    if (equal == similar.end()) {
      equal = &similar.emplace_back(kernel.release());
      if (unsigned uses = nameUses[equal->getName()]++)
        equal->setName((equal->getName() + "_" + Twine(uses)).str());
      symbols.insert(*equal);
    }
    return getKernelSymbol(*equal);
  }

private:
  static ModuleOp getOrCreateModule(ModuleOp parent) {
    if (auto kernels = parent.lookupSymbol<ModuleOp>(kKernelsModule))
      return kernels;
    auto builder = OpBuilder::atBlockEnd(parent.getBody());
    return ModuleOp::create(builder, parent.getLoc(), kKernelsModule);
  }

  static size_t hash(func::FuncOp kernel) {
    llvm::hash_code code = hash_value(kernel.getFunctionType());
    for (Operation &op : kernel.getOps())
      code = llvm::hash_combine(code, op.getName(), op.hashProperties());
    return code;
  }

  SymbolTable symbols;
  std::unordered_map<size_t, SmallVector<func::FuncOp, 1>> byHash;
  llvm::StringMap<unsigned> nameUses;
};
} // namespace

/// Tells the kernel which of its dynamic sizes are provably equal.
static void nameEqualDims(func::FuncOp kernel, ValueRange arguments,
                          ShapeAnalysis &shapes) {
  Builder builder(kernel.getContext());
  Shape seen;
  for (auto [index, argument] : llvm::enumerate(arguments)) {
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    if (!type || type.hasStaticShape())
      continue;
    SmallVector<Attribute> names(type.getRank(), builder.getStringAttr(""));
    for (auto [axis, size] : llvm::enumerate(shapes.getShape(argument))) {
      if (!type.isDynamicDim(axis))
        continue;
      if (!llvm::is_contained(seen, size))
        seen.push_back(size);
      names[axis] = builder.getStringAttr(
          "d" + Twine(llvm::find(seen, size) - seen.begin()));
    }
    kernel.setArgAttr(index, kDimsAttr, builder.getArrayAttr(names));
  }
}

static void replaceWithLaunch(const FusionGroup &group, KernelTable &kernels,
                              ShapeAnalysis &shapes) {
  Operation *root = group.ops.back();
  OpBuilder builder(root);
  Location loc = builder.getFusedLoc(
      llvm::map_to_vector(group.ops, std::mem_fn(&Operation::getLoc)));

  SmallVector<Value> sizes;
  for (Value result : group.results)
    for (auto [axis, size] : llvm::enumerate(shapes.getShape(result)))
      if (getTensorType(result).isDynamicDim(axis))
        sizes.push_back(size.materializeValue(builder, loc));

  Outliner outliner(group, loc);
  nameEqualDims(*outliner.kernel, outliner.arguments, shapes);
  auto launch = LaunchOp::create(
      builder, loc, ValueRange(group.results).getTypes(),
      kernels.intern(std::move(outliner.kernel)), outliner.arguments, sizes);
  launch.setUpdates(isa<CacheWriteOp>(root));
  for (auto [old, result] : llvm::zip_equal(group.results, launch.getResults()))
    Value(old).replaceAllUsesWith(result);
}

namespace {
struct FusePass : impl::FusePassBase<FusePass> {
  using Base::Base;

  void runOnOperation() override {
    if (Operation *taken = getOperation().lookupSymbol(kKernelsModule);
        taken && !isa<ModuleOp>(taken)) {
      taken->emitError("the name @") << kKernelsModule << " is reserved";
      return signalPassFailure();
    }
    SmallVector<func::FuncOp> entries = getEntryPoints(getOperation());
    KernelTable kernels(getOperation());
    for (func::FuncOp entry : entries) {
      resolveDims(entry);
      if (fuse) {
        entry.walk(computeUpdatedSplats);
        extractPadding(entry);
        resolveDims(entry);
      }
      eraseDeadOps(entry);
      ShapeAnalysis shapes;
      for (Block *block : getProgramBlocks(entry))
        for (const FusionGroup &group : findFusionGroups(*block, fuse))
          replaceWithLaunch(group, kernels, shapes);
      eraseDeadOps(entry);
    }
    passTypicalSizesToKernels(getOperation());
    eraseUnlaunchedKernels(getOperation());
  }
};
} // namespace

} // namespace kiln
