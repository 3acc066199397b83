// Finds the sizes and strides of a kernel's loops, and sees it as an attention
// or as a map.

#include "kiln/Linalg/Analysis.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Linalg/Footprint.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

Dim getTripCount(ArrayRef<Loop> loops) {
  Dim count = 1;
  for (const Loop &loop : loops)
    count = count * loop.size;
  return count;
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

bool isLongChain(Operation *op) {
  using namespace math;
  return isa<math::ExpOp, ExpM1Op, math::LogOp, Log1pOp, math::ErfOp, ErfcOp,
             math::TanhOp, SinhOp, CoshOp, AsinhOp, AcoshOp, AtanhOp, SinOp,
             CosOp, TanOp, AsinOp, AcosOp, AtanOp, Atan2Op, PowFOp>(op);
}

bool KernelAnalysis::hasLongChain() {
  return kernel
      .walk([](Operation *op) {
        return isLongChain(op) ? WalkResult::interrupt()
                               : WalkResult::advance();
      })
      .wasInterrupted();
}

/// Fusion only gives a kernel results whose dynamic sizes are equal too.
static bool haveOneShape(Value lhs, Value rhs) {
  return getTensorType(lhs).getShape() == getTensorType(rhs).getShape();
}

std::optional<SmallVector<Access, 1>>
KernelAnalysis::followEpilogue(const Access &anchor) {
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
  if (!reached.contains(results[0]) ||
      llvm::any_of(reached, [](const auto &entry) {
        return llvm::any_of(entry.first.getUsers(),
                            llvm::IsaPred<tensor::ExtractOp>);
      }))
    return std::nullopt;
  SmallVector<Access, 1> accesses;
  for (Value result : results) {
    if (!haveOneShape(result, results[0]))
      return std::nullopt;
    accesses.push_back(
        {result, reached.lookup_or(result, reached[results[0]])});
  }
  return accesses;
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
  auto results = followEpilogue({op, loops});
  if (!query || !key || !value || !results)
    return std::nullopt;
  return Attention{op, *results, *query, *key, *value};
}

/// Reports the first op that `TileEmitter` has no rule for.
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
    else if (haveOneShape(result, results[0]))
      indices = identity;
    if (!std::is_permutation(indices.begin(), indices.end(), identity.begin(),
                             identity.end()))
      return emitError(result.getLoc(), "the results of a linalg op must span "
                                        "the same loops; compile with -O0");
    nest.results.push_back({result, indices});
  }

  Footprint footprint(*this, nest.numLoops);
  for (auto [index, result] : llvm::enumerate(nest.results))
    footprint.traceResult(result, index);
  Loops loops;
  for (auto [position, size] : llvm::enumerate(sizes))
    loops.push_back({static_cast<unsigned>(position), size});
  loops = footprint.merge(loops);

  // The lanes go to a reduction if it, and not the last loop, is contiguous.
  if (!loops.empty() &&
      llvm::none_of(footprint.memory, [&](const StridedAccess &access) {
        const Dim &stride = access.strides[loops.back().position];
        return access.strides[nest.numLoops] == 1 && !stride.isAtMost(4);
      }))
    nest.columns = loops.pop_back_val();

  bool hasReduction = false;
  for (auto op : kernel.getOps<linalg::GenericOp>()) {
    Dim repeats = 1;
    for (auto [size, iterator] :
         llvm::zip_equal(getLoopSizes(op), op.getIteratorTypesArray()))
      if (iterator == utils::IteratorType::reduction) {
        hasReduction = true;
        repeats = repeats * size;
      }
    nest.work +=
        getPlannedSize(repeats) * std::ssize(op.getBody()->getOperations());
  }
  auto isInner = [&](unsigned loop) {
    return hasReduction && !footprint.feedsReduction[loop];
  };
  for (const Loop &loop : loops)
    (isInner(loop.position) ? nest.inner : nest.rows).push_back(loop);
  nest.columnsAreInner = nest.columns && isInner(nest.columns->position);
  nest.reducesInLanes = hasReduction && nest.columns && !nest.columnsAreInner;
  Loop *across = llvm::find_if(nest.rows, [&](const Loop &loop) {
    return nest.columns &&
           llvm::any_of(footprint.memory, [&](const StridedAccess &access) {
             return access.strides[loop.position] == 1 &&
                    !access.strides[nest.columns->position].isAtMost(1);
           });
  });
  nest.transposes = across != nest.rows.end() &&
                    (!hasReduction || across == &nest.rows.back());
  if (nest.transposes)
    std::rotate(across, across + 1, nest.rows.end());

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

} // namespace kiln::codegen
