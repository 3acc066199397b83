// The passes that turn kernels in linalg into the threads of a GPU.

include "mlir/Pass/PassBase.td"

def GpuSeparateSparsePass
    : Pass<"kiln-gpu-separate-sparse", "::mlir::ModuleOp"> {
  let summary = "Gives 2:4 weights a kernel apart from others of their shape";
}

def GpuAddVariantsPass : Pass<"kiln-gpu-add-variants", "::mlir::ModuleOp"> {
  let summary = "As kiln-add-variants, by the GPU's cost model";
  let dependentDialects = ["KilnDialect", "::mlir::arith::ArithDialect"];
}

def GpuSelectSchedulePass : Pass<"kiln-gpu-select-schedule", "::mlir::ModuleOp"> {
  let summary = "Chooses how each kernel is shared among blocks and threads";
  let description = [{
    Gives each kernel that has none a `#kiln.schedule`. Attention that is to
    run as a `map` is lowered to linalg here.
  }];
  let dependentDialects = [
    "KilnDialect", "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect",
    "::mlir::scf::SCFDialect"
  ];
}

def GpuVerifySchedulePass : Pass<"kiln-gpu-verify-schedule", "::mlir::ModuleOp"> {
  let summary = "Refuses a schedule that does not suit its kernel or GPU";
}

def GpuPrepareContractionsPass
    : Pass<"kiln-gpu-prepare-contractions", "::mlir::ModuleOp"> {
  let summary = "Splits contractions along their depth, and packs their weights";
  let description = [{
    A contraction whose schedule has `slices` becomes two kernels: one computes
    the sums of each slice, and a map adds them up in order and runs the
    epilogue. With `pack`, constant weights become panels as wide as a task.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::linalg::LinalgDialect"];
}

def GpuGuardAttentionPass : Pass<"kiln-gpu-guard-attention", "::mlir::ModuleOp"> {
  let summary = "Finds the heads in which causal attention cannot skip keys";
  let description = [{
    A kernel that would skip later keys gets one before it, which finds the heads
    that have a value that is not finite, or under `added_mask` such a key. In
    those heads every block reads every key, as the unfused graph does.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::linalg::LinalgDialect"];
}

def GpuGenerateKernelsPass : Pass<"kiln-gpu-generate-kernels", "::mlir::ModuleOp"> {
  let summary = "Turns each kernel into the code of one thread";
  let description = [{
    Replaces each kernel on tensors, the sequential ones included, by a function
    on buffers whose task is a block of threads. The function says how many
    threads and how much shared memory a block has, and each launch gets its
    number of blocks and its scratch size.
  }];
  let dependentDialects = [
    "::kiln::tile::TileDialect", "::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect",
    "::mlir::affine::AffineDialect", "::mlir::gpu::GPUDialect",
    "::mlir::math::MathDialect", "::mlir::memref::MemRefDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"
  ];
}

def GpuExpandMathPass : Pass<"kiln-gpu-expand-math"> {
  let summary = "Spells out the functions that a GPU has no instruction for";
  let description = [{
    Replaces `math` ops and `arith.remf`, a lane at a time, by range reductions
    and series, so that no kernel needs libdevice. docs/gpu.md states their
    errors.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"
  ];
}

def LowerToNVVMPass : Pass<"kiln-lower-to-nvvm", "::mlir::ModuleOp"> {
  let summary = "Lowers kernels on buffers to the LLVM and NVVM dialects";
  let description = [{
    Each kernel becomes an entry `kiln_NAME`. Its parameters are a pointer for
    each buffer, the sizes, the scratch and then its tensor maps.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect",
    "::mlir::arith::ArithDialect", "::mlir::cf::ControlFlowDialect",
    "::mlir::gpu::GPUDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::ub::UBDialect", "::mlir::vector::VectorDialect"
  ];
}

def VerifyNVVMPass : Pass<"kiln-verify-nvvm", "::mlir::ModuleOp"> {
  let summary = "Checks that kernels can become PTX that stands alone";
  let description = [{
    Refuses an op that was left unlowered, a function that nothing defines, and
    a block that is too large for the GPU.
  }];
}
