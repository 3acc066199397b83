// The passes that take kernels from loops to the LLVM dialect.

include "mlir/Pass/PassBase.td"

def ApproximateMathPass : Pass<"kiln-approximate-math"> {
  let summary = "Replaces elementary functions by polynomials";
  let description = [{
    The replacements work on scalars and vectors alike. Every target gets those
    for f32 exp, log, erf and tanh. A CPU with FMA gets all the others too, in f32
    and f64, and calls libm only for the f32 sine and cosine of an angle beyond
    2^17. docs/numerics.md states the errors.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"
  ];
}

def VerifyKernelsPass : Pass<"kiln-verify-kernels", "::mlir::ModuleOp"> {
  let summary = "Checks that kernels on buffers keep to the kernel ABI";
  let description = [{
    A kernel takes dense buffers and sizes, then the scratch and the task. It
    must not allocate from the heap, copy a buffer whole, or call a function.
  }];
}

def LowerToLLVMPass : Pass<"kiln-lower-to-llvm", "::mlir::ModuleOp"> {
  let summary = "Lowers kernels on buffers to the LLVM dialect";
  let description = [{
    Gives each kernel an entry `kiln_NAME` with the kernel ABI, which calls the
    kernel's body with `noalias` pointers. Arithmetic on 16-bit floats goes
    through f32, and conversions that the target lacks become integer
    arithmetic, so that a kernel needs no library but libm.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::arith::ArithDialect",
    "::mlir::cf::ControlFlowDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::ub::UBDialect", "::mlir::vector::VectorDialect"
  ];
}
