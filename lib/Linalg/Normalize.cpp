// Brings a hand-written model into the form that importers give, apart from its
// `linalg.generic` ops, and reports whatever in it Kiln cannot compile.

#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Composite/Ops.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/LongSums.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Dialect/Tile/Ops.h"
#include "kiln/Linalg/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {
#define GEN_PASS_DEF_NORMALIZEPASS
#include "kiln/Linalg/Passes.h.inc"

//===----------------------------------------------------------------------===//
// What Kiln accepts
//===----------------------------------------------------------------------===//

static bool isElementType(Type type) {
  if (auto integer = dyn_cast<IntegerType>(type))
    return integer.isSignlessInteger(1) ||
           (!integer.isSigned() &&
            llvm::is_contained({8U, 16U, 32U, 64U}, integer.getWidth()));
  return isa<Float8E4M3FNType, Float16Type, BFloat16Type, Float32Type,
             Float64Type>(type);
}

static bool isTensorType(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && !tensor.getEncoding() &&
         isElementType(tensor.getElementType());
}

static LogicalResult checkSignature(func::FuncOp entry) {
  if (entry.getNumResults() == 0)
    return emitError(entry.getLoc(), "@")
           << entry.getName() << " has no result";
  for (Type type : llvm::concat<const Type>(entry.getArgumentTypes(),
                                            entry.getResultTypes()))
    if (!isTensorType(type))
      return emitError(entry.getLoc(), "@")
             << entry.getName() << " takes or returns " << type
             << "; use ranked tensors of i1, i8 to i64, ui8 to ui64, f16, "
                "bf16, f32 or f64";
  auto isHeld = [](Type tensor, Attribute narrow) {
    auto type = dyn_cast_if_present<TypeAttr>(narrow);
    return !narrow || (type && composite::getContainer(type.getValue()) ==
                                   cast<ShapedType>(tensor).getElementType());
  };
  bool areHeld = true;
  for (auto [i, type] : llvm::enumerate(entry.getArgumentTypes()))
    areHeld &= isHeld(type, entry.getArgAttr(i, composite::kNarrowAttr));
  for (auto [i, type] : llvm::enumerate(entry.getResultTypes()))
    areHeld &= isHeld(type, entry.getResultAttr(i, composite::kNarrowAttr));
  if (!areHeld)
    return emitError(entry.getLoc(), composite::kNarrowAttr)
           << " must be i4 or i2 on a tensor of i8, or another narrow type on "
              "one of ui8";
  return success();
}

static bool isScalarArithmetic(Operation *op) {
  if (auto truncation = dyn_cast<arith::TruncFOp>(op))
    return !truncation.getRoundingmode();
  if (isa<UnrealizedConversionCastOp>(op))
    return op->getNumOperands() == 1 && op->getNumResults() == 1 &&
           op->getOperand(0).getType().isInteger() &&
           op->getResult(0).getType().isInteger(
               op->getOperand(0).getType().getIntOrFloatBitWidth());
  return isa_and_present<arith::ArithDialect, math::MathDialect>(
             op->getDialect()) &&
         !isa<math::ClampFOp, math::FPowIOp, math::IPowIOp, math::IsInfOp,
              math::IsNormalOp>(op);
}

/// Why `op` cannot be compiled, or nothing.
static StringRef findUnsupported(Operation *op) {
  Operation *parent = op->getParentOp();
  bool isInBody = !isa<func::FuncOp>(parent) && !isControlFlow(parent);
  bool makesTensor =
      llvm::any_of(op->getResultTypes(), llvm::IsaPred<ShapedType>);
  if (isa<tensor::DimOp, tensor::ExtractOp>(op) ||
      op->hasTrait<OpTrait::IsTerminator>())
    return {};
  if (isInBody) {
    bool isAllowed =
        isScalarArithmetic(op) || isa<linalg::IndexOp, scf::IfOp>(op);
    return isAllowed && !makesTensor
               ? ""
               : "is not supported in the body of a linalg op";
  }
  if (isScalarArithmetic(op))
    return makesTensor
               ? "is not supported on tensors; use a kiln op or linalg.generic"
               : "";
  if (isControlFlow(op)) {
    auto isCarried = llvm::IsaPred<RankedTensorType, IndexType>;
    return llvm::all_of(op->getResultTypes(), isCarried) &&
                   llvm::all_of(op->getRegion(0).getArgumentTypes(), isCarried)
               ? ""
               : "can only carry tensors and index values";
  }
  if (isa<scf::ForOp>(op))
    return "is not supported; use scf.while";
  if (auto launch = dyn_cast<LaunchOp>(op);
      launch && (launch.getKernel().getRootReference() != kKernelsModule ||
                 launch.getKernel().getNestedReferences().size() != 1))
    return "must name a tile kernel in the module @kernels";
  if (isa<ShapedOpInterface, ConstantOp, AssertOp, LaunchOp, tensor::EmptyOp,
          linalg::FillOp, linalg::GenericOp, composite::RandomKeyOp>(op))
    return {};
  return "is not supported; use kiln ops or linalg.generic";
}

static LogicalResult checkTypes(Operation *op) {
  for (Type type : op->getResultTypes())
    if (!type.isIndex() && !isElementType(type) && !isTensorType(type))
      return emitError(op->getLoc(), "'") << op->getName() << "' gives " << type
                                          << ", which is not supported";
  return success();
}

/// Reports each op for which `check` fails, but nothing inside one that does.
static LogicalResult
checkEachOp(func::FuncOp entry,
            function_ref<LogicalResult(Operation *)> check) {
  bool isValid = true;
  entry.getBody().walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (succeeded(check(op)))
      return WalkResult::advance();
    isValid = false;
    return WalkResult::skip();
  });
  return success(isValid);
}

/// Whether `op` is the module of the kernels that a model brings along.
static bool holdsTileKernels(Operation &op) {
  auto kernels = dyn_cast<ModuleOp>(op);
  return kernels && kernels.getName() == kKernelsModule &&
         llvm::all_of(kernels.getOps(), [](Operation &member) {
           auto kernel = dyn_cast<func::FuncOp>(member);
           return kernel && tile::isKernel(kernel) && !kernel.isExternal() &&
                  kernel.getNumResults() == 0;
         });
}

static LogicalResult checkSupported(Operation *op) {
  StringRef reason = findUnsupported(op);
  if (reason.empty())
    return success();
  return emitError(op->getLoc(), "'") << op->getName() << "' " << reason;
}

//===----------------------------------------------------------------------===//
// Inlining
//===----------------------------------------------------------------------===//

/// `callers` are the functions whose calls are being inlined.
static LogicalResult inlineCalls(func::FuncOp function, SymbolTable &symbols,
                                 SmallVectorImpl<func::FuncOp> &callers) {
  if (!function.getBody().hasOneBlock())
    return emitError(function.getLoc(), "@")
           << function.getName() << " needs a body of exactly one block";
  if (llvm::is_contained(callers, function))
    return emitError(function.getLoc(), "@")
           << function.getName() << " calls itself, which is not supported";
  callers.push_back(function);
  WalkResult result = function.walk([&](func::CallOp call) {
    auto callee = symbols.lookup<func::FuncOp>(call.getCallee());
    if (failed(inlineCalls(callee, symbols, callers)))
      return WalkResult::interrupt();
    IRRewriter rewriter(call);
    IRMapping mapping;
    mapping.map(callee.getArguments(), call.getOperands());
    for (Operation &op : callee.front())
      rewriter.clone(op, mapping);
    Operation *terminator = call->getPrevNode();
    rewriter.replaceOp(call, terminator->getOperands());
    rewriter.eraseOp(terminator);
    return WalkResult::advance();
  });
  callers.pop_back();
  return failure(result.wasInterrupted());
}

//===----------------------------------------------------------------------===//
// Rewriting
//===----------------------------------------------------------------------===//

/// Bounds on an index, for loops of the given sizes.
static std::pair<Dim, Dim> getRange(AffineExpr index, ArrayRef<Dim> loops) {
  if (auto loop = dyn_cast<AffineDimExpr>(index))
    return {0, loops[loop.getPosition()] - 1};
  if (auto constant = dyn_cast<AffineConstantExpr>(index))
    return {constant.getValue(), constant.getValue()};
  auto binary = cast<AffineBinaryOpExpr>(index);
  auto [low, high] = getRange(binary.getLHS(), loops);
  // The right side of anything but a sum is a constant.
  auto [rightLow, right] = getRange(binary.getRHS(), loops);
  switch (index.getKind()) {
  case AffineExprKind::Add:
    return {low + rightLow, high + right};
  case AffineExprKind::Mul:
    if (right.isAtMost(0))
      std::swap(low, high);
    return {low * right, high * right};
  case AffineExprKind::Mod:
    return {0, Dim(0).isAtMost(low) ? Dim::min(high, right - 1) : right - 1};
  case AffineExprKind::FloorDiv:
    return {Dim::floorDiv(low, right), Dim::floorDiv(high, right)};
  default:
    return {Dim::ceilDiv(low, right), Dim::ceilDiv(high, right)};
  }
}

/// Moves scalar inputs into the body, which leaves only tensors as operands.
static void inlineScalarInputs(linalg::GenericOp op) {
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  for (int64_t i : llvm::reverse(llvm::seq(op.getNumDpsInputs()))) {
    Value input = op.getInputs()[i];
    if (isa<ShapedType>(input.getType()))
      continue;
    op.getBody()->getArgument(i).replaceAllUsesWith(input);
    op.getBody()->eraseArgument(i);
    op.getInputsMutable().erase(i);
    maps.erase(maps.begin() + i);
  }
  op.setIndexingMapsAttr(Builder(op).getAffineMapArrayAttr(maps));
}

namespace {
/// Rewrites the ops that have a form Kiln compiles, and leaves the others.
class Normalizer {
public:
  explicit Normalizer(MLIRContext *context) : rewriter(context, &shapes) {}

  void rewrite(Operation *op) {
    rewriter.setInsertionPoint(op);
    llvm::TypeSwitch<Operation *>(op)
        .Case<arith::ConstantOp, tensor::CastOp, tensor::CollapseShapeOp,
              tensor::ExpandShapeOp, tensor::ExtractSliceOp, tensor::PadOp,
              tensor::ConcatOp, ConcatOp, linalg::LinalgOp>(
            [&](auto known) { convert(known); });
  }

private:
  using enum ShapeConstraint::Relation;

  void require(Location loc, const Dim &lhs, ShapeConstraint::Relation relation,
               const Dim &rhs, const Twine &message) {
    ShapeContext context(shapes);
    (void)context.require(lhs, relation, rhs, message);
    for (const ShapeConstraint &constraint : context.getConstraints())
      emitCheck(rewriter, loc, constraint);
  }

  /// Replaces `op` by `tensor` in the given shape, with the type that `op` has.
  void replaceWithReshaped(Operation *op, Value tensor, ArrayRef<Dim> shape) {
    RankedTensorType type = getTensorType(op->getResult(0));
    SmallVector<OpFoldResult> sizes;
    for (auto [stated, size] : llvm::zip_equal(type.getShape(), shape)) {
      if (ShapedType::isDynamic(stated)) {
        sizes.push_back(size.materializeValue(rewriter, op->getLoc()));
        continue;
      }
      require(op->getLoc(), size, Equal, stated,
              "a size is {0} where the type says {1}");
      sizes.push_back(rewriter.getIndexAttr(stated));
    }
    rewriter.replaceOpWithNewOp<ReshapeOp>(op, tensor, sizes);
  }

  void replace(Operation *op, Value tensor) {
    if (tensor.getType() == op->getResult(0).getType())
      rewriter.replaceOp(op, tensor);
    else
      replaceWithReshaped(op, tensor, shapes.getShape(tensor));
  }

  void convert(arith::ConstantOp op) {
    if (auto value = dyn_cast<ElementsAttr>(op.getValue()))
      rewriter.replaceOpWithNewOp<ConstantOp>(op, value);
  }

  void convert(tensor::CastOp op) { replace(op, op.getSource()); }

  void convert(tensor::CollapseShapeOp op) {
    replaceWithReshaped(op, op.getSrc(), shapes.getShape(op));
  }

  void convert(tensor::ExpandShapeOp op) {
    auto shape = llvm::map_to_vector<4>(
        op.getMixedOutputShape(),
        [&](OpFoldResult size) { return shapes.getIndex(size); });
    replaceWithReshaped(op, op.getSrc(), shape);
  }

  void convert(tensor::ExtractSliceOp op) {
    if (!op.getStrides().empty())
      return;
    FailureOr<Value> slice = tryCreate<SliceOp>(
        rewriter, op.getLoc(), op.getSource(), op.getOffsets(),
        op.getStaticOffsets(), op.getSizes(), op.getStaticSizes(),
        op.getStaticStrides());
    if (failed(slice))
      return;
    llvm::SmallBitVector dropped = op.getDroppedDims();
    if (dropped.none())
      return replace(op, *slice);
    Shape kept;
    for (auto [axis, size] : llvm::enumerate(shapes.getShape(*slice)))
      if (!dropped[axis])
        kept.push_back(size);
    replaceWithReshaped(op, *slice, kept);
  }

  void convert(tensor::PadOp op) {
    Value border = op.getConstantPaddingValue();
    TypedAttr value;
    if (!border || !matchPattern(border, m_Constant(&value)))
      return;
    FailureOr<Value> padded = tryCreate<PadOp>(
        rewriter, op.getLoc(), op.getSource(), op.getLow(), op.getStaticLow(),
        op.getHigh(), op.getStaticHigh(), value);
    if (succeeded(padded))
      replace(op, *padded);
  }

  void convert(tensor::ConcatOp op) {
    FailureOr<Value> joined =
        tryCreate<ConcatOp>(rewriter, op.getLoc(), op.getInputs(), op.getDim());
    if (failed(joined))
      return;
    replace(op, *joined);
    rewrite(joined->getDefiningOp());
  }

  void convert(ConcatOp op) {
    if (Value tree = createConcatTree(
            rewriter, op, [&](Value part) { return shapes.getShape(part); }))
      replace(op, tree);
  }

  void convert(linalg::LinalgOp op) {
    auto isInit = [](OpOperand &use) {
      auto user = dyn_cast<linalg::LinalgOp>(use.getOwner());
      return user && user.isDpsInit(&use);
    };
    if (isa<linalg::FillOp>(op) && llvm::all_of(op->getUses(), isInit))
      return;
    auto generic = dyn_cast<linalg::GenericOp>(op.getOperation());
    if (!generic) {
      DictionaryAttr attributes = op->getDiscardableAttrDictionary();
      FailureOr<linalg::GenericOp> spelled =
          linalg::generalizeNamedOp(rewriter, op);
      if (failed(spelled))
        return;
      generic = *spelled;
      // A schedule that the user gave must survive.
      for (NamedAttribute attribute : attributes)
        if (attribute.getName().strref().starts_with("kiln."))
          generic->setAttr(attribute.getName(), attribute.getValue());
    }
    inlineScalarInputs(generic);
    generic.walk([&](affine::AffineApplyOp apply) {
      rewriter.setInsertionPoint(apply);
      if (auto values = affine::expandAffineMap(rewriter, apply.getLoc(),
                                                apply.getAffineMap(),
                                                apply.getMapOperands()))
        rewriter.replaceOp(apply, *values);
    });
    checkOperandSizes(generic);
  }

  /// Linalg takes each loop's size from one operand, and trusts the others.
  void checkOperandSizes(linalg::GenericOp op) {
    rewriter.setInsertionPoint(op);
    Shape sizes;
    for (Value operand : op->getOperands())
      llvm::append_range(sizes, shapes.getShape(operand));
    Shape loops;
    for (AffineExpr source : op.getShapesToLoopsMap().getResults())
      loops.push_back(sizes[cast<AffineDimExpr>(source).getPosition()]);

    for (auto [index, size] :
         llvm::zip_equal(op.getLoopsToShapesMap().getResults(), sizes)) {
      auto [low, high] = getRange(index, loops);
      if (isa<AffineDimExpr>(index)) {
        require(op.getLoc(), high + 1, Equal, size,
                "operands give one loop the sizes {0} and {1}");
        continue;
      }
      require(op.getLoc(), 0, AtMost, low, "the loops read element {1}");
      require(op.getLoc(), high + 1, AtMost, size,
              "the loops need {0} elements but an operand has {1}");
    }
  }

  ShapeAnalysis shapes;
  IRRewriter rewriter;
};

struct NormalizePass : impl::NormalizePassBase<NormalizePass> {
  LogicalResult normalize(func::FuncOp entry, SymbolTable &symbols) {
    SmallVector<func::FuncOp> callers;
    if (failed(checkSignature(entry)) ||
        failed(inlineCalls(entry, symbols, callers)) ||
        failed(checkEachOp(entry, checkTypes)))
      return failure();
    Normalizer normalizer(&getContext());
    for (Block *block : getProgramBlocks(entry))
      for (Operation &op : llvm::make_early_inc_range(*block))
        normalizer.rewrite(&op);
    return checkEachOp(entry, checkSupported);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    SmallVector<func::FuncOp> entries = getEntryPoints(module);
    for (func::FuncOp entry : entries)
      if (failed(normalize(entry, symbols)))
        return signalPassFailure();
    for (Operation &op : llvm::make_early_inc_range(module.getOps())) {
      if (holdsTileKernels(op))
        continue;
      if (!isa<func::FuncOp>(op)) {
        emitError(op.getLoc(), "'")
            << op.getName()
            << "' is not supported; a model holds functions, and tile kernels "
               "in a module @kernels";
        return signalPassFailure();
      }
      if (!llvm::is_contained(entries, cast<func::FuncOp>(op)))
        op.erase();
    }
    if (entries.empty()) {
      emitError(UnknownLoc::get(&getContext()), "there is no public function");
      signalPassFailure();
    }
  }
};
} // namespace

} // namespace kiln
