// Computes at compile time whatever is known then: sizes, types and the values
// of constant subgraphs. Each can reveal another, so one walk does all three.

#include "GraphRewriter.h"
#include "kiln/Dialect/InternalErrors.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {
#define GEN_PASS_DEF_FOLDCONSTANTSPASS
#define GEN_PASS_DEF_REFINESHAPESPASS
#include "kiln/Graph/Passes.h.inc"

//===----------------------------------------------------------------------===//
// Scalars
//===----------------------------------------------------------------------===//

/// Spells each index operand as a constant, or in terms of the symbols.
static void normalizeIndices(GraphRewriter &rewriter, Operation *op) {
  // The arithmetic itself is rebuilt where its result is used.
  if (isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::FloorDivSIOp,
          arith::MinSIOp, arith::MaxSIOp>(op))
    return;
  for (OpOperand &operand : op->getOpOperands())
    if (Value index = operand.get();
        index.getType().isIndex() && !matchPattern(index, m_Constant()))
      operand.set(rewriter.shapes.getIndex(index).materializeValue(
          rewriter, index.getLoc()));
}

static Value foldComparison(GraphRewriter &rewriter, arith::CmpIOp op) {
  if (!op.getLhs().getType().isIndex())
    return {};
  Dim lhs = rewriter.shapes.getIndex(op.getLhs());
  Dim rhs = rewriter.shapes.getIndex(op.getRhs());
  using enum arith::CmpIPredicate;
  auto holds = [&](arith::CmpIPredicate predicate) {
    bool isLess = lhs.isAtMost(rhs) && (lhs - rhs).isAtMost(-1);
    bool isGreater = rhs.isAtMost(lhs) && (rhs - lhs).isAtMost(-1);
    return (predicate == eq && lhs == rhs) ||
           (predicate == ne && (isLess || isGreater)) ||
           (predicate == slt && isLess) || (predicate == sgt && isGreater) ||
           (predicate == sle && lhs.isAtMost(rhs)) ||
           (predicate == sge && rhs.isAtMost(lhs));
  };
  bool isTrue = holds(op.getPredicate());
  if (!isTrue && !holds(arith::invertPredicate(op.getPredicate())))
    return {};
  return arith::ConstantIntOp::create(rewriter, op.getLoc(), isTrue, 1);
}

static Value foldExtract(GraphRewriter &rewriter, tensor::ExtractOp op) {
  RankedTensorType type = op.getTensor().getType();
  if (!type.hasStaticShape() || !type.getElementType().isSignlessIntOrFloat())
    return {};
  int64_t position = 0;
  for (auto [index, size] : llvm::zip_equal(op.getIndices(), type.getShape())) {
    int64_t constant = getConstantIntValue(index).value_or(-1);
    if (constant < 0 || constant >= size)
      return {};
    position = position * size + constant;
  }

  Location loc = op.getLoc();
  if (auto sizes = op.getTensor().getDefiningOp<SizesOp>()) {
    Dim size = rewriter.shapes.getIndex(sizes.getMixedSizes()[position]);
    return rewriter.createOrFold<arith::IndexCastOp>(
        loc, op.getType(), size.materializeValue(rewriter, loc));
  }
  std::optional<ConstantData> data = getConstantData(op.getTensor());
  if (!data)
    return {};
  if (isa<FloatType>(op.getType()))
    return arith::ConstantOp::create(
        rewriter, loc, FloatAttr::get(op.getType(), data->getDouble(position)));
  return arith::ConstantOp::create(
      rewriter, loc,
      IntegerAttr::get(op.getType(), data->getInteger(position)));
}

/// index -> i64 -> index
static Value foldRoundTrip(arith::IndexCastOp op) {
  auto inner = op.getIn().getDefiningOp<arith::IndexCastOp>();
  return inner && inner.getType().isInteger(64) ? inner.getIn() : Value();
}

static void foldScalar(GraphRewriter &rewriter, Operation *op) {
  Value folded =
      llvm::TypeSwitch<Operation *, Value>(op)
          .Case(
              [&](arith::CmpIOp cmp) { return foldComparison(rewriter, cmp); })
          .Case([&](tensor::ExtractOp at) { return foldExtract(rewriter, at); })
          .Case(foldRoundTrip)
          .Default(Value());
  SmallVector<Value> results;
  if (folded)
    results.push_back(folded);
  else if (isa_and_present<arith::ArithDialect>(op->getDialect()) &&
           !isa<ShapedType>(op->getResult(0).getType()))
    (void)rewriter.tryFold(op, results);
  if (!results.empty())
    rewriter.replaceOp(op, results);
}

//===----------------------------------------------------------------------===//
// Types
//===----------------------------------------------------------------------===//

/// Moves the constants among `operands` into the list's static part, unless
/// they are below `least`.
static SmallVector<int64_t> absorbConstants(ArrayRef<int64_t> list,
                                            MutableOperandRange operands,
                                            int64_t least = 0) {
  SmallVector<int64_t> result(list);
  unsigned next = 0;
  for (int64_t &entry : result) {
    if (ShapedType::isStatic(entry))
      continue;
    std::optional<int64_t> constant = getConstantIntValue(operands[next].get());
    if (constant && *constant >= least) {
      entry = *constant;
      operands.erase(next);
    } else {
      ++next;
    }
  }
  return result;
}

static void absorbConstants(Operation *op) {
  auto absorbSizes = [](auto sized, int64_t least = 0) {
    sized.setStaticSizes(absorbConstants(sized.getStaticSizes(),
                                         sized.getSizesMutable(), least));
  };
  llvm::TypeSwitch<Operation *>(op)
      .Case<IotaOp, ReshapeOp, BroadcastOp>(absorbSizes)
      .Case(
          [&](SizesOp sizes) { absorbSizes(sizes, ShapedType::kDynamic + 1); })
      .Case([&](SliceOp slice) {
        absorbSizes(slice);
        slice.setStaticOffsets(absorbConstants(slice.getStaticOffsets(),
                                               slice.getOffsetsMutable()));
      })
      .Case([](ArgsortOp sort) {
        sort.setStaticFirst(
            absorbConstants(sort.getStaticFirst(), sort.getFirstMutable()));
      })
      .Case([](PadOp pad) {
        pad.setStaticLow(
            absorbConstants(pad.getStaticLow(), pad.getLowMutable()));
        pad.setStaticHigh(
            absorbConstants(pad.getStaticHigh(), pad.getHighMutable()));
      });
}

namespace {
/// Makes the types in one function as static as its ops allow.
class TypeRefiner {
public:
  TypeRefiner(GraphRewriter &rewriter, func::FuncOp function)
      : rewriter(rewriter),
        isCalled(!function.symbolKnownUseEmpty(function->getParentOp())) {}

  LogicalResult refine(ShapedOpInterface op) {
    absorbConstants(op);
    ShapeContext context(op.getLoc(), op->getName().getStringRef());
    FailureOr<SymbolicType> type = op.inferType(context);
    if (failed(type))
      return failure();
    if (!setType(op->getResult(0), type->getStaticType()))
      return success();
    return op->getName().verifyInvariants(op);
  }

  LogicalResult refine(linalg::LinalgOp op) {
    for (OpResult result : op->getResults())
      setType(result, op.getTiedOpOperand(result)->get().getType());
    return verify(op);
  }

  LogicalResult refine(tensor::EmptyOp op) {
    // Behind a cast it would get memory of its own.
    if (llvm::any_of(op->getUsers(), llvm::IsaPred<LaunchOp>))
      return success();
    setType(op, op.getType().clone(absorbConstants(
                    op.getType().getShape(), op.getDynamicSizesMutable())));
    return success();
  }

  /// Drops a cast that only hides sizes.
  LogicalResult refine(tensor::CastOp op) {
    if (failed(verify(op)))
      return failure();
    if (tensor::canFoldIntoConsumerOp(op)) {
      setType(op.getResult(), op.getSource().getType());
      rewriter.replaceOp(op, op.getSource());
    }
    return success();
  }

private:
  bool acceptsAnyType(Operation *user) const {
    return isa<ShapedOpInterface, linalg::LinalgOp, tensor::DimOp,
               tensor::ExtractOp, tensor::CastOp>(user) ||
           (isa<func::ReturnOp>(user) && !isCalled);
  }

  /// Returns whether that was a change.
  bool setType(Value value, Type type) {
    Type old = value.getType();
    if (old == type)
      return false;
    value.setType(type);
    auto needsCast = [&](OpOperand &use) {
      return !acceptsAnyType(use.getOwner());
    };
    if (llvm::any_of(value.getUses(), needsCast)) {
      rewriter.setInsertionPointAfterValue(value);
      value.replaceUsesWithIf(
          tensor::CastOp::create(rewriter, value.getLoc(), old, value),
          needsCast);
    }
    return true;
  }

  GraphRewriter &rewriter;
  bool isCalled;
};
} // namespace

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

namespace {
/// Evaluates ops on constants, in program order. An op that is cheaper to
/// compute than to store is deferred, and is evaluated after all only if a
/// later op makes something worth storing from it.
class TensorFolder {
public:
  explicit TensorFolder(GraphRewriter &rewriter) : rewriter(rewriter) {}

  void visit(Operation *op) {
    if (isWorthFolding(op))
      return fold(op);
    if (!llvm::all_of(op->getOperands(),
                      [&](Value v) { return countStored(v); })) {
      // Only a constant can be packed ahead of time.
      if (isa<MatmulOp, ConvOp>(op))
        if (Operation *weight = op->getOperand(1).getDefiningOp();
            deferred.contains(weight) && !isTransposedWeight(weight))
          force(weight);
      return;
    }

    int64_t stored = 0;
    for (Value operand : op->getOperands())
      stored = std::max(stored, *countStored(operand));
    int64_t elements = getTensorType(op->getResult(0)).getNumElements();
    bool inflates = elements > std::max(2 * stored, kSmallConstant);
    if ((isCheap(op) && inflates) || isTransposedWeight(op)) {
      if (elements <= kMaxForcedElements)
        deferred[op] = stored;
    } else if (!isHuge(op)) {
      force(op);
    }
  }

private:
  static constexpr int64_t kMaxForcedElements = 1 << 26;

  /// Costs a kernel about as much as a load.
  static bool isCheap(Operation *op) {
    return isa<IotaOp, BroadcastOp, PadOp, ReshapeOp, TransposeOp, SliceOp,
               ConcatOp, CastOp, CompareOp, SelectOp, BitwiseOp, NegOp, AddOp,
               SubOp, MulOp>(op);
  }

  bool isHuge(Operation *op) const {
    auto isTooLarge = [](Type type) {
      return cast<ShapedType>(type).getNumElements() > kMaxForcedElements;
    };
    return isTooLarge(op->getResult(0).getType()) ||
           llvm::any_of(op->getOperandTypes(), isTooLarge);
  }

  /// The size of the largest constant behind a value, if only constants are.
  std::optional<int64_t> countStored(Value value) const {
    Operation *op = value.getDefiningOp();
    if (isa_and_present<ConstantOp>(op))
      return countStoredElements(value);
    auto found = deferred.find(op);
    return found == deferred.end() ? std::nullopt
                                   : std::optional(found->second);
  }

  void fold(Operation *op) {
    if (Value constant = rewriter.evaluateToConstant(op))
      (void)rewriter.replace(op, constant);
  }

  /// Folds `op` and the deferred ops behind it.
  void force(Operation *op) {
    SmallVector<Operation *> pending{op};
    while (!pending.empty()) {
      Operation *next = pending.back();
      auto operands = next->getOperands();
      auto waiting = llvm::find_if(operands, [&](Value operand) {
        return deferred.contains(operand.getDefiningOp());
      });
      if (waiting != operands.end()) {
        pending.push_back((*waiting).getDefiningOp());
        continue;
      }
      deferred.erase(pending.pop_back_val());
      fold(next);
    }
  }

  GraphRewriter &rewriter;
  DenseMap<Operation *, int64_t> deferred;
};
} // namespace

//===----------------------------------------------------------------------===//
// Passes
//===----------------------------------------------------------------------===//

static LogicalResult propagate(GraphRewriter &rewriter, func::FuncOp function,
                               bool foldsTensors) {
  TypeRefiner types(rewriter, function);
  TensorFolder tensors(rewriter);
  auto visit = [&](Operation &op) {
    rewriter.setInsertionPoint(&op);
    normalizeIndices(rewriter, &op);
    return llvm::TypeSwitch<Operation *, LogicalResult>(&op)
        .Case([&](ShapedOpInterface shaped) {
          LogicalResult result = types.refine(shaped);
          if (succeeded(result) && foldsTensors)
            tensors.visit(shaped);
          return result;
        })
        .Case<linalg::LinalgOp, tensor::EmptyOp, tensor::CastOp>(
            [&](auto other) { return types.refine(other); })
        .Case([&](AssertOp check) {
          if (matchPattern(check.getCondition(), m_One()))
            rewriter.eraseOp(check);
          return success();
        })
        .Default([&](Operation *other) {
          foldScalar(rewriter, other);
          return success();
        });
  };
  // Control flow keeps its types, so a block cannot affect those around it.
  for (Block *block : getProgramBlocks(function))
    for (Operation &op : llvm::make_early_inc_range(*block))
      if (failed(visit(op)))
        return failure();
  Block &body = function.front();
  function.setType(rewriter.getFunctionType(
      body.getArgumentTypes(), body.getTerminator()->getOperandTypes()));
  return success();
}

static LogicalResult propagate(ModuleOp module, bool foldsTensors) {
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    if (!function.getBody().hasOneBlock())
      continue;
    GraphRewriter rewriter(module);
    if (failed(propagate(rewriter, function, foldsTensors)))
      return failure();
    cleanUp(function);
  }
  releaseDeadBlobs(module);
  return success();
}

namespace {
struct FoldConstantsPass : impl::FoldConstantsPassBase<FoldConstantsPass> {
  void runOnOperation() override {
    // The model's own shapes have been checked by now.
    InternalErrorScope scope(&getContext());
    if (failed(propagate(getOperation(), /*foldsTensors=*/true)))
      signalPassFailure();
  }
};

struct RefineShapesPass : impl::RefineShapesPassBase<RefineShapesPass> {
  void runOnOperation() override {
    if (failed(propagate(getOperation(), /*foldsTensors=*/false)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
