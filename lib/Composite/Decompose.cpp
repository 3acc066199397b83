// Replaces each composite op by its decomposition.

#include "kiln/Composite/Ops.h"
#include "kiln/Composite/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::composite {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "kiln/Composite/Passes.h.inc"

/// `result` in the type that the op declares, which may know more or less of
/// its sizes.
static Value conform(Tensor result, RankedTensorType type) {
  GraphBuilder &b = result.getBuilder();
  if (b.failed() ||
      !b.require(
          tensor::CastOp::areCastCompatible(result.getValue().getType(), type),
          llvm::formatv("the result is {0}, not {1}",
                        result.getValue().getType(), type)))
    return {};
  Shape shape = result.getShape();
  for (auto [size, declared] : llvm::zip_equal(shape, type.getShape()))
    if (ShapedType::isStatic(declared)) {
      b.check(size, ShapeConstraint::Equal, declared,
              "the result has size {0}, not {1}");
      size = declared;
    }
  Value value = result.reshape(shape).getValue();
  if (!value || value.getType() == type)
    return value;
  return tensor::CastOp::create(b.ops, b.loc, type, value);
}

static void decompose(GraphBuilder &b, DecomposableOpInterface op) {
  b.ops.setInsertionPoint(op);
  b.loc = op.getLoc();
  SmallVector<Tensor> results = op.decompose(b);
  if (!b.require(results.size() == op->getNumResults(),
                 llvm::formatv("there are {0} results", results.size())))
    return;
  SmallVector<Value> values;
  for (auto [result, declared] : llvm::zip_equal(results, op->getResults()))
    values.push_back(conform(result, getTensorType(declared)));
  if (b.failed())
    return;
  op->replaceAllUsesWith(values);
  b.discard(op);
}

namespace {
struct DecomposePass : impl::DecomposePassBase<DecomposePass> {
  void runOnOperation() override {
    // In this order no shape is analysed before the ops that it depends on are
    // replaced.
    SmallVector<DecomposableOpInterface> ops;
    getOperation().walk([&](DecomposableOpInterface op) { ops.push_back(op); });

    // The builder takes every diagnostic for itself while it lives.
    SmallVector<std::pair<Operation *, std::string>> failures;
    {
      GraphBuilder b(&getContext());
      for (DecomposableOpInterface op : ops) {
        decompose(b, op);
        if (std::optional<std::string> reason = b.takeFailure())
          failures.emplace_back(op, *reason);
      }
    }
    for (auto &[op, reason] : failures) {
      emitError(op->getLoc()) << op->getName().stripDialect() << ": " << reason;
      signalPassFailure();
    }
  }
};
} // namespace

} // namespace kiln::composite
