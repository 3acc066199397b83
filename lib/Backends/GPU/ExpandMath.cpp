// Spells out each op that NVPTX would leave to libdevice.

#include "kiln/Backends/LLVM/Lowering.h"

#include "kiln/Backends/GPU/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln {
#define GEN_PASS_DEF_GPUEXPANDMATHPASS
#include "kiln/Backends/GPU/Passes.h.inc"

static Value expandLane(ImplicitLocOpBuilder &b, Operation *op,
                        ValueRange operands) {
  auto power = dyn_cast<math::Exp2Op>(op);
  if (!power || !operands[0].getType().isF32())
    return expandFunction(b, op, operands);
  // The instruction is within 2 units in the last place.
  StringRef name =
      bitEnumContainsAll(power.getFastmath(), arith::FastMathFlags::afn)
          ? "llvm.nvvm.ex2.approx.ftz"
          : "llvm.nvvm.ex2.approx";
  return LLVM::CallIntrinsicOp::create(b, b.getF32Type(), b.getStringAttr(name),
                                       operands)
      .getResult(0);
}

static Value expandLanes(Operation *op) {
  ImplicitLocOpBuilder b(op->getLoc(), op);
  auto type = dyn_cast<VectorType>(op->getResult(0).getType());
  if (!type)
    return expandLane(b, op, op->getOperands());
  SmallVector<Value> lanes;
  for (int64_t lane : llvm::seq(type.getNumElements()))
    lanes.push_back(expandLane(
        b, op,
        llvm::map_to_vector(op->getOperands(), [&](Value operand) -> Value {
          return vector::ExtractOp::create(b, operand, lane);
        })));
  return vector::FromElementsOp::create(b, type, lanes);
}

namespace {
struct GpuExpandMathPass : impl::GpuExpandMathPassBase<GpuExpandMathPass> {
  void runOnOperation() override {
    widenNarrowFloats(getOperation());
    IRRewriter rewriter(&getContext());
    getOperation()->walk([&](Operation *op) {
      if (isElementaryFunction(op))
        rewriter.replaceOp(op, expandLanes(op));
    });
  }
};
} // namespace

} // namespace kiln
