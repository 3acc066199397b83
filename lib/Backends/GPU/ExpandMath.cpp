// Replaces each op that NVPTX would leave to libdevice by its definition in
// Functions.h.

#include "Functions.h"
#include "kiln/Backends/LLVM/Lowering.h"

#include "kiln/Backends/GPU/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

namespace kiln {
#define GEN_PASS_DEF_GPUEXPANDMATHPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using gpu::Real;
/// A function of one operand gets it twice.
using Function = Real (*)(Real, Real);

template <Real (*Unary)(Real)>
static Real ofFirst(Real x, Real) {
  return Unary(x);
}

/// The instruction is within 2 units in the last place.
template <bool Flushes>
static Real approximateExp2(Real x) {
  StringRef name =
      Flushes ? "llvm.nvvm.ex2.approx.ftz" : "llvm.nvvm.ex2.approx";
  return {x.b, LLVM::CallIntrinsicOp::create(*x.b, x.value.getType(),
                                             x.b->getStringAttr(name), x.value)
                   .getResult(0)};
}

static Function findFunction(Operation *op) {
  if (auto power = dyn_cast<math::Exp2Op>(op);
      power && getElementTypeOrSelf(power).isF32())
    return bitEnumContainsAll(power.getFastmath(), arith::FastMathFlags::afn)
               ? ofFirst<approximateExp2<true>>
               : ofFirst<approximateExp2<false>>;
  return llvm::StringSwitch<Function>(op->getName().getStringRef())
      .Case("arith.remf", gpu::fmod)
      .Case("math.acos", ofFirst<gpu::acos>)
      .Case("math.acosh", ofFirst<gpu::acosh>)
      .Case("math.asin", ofFirst<gpu::asin>)
      .Case("math.asinh", ofFirst<gpu::asinh>)
      .Case(
          "math.atan", +[](Real x, Real) { return gpu::atan2(x, x.of(1)); })
      .Case("math.atan2", gpu::atan2)
      .Case("math.atanh", ofFirst<gpu::atanh>)
      .Case("math.cbrt", ofFirst<gpu::cbrt>)
      .Case("math.cos", ofFirst<gpu::cos>)
      .Case("math.cosh", ofFirst<gpu::cosh>)
      .Case("math.erf", ofFirst<gpu::erf>)
      .Case("math.erfc", ofFirst<gpu::erfc>)
      .Case("math.exp", ofFirst<gpu::exp>)
      .Case(
          "math.exp2", +[](Real x, Real) { return gpu::pow(x.of(2), x); })
      .Case("math.expm1", ofFirst<gpu::expm1>)
      .Case("math.fpowi", gpu::pow)
      .Case("math.log", ofFirst<gpu::log>)
      .Case("math.log10", ofFirst<gpu::log10>)
      .Case("math.log1p", ofFirst<gpu::log1p>)
      .Case("math.log2", ofFirst<gpu::log2>)
      .Case("math.powf", gpu::pow)
      .Case("math.sin", ofFirst<gpu::sin>)
      .Case("math.sinh", ofFirst<gpu::sinh>)
      .Case("math.tan", ofFirst<gpu::tan>)
      .Case("math.tanh", ofFirst<gpu::tanh>)
      .Default(nullptr);
}

static Value expand(Operation *op, Function function) {
  ImplicitLocOpBuilder b(op->getLoc(), op);
  auto type = dyn_cast<VectorType>(op->getResult(0).getType());
  auto read = [&](Value operand, int64_t lane) {
    if (type)
      operand = vector::ExtractOp::create(b, operand, lane);
    if (operand.getType().isInteger())
      operand = arith::SIToFPOp::create(b, b.getF64Type(), operand);
    return Real{&b, operand};
  };
  SmallVector<Value> lanes;
  for (int64_t lane : llvm::seq(type ? type.getNumElements() : 1)) {
    Real x = read(op->getOperand(0), lane);
    lanes.push_back(function(x, op->getNumOperands() > 1
                                    ? read(op->getOperand(1), lane)
                                    : x)
                        .value);
  }
  return type ? vector::FromElementsOp::create(b, type, lanes) : lanes[0];
}

namespace {
struct GpuExpandMathPass : impl::GpuExpandMathPassBase<GpuExpandMathPass> {
  void runOnOperation() override {
    widenNarrowFloats(getOperation());
    IRRewriter rewriter(&getContext());
    getOperation()->walk([&](Operation *op) {
      if (Function function = findFunction(op))
        rewriter.replaceOp(op, expand(op, function));
    });
  }
};
} // namespace

} // namespace kiln
