// Finds the loops of a kernel, and which kind of nest they form.

#include "Analysis.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/SmallBitVector.h"

namespace kiln::loops {

/// Stands for a dynamic size when work is estimated.
constexpr int64_t kTypicalSize = 64;

Dim getTripCount(ArrayRef<Loop> loops) {
  Dim count = 1;
  for (const Loop &loop : loops)
    count = count * loop.size;
  return count;
}

Type Contraction::getAccumulatorType() const {
  return getElementTypeOrSelf(op->getResult(0));
}

/// Whether some scale or zero point changes along `loop`.
static bool changesParameters(const Contraction &c, const Loop &loop) {
  return llvm::any_of(std::array{&c.a.scale, &c.a.zero, &c.b.scale, &c.b.zero},
                      [&](const std::optional<Reading> *parameter) {
                        return *parameter &&
                               (*parameter)->memory.strides[loop.position] != 0;
                      });
}

ArrayRef<Loop> Contraction::getGroups() const {
  return ArrayRef(depth).take_while(
      [&](const Loop &loop) { return changesParameters(*this, loop); });
}

bool Contraction::canStage(int64_t length) const {
  return !isDepthwise() && !depth.empty() &&
         getTripCount(depth).getConstant().value_or(0) > 0 &&
         depth.back().size.getStaticSize() % length == 0;
}

Type Attention::getAccumulatorType() const {
  Type type = getElementTypeOrSelf(op->getResult(0));
  return type.isF64() ? type : Float32Type::get(type.getContext());
}

Shape KernelAnalysis::getStrides(Value tensor) {
  Shape strides = getShape(tensor);
  Dim stride = 1;
  for (Dim &size : llvm::reverse(strides))
    stride = stride * std::exchange(size, stride);
  return strides;
}

Shape KernelAnalysis::getLoopSizes(linalg::GenericOp op) {
  SmallVector<std::optional<Dim>> sizes(op.getNumLoops());
  for (OpOperand &operand : op->getOpOperands()) {
    if (!isa<ShapedType>(operand.get().getType()))
      continue;
    for (auto [index, size] :
         llvm::zip_equal(op.getMatchingIndexingMap(&operand).getResults(),
                         getShape(operand.get())))
      if (auto loop = dyn_cast<AffineDimExpr>(index))
        if (auto &known = sizes[loop.getPosition()];
            !known || size.isConstant())
          known = size;
  }
  return llvm::map_to_vector<4>(sizes, [](auto &size) { return *size; });
}

std::optional<StridedAccess> KernelAnalysis::getStrided(const Access &access,
                                                        unsigned numLoops) {
  StridedAccess address{access.tensor, 0, Shape(numLoops)};
  for (auto [index, stride] :
       llvm::zip_equal(access.indices, getStrides(access.tensor)))
    if (!accumulate(index, stride, address))
      return std::nullopt;
  return address;
}

SmallVector<Value> KernelAnalysis::getComputedResults() {
  return llvm::map_to_vector(kernel.front().getTerminator()->getOperands(),
                             [](Value result) {
                               auto pad = result.getDefiningOp<tensor::PadOp>();
                               return pad ? pad.getSource() : result;
                             });
}

bool KernelAnalysis::hasLongChain() {
  return kernel
      .walk([](Operation *op) {
        return isa<math::ExpOp, math::LogOp, math::Log1pOp, math::ErfOp,
                   math::ErfcOp, math::TanhOp>(op)
                   ? WalkResult::interrupt()
                   : WalkResult::advance();
      })
      .wasInterrupted();
}

//===----------------------------------------------------------------------===//
// Footprints
//===----------------------------------------------------------------------===//

/// What evaluating some elements touches. Dimension `numLoops` of an index
/// stands for the innermost loop of whichever reduction is being evaluated, and
/// the one after it for the reduction's other loops.
struct KernelAnalysis::Footprint {
  explicit Footprint(unsigned numLoops, Value given = {})
      : numLoops(numLoops), given(given), indexed(numLoops),
        feedsReduction(numLoops) {}

  void markLoops(ArrayRef<AffineExpr> indices, llvm::SmallBitVector &loops) {
    for (unsigned loop : llvm::seq(numLoops))
      if (dependsOn(indices, loop))
        loops.set(loop);
  }

  unsigned numLoops;
  /// A tensor whose element is at hand, and needs no evaluation.
  Value given;
  SmallVector<StridedAccess, 0> memory;
  /// Loops whose value matters for more than a linear address.
  llvm::SmallBitVector indexed;
  llvm::SmallBitVector feedsReduction;
  /// The elements of computed tensors, each after those that it needs.
  SmallVector<Access> computed;
};

void KernelAnalysis::trace(const Access &viewed, Footprint &footprint) {
  Access access = skipViews(viewed);
  if (access.tensor == footprint.given ||
      llvm::is_contained(footprint.computed, access))
    return;
  if (isa<BlockArgument>(access.tensor))
    if (auto strided = getStrided(access, footprint.numLoops + 2))
      return footprint.memory.push_back(*strided);
  auto op = access.tensor.getDefiningOp<linalg::GenericOp>();
  if (!op) {
    if (!isa_and_present<tensor::EmptyOp, linalg::FillOp>(
            access.tensor.getDefiningOp()))
      footprint.markLoops(access.indices, footprint.indexed);
    return;
  }

  MLIRContext *context = op.getContext();
  AffineExpr open = getAffineDimExpr(footprint.numLoops + 1, context);
  Indices loops =
      solve(op.getIndexingMapMatchingResult(cast<OpResult>(access.tensor)),
            access.indices, open);
  if (op.getNumReductionLoops() > 0) {
    footprint.markLoops(access.indices, footprint.feedsReduction);
    Shape sizes = getLoopSizes(op);
    for (size_t i : llvm::reverse(llvm::seq(loops.size())))
      if (loops[i] == open && sizes[i] != 1) {
        loops[i] = getAffineDimExpr(footprint.numLoops, context);
        break;
      }
  }
  op.walk([&](linalg::IndexOp index) {
    footprint.markLoops(loops[index.getDim()], footprint.indexed);
  });
  for (OpOperand &operand : op->getOpOperands())
    if (isa<ShapedType>(operand.get().getType()))
      trace({operand.get(), apply(op.getMatchingIndexingMap(&operand), loops)},
            footprint);
  footprint.computed.push_back(access);
}

/// Returns where the result is stored.
StridedAccess KernelAnalysis::traceResult(const Access &result, unsigned index,
                                          Footprint &footprint) {
  trace(result, footprint);
  Value stored = kernel.front().getTerminator()->getOperand(index);
  Indices indices = result.indices;
  if (auto pad = stored.getDefiningOp<tensor::PadOp>())
    for (auto [at, low] : llvm::zip_equal(indices, pad.getStaticLow()))
      at = at + low;
  return footprint.memory.emplace_back(
      *getStrided({stored, indices}, footprint.numLoops + 2));
}

/// Drops the loops of one iteration, and joins each to the next if it can.
Loops KernelAnalysis::merge(ArrayRef<Loop> loops, const Footprint &footprint) {
  Loops merged;
  for (Loop loop : loops) {
    if (loop.size == 1)
      continue;
    unsigned outer = merged.empty() ? 0 : merged.back().position;
    if (!merged.empty() && !footprint.indexed[outer] &&
        !footprint.indexed[loop.position] &&
        footprint.feedsReduction[outer] ==
            footprint.feedsReduction[loop.position] &&
        llvm::all_of(footprint.memory, [&](const StridedAccess &access) {
          return access.strides[outer] ==
                 access.strides[loop.position] * loop.size;
        }))
      loop.size = loop.size * merged.pop_back_val().size;
    merged.push_back(loop);
  }
  return merged;
}

/// The element of the kernel's result that each element of `anchor` becomes, if
/// the ops between them keep elements one to one.
std::optional<Access> KernelAnalysis::followEpilogue(const Access &anchor) {
  DenseMap<Value, Indices> reached{{anchor.tensor, anchor.indices}};
  AffineExpr zero = getAffineConstantExpr(0, kernel.getContext());
  for (Operation &op : kernel.getOps()) {
    if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op);
        collapse && reached.contains(collapse.getSrc())) {
      Indices from = reached[collapse.getSrc()], to;
      for (ArrayRef<int64_t> group : collapse.getReassociationIndices()) {
        AffineExpr index = from[group.front()];
        for (int64_t axis : group.drop_front())
          index = index * collapse.getSrcType().getDimSize(axis) + from[axis];
        to.push_back(index);
      }
      reached[collapse] = to;
    }
    auto generic = dyn_cast<linalg::GenericOp>(op);
    if (!generic)
      continue;
    for (OpOperand &operand : generic->getOpOperands()) {
      if (!reached.contains(operand.get()))
        continue;
      AffineMap map = generic.getMatchingIndexingMap(&operand);
      if (!map.isPermutation() || generic.getNumResults() != 1 ||
          !generic.getIndexingMapsArray().back().isIdentity())
        return std::nullopt;
      Indices loops = solve(map, reached[operand.get()], zero);
      if (reached.try_emplace(op.getResult(0), loops).first->second != loops)
        return std::nullopt;
    }
  }
  SmallVector<Value> results = getComputedResults();
  if (results.size() != 1 || !reached.contains(results[0]) ||
      llvm::any_of(reached, [](const auto &entry) {
        return llvm::any_of(entry.first.getUsers(),
                            llvm::IsaPred<tensor::ExtractOp>);
      }))
    return std::nullopt;
  return Access{results[0], reached[results[0]]};
}

//===----------------------------------------------------------------------===//
// Kinds of kernel
//===----------------------------------------------------------------------===//

/// The panel width if `indices` is (..., n floordiv width, ..., n mod width).
static int64_t getPanelWidth(ArrayRef<AffineExpr> indices) {
  if (indices.empty() || indices.back().getKind() != AffineExprKind::Mod)
    return 0;
  auto lane = cast<AffineBinaryOpExpr>(indices.back());
  auto width = dyn_cast<AffineConstantExpr>(lane.getRHS());
  return width && llvm::is_contained(indices, lane.getLHS().floorDiv(width))
             ? width.getValue()
             : 0;
}

/// Whether `index` goes through `depth` once for each value of a `parallel`
/// loop, with no overlap between them.
static bool isSliced(AffineExpr index, const Loop &depth,
                     ArrayRef<Loop> parallel, size_t numLoops) {
  StridedAccess steps{nullptr, 0, Shape(numLoops)};
  return accumulate(index, 1, steps) &&
         llvm::count(steps.strides, 0) + 2 == std::ssize(steps.strides) &&
         llvm::any_of(parallel, [&](const Loop &loop) {
           return steps.strides[loop.position] ==
                  steps.strides[depth.position] * depth.size;
         });
}

/// The product that `op` sums, if that is all it does.
static Operation *matchProduct(linalg::GenericOp op) {
  Operation *sum = getCombiner(op);
  if (!isa_and_present<arith::AddFOp, arith::AddIOp>(sum) ||
      !op.getIndexingMapsArray().back().isProjectedPermutation() ||
      sum->getResultTypes()[0] != getElementTypeOrSelf(op.getResult(0)) ||
      getElementTypeOrSelf(op.getResult(0)).isInteger(1))
    return nullptr;
  for (Value term : sum->getOperands())
    if (isa_and_present<arith::MulFOp, arith::MulIOp>(term.getDefiningOp()))
      return term.getDefiningOp();
  return nullptr;
}

/// The parameters of `a` must be the same for all columns, and those of `b` for
/// all rows.
LogicalResult KernelAnalysis::locateParameters(Contraction &match,
                                               Footprint &footprint) {
  auto locate = [&](std::optional<Reading> &parameter, ArrayRef<Loop> fixed) {
    if (!parameter)
      return true;
    auto memory = getStrided(parameter->source, footprint.numLoops);
    if (!memory || !getElementTypeOrSelf(match.b.source.tensor).isInteger(8))
      return false;
    footprint.memory.push_back(parameter->memory = *memory);
    return llvm::all_of(fixed, [&](const Loop &loop) {
      return memory->strides[loop.position] == 0;
    });
  };
  return success(locate(match.a.scale, match.columns) &&
                 locate(match.a.zero, match.columns) &&
                 locate(match.b.scale, match.wholeRows) &&
                 locate(match.b.zero, match.wholeRows));
}

std::optional<Contraction> KernelAnalysis::matchContraction() {
  auto reductions = llvm::filter_to_vector(
      kernel.getOps<linalg::GenericOp>(),
      [](linalg::GenericOp op) { return op.getNumReductionLoops() > 0; });
  Operation *product =
      reductions.size() == 1 ? matchProduct(reductions[0]) : nullptr;
  if (!product)
    return std::nullopt;
  Contraction match;
  linalg::GenericOp op = match.op = reductions[0];
  OpOperand *inputOfA = matchFactor(op, product->getOperand(0), match.a);
  OpOperand *inputOfB = matchFactor(op, product->getOperand(1), match.b);
  AffineMap resultMap = op.getIndexingMapsArray().back();
  Access sums{op.getResult(0), Indices(resultMap.getResults())};
  std::optional<Access> result = followEpilogue(sums);
  if (!inputOfA || !inputOfB || inputOfA == inputOfB || !result)
    return std::nullopt;
  match.result = *result;
  auto fill = op.getDpsInits()[0].getDefiningOp<linalg::FillOp>();
  match.startsAtZero = fill && (matchPattern(fill.value(), m_AnyZeroFloat()) ||
                                matchPattern(fill.value(), m_Zero()));

  Shape sizes = getLoopSizes(op);
  Loops parallel, depth;
  for (unsigned i : llvm::seq(resultMap.getNumResults()))
    if (unsigned loop = resultMap.getDimPosition(i); sizes[loop] != 1)
      parallel.push_back({loop, sizes[loop]});
  for (unsigned loop : llvm::seq(op.getNumLoops()))
    if (!resultMap.isFunctionOfDim(loop))
      depth.push_back({loop, sizes[loop]});
  if (parallel.empty())
    return std::nullopt;
  match.columns = parallel.pop_back_val();
  unsigned column = match.columns.position;
  if (!dependsOn(match.b.source.indices, column)) {
    std::swap(match.a, match.b);
    std::swap(inputOfA, inputOfB);
  }
  match.operandOfB = inputOfB->getOperandNumber();

  // A packed operand is as linear as any other at the start of each panel.
  Access b = match.b.source;
  match.panelWidth = getPanelWidth(b.indices);
  AffineExpr n = getAffineDimExpr(column, op.getContext());
  if (match.panelWidth) {
    llvm::replace(b.indices, n.floorDiv(match.panelWidth), n);
    llvm::replace(b.indices, n % match.panelWidth, n * 0);
  }
  auto memoryOfA = getStrided(match.a.source, op.getNumLoops());
  auto memoryOfB = getStrided(b, op.getNumLoops());
  if (!memoryOfA || !memoryOfB)
    return std::nullopt;
  match.a.memory = *memoryOfA;
  match.b.memory = *memoryOfB;
  if (Dim &stride = match.b.memory.strides[column]; match.panelWidth)
    stride = Dim::floorDiv(stride, match.panelWidth);
  // Packing the image of a convolution would copy it once for each tap.
  auto countLoops = [&](AffineExpr index) {
    return llvm::count_if(llvm::seq(op.getNumLoops()), [&](unsigned loop) {
      return index.isFunctionOfDim(loop) && sizes[loop] != 1;
    });
  };
  auto isWindow = [&](AffineExpr index) {
    return countLoops(index) > 1 && llvm::any_of(depth, [&](const Loop &loop) {
             return index.isFunctionOfDim(loop.position) &&
                    !isSliced(index, loop, parallel, sizes.size());
           });
  };
  if (llvm::any_of(b.indices, isWindow) ||
      (match.isDepthwise() && match.a.memory.strides[column] != 1))
    return std::nullopt;

  Footprint footprint(op.getNumLoops(), op.getResult(0));
  trace({op.getDpsInits()[0], sums.indices}, footprint);
  match.destination = traceResult(match.result, 0, footprint);
  Loops batch, rows;
  for (const Loop &loop : parallel)
    (dependsOn(b.indices, loop.position) ? batch : rows).push_back(loop);
  for (const StridedAccess &read : ArrayRef(footprint.memory).drop_back())
    if (read.strides[column] == 1 && !rows.empty() &&
        read.strides[rows.back().position] != 0)
      match.residuals.push_back(read);
  footprint.memory.append({match.a.memory, match.b.memory});
  match.batch = batch;
  match.wholeRows = rows;
  if (failed(locateParameters(match, footprint)))
    return std::nullopt;
  match.rows = merge(rows, footprint);

  // The depth is walked in the order in which `a` lies in memory.
  auto getAxis = [&](const Loop &loop) {
    return llvm::find_if(match.a.source.indices, [&](AffineExpr index) {
      return index.isFunctionOfDim(loop.position);
    });
  };
  llvm::sort(depth, [&](const Loop &lhs, const Loop &rhs) {
    return std::pair(getAxis(lhs), lhs.position) <
           std::pair(getAxis(rhs), rhs.position);
  });
  match.wholeDepth = depth;
  match.depth = merge(depth, footprint);
  if (llvm::any_of(
          ArrayRef(match.depth).drop_front(match.getGroups().size()),
          [&](const Loop &loop) { return changesParameters(match, loop); }))
    return std::nullopt;
  return match;
}

std::optional<Attention> KernelAnalysis::matchAttention() {
  auto ops = kernel.getOps<AttentionOp>();
  if (!llvm::hasSingleElement(ops))
    return std::nullopt;
  AttentionOp op = *ops.begin();
  Indices loops = getLoopIndices(op.getContext(), 4);
  auto locate = [&](Value operand) {
    Access access = skipViews({operand, loops});
    return isa<BlockArgument>(access.tensor) ? getStrided(access, loops.size())
                                             : std::nullopt;
  };
  auto query = locate(op.getQuery()), key = locate(op.getKey()),
       value = locate(op.getValue());
  std::optional<Access> result = followEpilogue({op, loops});
  if (!query || !key || !value || !result)
    return std::nullopt;
  return Attention{op, *result, *query, *key, *value};
}

/// Reports the first op that the element emitter has no rule for.
static LogicalResult checkEvaluable(func::FuncOp kernel) {
  WalkResult walk = kernel.getBody().walk([](Operation *op) -> WalkResult {
    if (auto generic = dyn_cast<linalg::GenericOp>(op)) {
      for (OpOperand &init : generic.getDpsInitsMutable())
        if (!generic.getMatchingIndexingMap(&init).isProjectedPermutation(
                /*allowZeroInResults=*/true))
          return op->emitError("the results of a linalg op must be indexed by "
                               "its loops alone; compile with -O0");
      return WalkResult::advance();
    }
    if (OpTrait::hasElementwiseMappableTraits(op) ||
        op->hasTrait<OpTrait::IsTerminator>() ||
        isa<arith::ConstantOp, linalg::FillOp, linalg::IndexOp, scf::IfOp,
            tensor::CollapseShapeOp, tensor::DimOp, tensor::EmptyOp,
            tensor::ExtractOp, tensor::PadOp, UnrealizedConversionCastOp>(op))
      return WalkResult::advance();
    return op->emitError() << op->getName()
                           << " cannot be vectorised here; compile with -O0";
  });
  return failure(walk.wasInterrupted());
}

FailureOr<MapNest> KernelAnalysis::matchMap() {
  if (failed(checkEvaluable(kernel)))
    return failure();
  SmallVector<Value> results = getComputedResults();
  Shape sizes = getShape(results[0]);
  MapNest nest;
  nest.numLoops = sizes.size();
  Indices identity = getLoopIndices(kernel.getContext(), nest.numLoops);
  nest.results.push_back({results[0], identity});
  for (Value result : ArrayRef(results).drop_front()) {
    auto op = result.getDefiningOp<linalg::GenericOp>();
    Indices indices;
    if (op && op == results[0].getDefiningOp())
      indices = apply(
          op.getIndexingMapMatchingResult(cast<OpResult>(result)),
          solve(op.getIndexingMapMatchingResult(cast<OpResult>(results[0])),
                identity, getAffineDimExpr(nest.numLoops, op.getContext())));
    if (!std::is_permutation(indices.begin(), indices.end(), identity.begin(),
                             identity.end()))
      return emitError(result.getLoc(), "the results of a linalg op must span "
                                        "the same loops; compile with -O0");
    nest.results.push_back({result, indices});
  }

  Footprint footprint(nest.numLoops);
  for (auto [index, result] : llvm::enumerate(nest.results))
    traceResult(result, index, footprint);
  Loops loops;
  for (auto [position, size] : llvm::enumerate(sizes))
    loops.push_back({static_cast<unsigned>(position), size});
  loops = merge(loops, footprint);

  // The lanes go to a reduction if it, and not the last loop, is contiguous.
  if (!loops.empty() &&
      llvm::none_of(footprint.memory, [&](const StridedAccess &access) {
        const Dim &stride = access.strides[loops.back().position];
        return access.strides[nest.numLoops] == 1 && !stride.isAtMost(4);
      }))
    nest.columns = loops.pop_back_val();

  bool hasReduction = false;
  for (auto op : kernel.getOps<linalg::GenericOp>()) {
    int64_t repeats = 1;
    for (auto [size, iterator] :
         llvm::zip_equal(getLoopSizes(op), op.getIteratorTypesArray()))
      if (iterator == utils::IteratorType::reduction) {
        hasReduction = true;
        repeats *= size.getConstant().value_or(kTypicalSize);
      }
    nest.work += repeats * std::ssize(op.getBody()->getOperations());
  }
  auto isInner = [&](unsigned loop) {
    return hasReduction && !footprint.feedsReduction[loop];
  };
  for (const Loop &loop : loops)
    (isInner(loop.position) ? nest.inner : nest.rows).push_back(loop);
  nest.columnsAreInner = nest.columns && isInner(nest.columns->position);
  nest.reducesInLanes = hasReduction && nest.columns && !nest.columnsAreInner;
  nest.transposes =
      nest.columns && !nest.rows.empty() &&
      llvm::any_of(footprint.memory, [&](const StridedAccess &access) {
        return access.strides[nest.rows.back().position] == 1 &&
               !access.strides[nest.columns->position].isAtMost(1);
      });

  Loops varying = nest.inner;
  if (nest.columnsAreInner)
    varying.push_back(*nest.columns);
  varying.append({{nest.numLoops, 0}, {nest.numLoops + 1, 0}});
  for (const Access &access : footprint.computed)
    if (hasReduction && llvm::none_of(varying, [&](const Loop &loop) {
          return dependsOn(access.indices, loop.position);
        }))
      nest.hoisted.push_back(access);
  return nest;
}

} // namespace kiln::loops
