// Sees a kernel as a contraction: finds its two factors, and which of its loops
// are the batch, the rows, the columns and K.

#include "kiln/Linalg/Analysis.h"
#include "kiln/Linalg/Footprint.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

Access Contraction::getInit() const {
  linalg::GenericOp generic = op;
  return {generic.getDpsInits()[0],
          Indices(generic.getIndexingMapsArray().back().getResults())};
}

/// Whether some scale or zero point changes along `loop`.
static bool changesParameters(const Product &c, const Loop &loop) {
  return llvm::any_of(std::array{&c.a.scale, &c.a.zero, &c.b.scale, &c.b.zero},
                      [&](const std::optional<Reading> *parameter) {
                        return *parameter &&
                               (*parameter)->memory.strides[loop.position] != 0;
                      });
}

ArrayRef<Loop> Product::getGroups() const {
  return ArrayRef(k).take_while(
      [&](const Loop &loop) { return changesParameters(*this, loop); });
}

bool Contraction::canStage(int64_t length) const {
  return !isDepthwise() && !k.empty() &&
         getTripCount(k).getConstant().value_or(0) > 0 &&
         k.back().size.getStaticSize() % length == 0;
}

//===----------------------------------------------------------------------===//
// Matching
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

/// Whether `index` goes through `k` once for each value of a `parallel`
/// loop, with no overlap between them.
static bool isSliced(AffineExpr index, const Loop &k, ArrayRef<Loop> parallel,
                     size_t numLoops) {
  StridedAccess steps{nullptr, 0, Shape(numLoops)};
  return accumulate(index, 1, steps) &&
         llvm::count(steps.strides, 0) + 2 == std::ssize(steps.strides) &&
         llvm::any_of(parallel, [&](const Loop &loop) {
           return steps.strides[loop.position] ==
                  steps.strides[k.position] * k.size;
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

/// Whether one of `indices` slides over its dimension, as those of a
/// convolution's image do.
static bool hasWindow(ArrayRef<AffineExpr> indices, ArrayRef<Loop> parallel,
                      ArrayRef<Loop> k, ArrayRef<Dim> sizes) {
  return llvm::any_of(indices, [&](AffineExpr index) {
    auto moves = [&](size_t loop) {
      return index.isFunctionOfDim(loop) && sizes[loop] != 1;
    };
    return llvm::count_if(llvm::seq(sizes.size()), moves) > 1 &&
           llvm::any_of(k, [&](const Loop &loop) {
             return index.isFunctionOfDim(loop.position) &&
                    !isSliced(index, loop, parallel, sizes.size());
           });
  });
}

/// Replaces `(column floordiv width) * width` in the last index of `a` by the
/// column, and returns that width, or 1.
static int64_t ungroup(Access &a, AffineExpr column) {
  int64_t width = 1;
  if (a.indices.empty())
    return width;
  a.indices.back().walk([&](AffineExpr part) {
    auto quotient = dyn_cast<AffineBinaryOpExpr>(part);
    if (part.getKind() == AffineExprKind::FloorDiv &&
        quotient.getLHS() == column)
      if (auto divisor = dyn_cast<AffineConstantExpr>(quotient.getRHS()))
        width = divisor.getValue();
  });
  a.indices.back() =
      a.indices.back().replace(column.floorDiv(width) * width, column);
  return width;
}

/// Finds both factors in memory, and returns the indices of B. Packed, it is as
/// linear as any other operand at the start of each panel.
static std::optional<Indices> locateFactors(KernelAnalysis &analysis,
                                            Contraction &match) {
  Access b = match.b.source;
  match.panelWidth = getPanelWidth(b.indices);
  unsigned column = match.columns.position;
  AffineExpr n = getAffineDimExpr(column, match.op.getContext());
  if (match.panelWidth) {
    llvm::replace(b.indices, n.floorDiv(match.panelWidth), n);
    llvm::replace(b.indices, n % match.panelWidth, n * 0);
  }
  Access a = match.a.source;
  match.groupWidth = ungroup(a, n);
  auto memoryOfA = analysis.getStrided(a, match.op.getNumLoops());
  auto memoryOfB = analysis.getStrided(b, match.op.getNumLoops());
  if (!memoryOfA || !memoryOfB)
    return std::nullopt;
  match.a.memory = *memoryOfA;
  match.b.memory = *memoryOfB;
  if (Dim &stride = match.b.memory.strides[column]; match.panelWidth)
    stride = Dim::floorDiv(stride, match.panelWidth);
  return b.indices;
}

/// The parameters of `a` must be the same for all columns, and those of `b` for
/// all rows.
static LogicalResult locateParameters(KernelAnalysis &analysis,
                                      Contraction &match,
                                      Footprint &footprint) {
  auto locate = [&](std::optional<Reading> &parameter, ArrayRef<Loop> fixed) {
    if (!parameter)
      return true;
    auto memory = analysis.getStrided(parameter->source, footprint.numLoops);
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

/// Puts K in the order in which `a` lies in memory.
static void sortK(Contraction &match) {
  auto getRank = [&](const Loop &loop) {
    auto *axis = llvm::find_if(match.a.source.indices, [&](AffineExpr index) {
      return index.isFunctionOfDim(loop.position);
    });
    return std::pair(axis, loop.position);
  };
  llvm::sort(match.wholeK, [&](const Loop &lhs, const Loop &rhs) {
    return getRank(lhs) < getRank(rhs);
  });
  // A window stays innermost, where neighbouring rows share what it reads.
  if (match.groupWidth > 1 && match.wholeK.size() > 1)
    std::swap(match.wholeK.end()[-2], match.wholeK.back());
}

/// Finds all else that the kernel touches, and merges the rows and K as
/// far as that allows.
static LogicalResult mergeLoops(KernelAnalysis &analysis, Contraction &match) {
  Footprint footprint(analysis, match.op.getNumLoops(), match.op.getResult(0));
  footprint.trace(match.getInit());
  for (auto [index, result] : llvm::enumerate(match.results))
    footprint.traceResult(result, index);
  footprint.memory.append({match.a.memory, match.b.memory});
  if (failed(locateParameters(analysis, match, footprint)))
    return failure();

  match.rows = footprint.merge(match.wholeRows);
  match.k = footprint.merge(match.wholeK);
  return success(llvm::none_of(
      ArrayRef(match.k).drop_front(match.getGroups().size()),
      [&](const Loop &loop) { return changesParameters(match, loop); }));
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
  match.accumulator = getElementTypeOrSelf(op.getResult(0));
  OpOperand *inputOfA = matchFactor(op, product->getOperand(0), match.a);
  OpOperand *inputOfB = matchFactor(op, product->getOperand(1), match.b);
  auto results = followEpilogue({op.getResult(0), match.getInit().indices});
  if (!inputOfA || !inputOfB || inputOfA == inputOfB || !results)
    return std::nullopt;
  match.results = *results;
  auto fill = op.getDpsInits()[0].getDefiningOp<linalg::FillOp>();
  match.startsAtZero = fill && (matchPattern(fill.value(), m_AnyZeroFloat()) ||
                                matchPattern(fill.value(), m_Zero()));

  Shape sizes = getLoopSizes(op);
  AffineMap resultMap = op.getIndexingMapsArray().back();
  Loops parallel;
  for (unsigned i : llvm::seq(resultMap.getNumResults()))
    if (unsigned loop = resultMap.getDimPosition(i); sizes[loop] != 1)
      parallel.push_back({loop, sizes[loop]});
  for (unsigned loop : llvm::seq(op.getNumLoops()))
    if (!resultMap.isFunctionOfDim(loop))
      match.wholeK.push_back({loop, sizes[loop]});
  if (parallel.empty())
    return std::nullopt;
  match.columns = parallel.pop_back_val();
  unsigned column = match.columns.position;
  if (!dependsOn(match.b.source.indices, column)) {
    std::swap(match.a, match.b);
    std::swap(inputOfA, inputOfB);
  }
  match.operandOfB = inputOfB->getOperandNumber();

  // Packing the image of a convolution would copy it once for each tap.
  std::optional<Indices> ofB = locateFactors(*this, match);
  if (!ofB || hasWindow(*ofB, parallel, match.wholeK, sizes) ||
      (match.isDepthwise() && match.a.memory.strides[column] != 1))
    return std::nullopt;
  for (const Loop &loop : parallel)
    (dependsOn(*ofB, loop.position) ? match.batch : match.wholeRows)
        .push_back(loop);
  sortK(match);
  if (failed(mergeLoops(*this, match)))
    return std::nullopt;
  return match;
}

} // namespace kiln::codegen
