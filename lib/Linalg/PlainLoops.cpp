// The plain path: points each kernel's one linalg op at the kernel's buffers,
// and has upstream MLIR turn it into scalar loops.

#include "kiln/Dialect/Program.h"
#include "kiln/Linalg/KernelSignature.h"
#include "kiln/Linalg/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln {
#define GEN_PASS_DEF_PLAINLOOPSPASS
#include "kiln/Linalg/Passes.h.inc"

/// Whether every element of `tensor` is the same, so that it needs no buffer.
static bool isUniform(Value tensor) {
  return isa_and_present<tensor::EmptyOp, linalg::FillOp>(
      tensor.getDefiningOp());
}

/// The op that computes the results, if the kernel has the plain form.
static FailureOr<Operation *> findRoot(func::FuncOp kernel) {
  ValueRange results = kernel.front().getTerminator()->getOperands();
  Operation *root = results.empty() ? nullptr : results[0].getDefiningOp();
  auto isPlain = [&](Operation &op) {
    return llvm::none_of(op.getResultTypes(), llvm::IsaPred<ShapedType>) ||
           isUniform(op.getResult(0)) ||
           (&op == root && isa<linalg::GenericOp>(op));
  };
  if (!root || !llvm::equal(root->getResults(), results) ||
      !llvm::all_of(kernel.getOps(), isPlain))
    return emitError(kernel.getLoc(), "kernel '")
           << kernel.getName() << "' must hold exactly one linalg.generic";
  return root;
}

namespace {
/// Rewrites a kernel on tensors in place, then moves its ops to one on buffers.
class PlainLowering {
public:
  explicit PlainLowering(func::FuncOp kernel)
      : kernel(kernel), target(createBufferKernel(kernel)),
        rewriter(kernel.getContext()), loc(kernel.getLoc()) {}

  void run(Operation *root) {
    Block &body = target.function.front();
    kernel.front().getTerminator()->erase();
    body.getOperations().splice(body.begin(), kernel.front().getOperations());
    for (auto [argument, operand] :
         llvm::zip_equal(kernel.getArguments(), target.operands))
      if (argument.getType().isIndex())
        argument.replaceAllUsesWith(operand);
    body.walk([&](Operation *op) { readBuffer(op); });

    rewriter.setInsertionPoint(body.getTerminator());
    if (auto generic = dyn_cast<linalg::GenericOp>(root))
      lowerGeneric(generic);
    else
      initialize(target.results[0], root->getResult(0));

    eraseDeadOps(target.function);
    kernel.erase();
  }

private:
  Value getBuffer(Value argument) {
    return target.operands[cast<BlockArgument>(argument).getArgNumber()];
  }

  Value castTo(Value scalar, Type type) {
    if (scalar.getType() == type)
      return scalar;
    return UnrealizedConversionCastOp::create(rewriter, loc, type, scalar)
        .getResult(0);
  }

  Value decode(Value stored, Type elementType) {
    return castTo(fromStorage(rewriter, loc, stored, elementType), elementType);
  }

  Value encode(Value element) {
    return castTo(toStorage(rewriter, loc, element),
                  getStorageType(element.getType()));
  }

  /// The element of a uniform tensor. An empty one may hold anything.
  Value getElement(Value tensor) {
    if (auto fill = tensor.getDefiningOp<linalg::FillOp>())
      return fill.value();
    Type type = getElementTypeOrSelf(tensor);
    return decode(
        arith::ConstantOp::create(rewriter, loc,
                                  rewriter.getZeroAttr(getStorageType(type))),
        type);
  }

  /// A buffer with the shape of `tensor`, whose contents count only if the
  /// tensor is not uniform.
  Value getShapedBuffer(Value tensor) {
    if (isa<BlockArgument>(tensor))
      return getBuffer(tensor);
    if (auto fill = tensor.getDefiningOp<linalg::FillOp>())
      return getShapedBuffer(fill.output());
    auto empty = tensor.getDefiningOp<tensor::EmptyOp>();
    return memref::ViewOp::create(
        rewriter, loc, getBufferType(empty.getType()), target.scratch,
        arith::ConstantIndexOp::create(rewriter, loc, 0),
        empty.getDynamicSizes());
  }

  /// Redirects a `tensor.dim` or `tensor.extract` to the tensor's buffer.
  void readBuffer(Operation *op) {
    rewriter.setInsertionPoint(op);
    if (auto dim = dyn_cast<tensor::DimOp>(op)) {
      rewriter.replaceOpWithNewOp<memref::DimOp>(
          op, getShapedBuffer(dim.getSource()), dim.getIndex());
    } else if (auto extract = dyn_cast<tensor::ExtractOp>(op)) {
      Value tensor = extract.getTensor();
      rewriter.replaceOp(op, isUniform(tensor)
                                 ? getElement(tensor)
                                 : decode(memref::LoadOp::create(
                                              rewriter, loc, getBuffer(tensor),
                                              extract.getIndices()),
                                          extract.getType()));
    }
  }

  void replaceWithLoops(linalg::LinalgOp op) {
    OpBuilder::InsertionGuard guard(rewriter);
    rewriter.setInsertionPoint(op);
    // Fails only for an op on tensors.
    (void)linalg::linalgOpToAffineLoops(rewriter, op);
    rewriter.eraseOp(op);
  }

  void initialize(Value buffer, Value init) {
    if (auto fill = init.getDefiningOp<linalg::FillOp>())
      replaceWithLoops(
          linalg::FillOp::create(rewriter, loc, encode(fill.value()), buffer));
    else if (!isUniform(init))
      replaceWithLoops(
          linalg::CopyOp::create(rewriter, loc, getBuffer(init), buffer));
  }

  void lowerGeneric(linalg::GenericOp generic) {
    for (auto [buffer, init] :
         llvm::zip_equal(target.results, generic.getOutputs()))
      initialize(buffer, init);
    auto inputs = llvm::map_to_vector(generic.getInputs(), [&](Value input) {
      return isa<ShapedType>(input.getType()) ? getShapedBuffer(input) : input;
    });

    auto buildBody = [&](OpBuilder &, Location, ValueRange stored) {
      IRMapping mapping;
      for (auto [argument, operand, value] :
           llvm::zip_equal(generic.getBody()->getArguments(),
                           generic->getOpOperands(), stored))
        mapping.map(argument,
                    generic.isDpsInput(&operand) && isUniform(operand.get())
                        ? getElement(operand.get())
                        : decode(value, argument.getType()));
      for (Operation &op : generic.getBody()->without_terminator())
        rewriter.clone(op, mapping);
      auto results = llvm::map_to_vector(
          generic.getBody()->getTerminator()->getOperands(), [&](Value result) {
            return encode(mapping.lookupOrDefault(result));
          });
      linalg::YieldOp::create(rewriter, loc, results);
    };
    replaceWithLoops(linalg::GenericOp::create(
        rewriter, loc, inputs, target.results, generic.getIndexingMapsArray(),
        generic.getIteratorTypesArray(), buildBody));
    rewriter.eraseOp(generic);
  }

  func::FuncOp kernel;
  BufferKernel target;
  IRRewriter rewriter;
  Location loc;
};

struct PlainLoopsPass : impl::PlainLoopsPassBase<PlainLoopsPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : getLinalgKernels(getOperation())) {
      FailureOr<Operation *> root = findRoot(kernel);
      if (failed(root))
        return signalPassFailure();
      PlainLowering(kernel).run(*root);
    }
  }
};
} // namespace

} // namespace kiln
