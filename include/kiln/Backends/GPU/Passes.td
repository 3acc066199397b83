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
  let summary = "Splits contractions along K, and packs or encodes their weights";
  let description = [{
    A contraction whose schedule has `slices` becomes two kernels: one computes
    the sums of each slice, and a map adds them up in order and runs the
    epilogue. With `pack`, constant weights become panels as wide as a task.
    With `bits` or `sparse`, they become words in one more argument.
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

def GpuTilePass : Pass<"kiln-gpu-tile", "::mlir::ModuleOp"> {
  let summary = "Turns each kernel with a schedule into the tiles of one block";
  let dependentDialects = [
    "::kiln::tile::TileDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect"
  ];
}

def GpuDropChecksPass : Pass<"kiln-gpu-drop-checks", "::mlir::ModuleOp"> {
  let summary = "Erases each `scf.if` that is marked `tile.check`, with its condition";
}

def GpuReuseLoadsPass : Pass<"kiln-gpu-reuse-loads", "::mlir::ModuleOp"> {
  let summary = "Loads each tile of an operand once, whatever is stored in between";
}

defvar GpuBlockDialects = [
  "::kiln::block::BlockDialect", "KilnDialect", "::mlir::memref::MemRefDialect",
  "::mlir::scf::SCFDialect"
];

def GpuNormalizeLoopsPass : Pass<"kiln-gpu-normalize-loops", "::mlir::ModuleOp"> {
  let summary = "Makes the places that a loop reads follow from the number of its step";
  let description = [{
    Each loop around a product or an `async` store counts from 0 in steps of 1. An integer
    to which every step adds the same, such as a pointer, is computed from that count.
  }];
  let dependentDialects = GpuBlockDialects;
}

def GpuLowerControlsPass : Pass<"kiln-gpu-lower-controls", "::mlir::ModuleOp"> {
  let summary = "Turns shared buffers, `async` stores and chosen layouts into `block` ops";
  let description = [{
    A product reads a shared buffer in place, if nothing writes it in between. For any other
    use, a load from it is kept in registers.
  }];
  let dependentDialects = GpuBlockDialects;
}

def GpuStageOperandsPass : Pass<"kiln-gpu-stage-operands", "::mlir::ModuleOp"> {
  let summary = "Puts the operands of each `tile.dot` where its instruction reads them";
  let description = [{
    Each product becomes a `block.dot`. A loaded or gathered operand is copied to shared memory,
    before the loops that do not change it. A computed one is stored there, also before
    such loops, or stays in registers. A product with no schedule gets the fastest
    instruction that its types, its sizes and the kernel's warps allow.
  }];
  let dependentDialects = GpuBlockDialects;
}

def GpuSpecializeWarpsPass : Pass<"kiln-gpu-specialize-warps", "::mlir::ModuleOp"> {
  let summary = "Moves a loop's copies to one more warp, which has TMA fill a ring";
  let description = [{
    Takes the first loop whose products ask for `tma`, if it lies in no other loop, its
    tiles are boxes and its kernel has no `block.warps`. Any other is left to `kiln-gpu-pipeline-loops`. Products of a single
    step need no loop.
  }];
  let dependentDialects = GpuBlockDialects;
}

def GpuPipelineLoopsPass : Pass<"kiln-gpu-pipeline-loops", "::mlir::ModuleOp"> {
  let summary = "Starts a loop's copies several steps before their products";
  let description = [{
    Each buffer becomes a ring of as many slots as the loop's `tile.stages` or its products'
    schedule say, or as fit. A loop is left as it is if the place of a tile depends on what it
    carries, or if it uses a buffer outside the step that fills it. In a kernel with no schedule,
    copies that may be boxes go by TMA if the products ask for it.
  }];
  let dependentDialects = GpuBlockDialects;
}

def GpuWidenLongSumsPass : Pass<"kiln-gpu-widen-long-sums", "::mlir::ModuleOp"> {
  let summary = "Adds products of more than 32,768 terms up in f64, 4,096 at a time";
  let dependentDialects = GpuBlockDialects;
}

def GpuAssignLayoutsPass : Pass<"kiln-gpu-assign-layouts", "::mlir::ModuleOp"> {
  let summary = "Says which thread holds each element of a tile";
  let description = [{
    Gives a `block.layout` to each op that keeps or stores a tile and has none. A tile that
    is needed in another layout goes through shared memory. Each `tile.reduce` becomes a
    `block.fold` within warps, which then meet in shared memory.
  }];
  let dependentDialects = GpuBlockDialects;
}

def GpuPlanSharedPass : Pass<"kiln-gpu-plan-shared", "::mlir::ModuleOp"> {
  let summary = "Gives each `block.alloc` a place that is free while it is in use";
}

def GpuPlaceBarriersPass : Pass<"kiln-gpu-place-barriers", "::mlir::ModuleOp"> {
  let summary = "Adds a barrier wherever one thread could overtake another's access";
  let dependentDialects = GpuBlockDialects;
}

defvar GpuThreadDialects = [
  "::kiln::tile::TileDialect", "::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect",
  "::mlir::affine::AffineDialect", "::mlir::gpu::GPUDialect",
  "::mlir::math::MathDialect", "::mlir::memref::MemRefDialect",
  "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"
];

def GpuLowerTilesPass : Pass<"kiln-gpu-lower-tiles", "::mlir::ModuleOp"> {
  let summary = "Turns each tile kernel into the code of one thread";
  let description = [{
    The new function says how many threads and how much shared memory a block has, and
    which tensor maps it takes.
  }];
  let dependentDialects = GpuThreadDialects;
}

def GpuTileSequentialPass : Pass<"kiln-gpu-tile-sequential", "::mlir::ModuleOp"> {
  let summary = "Turns each scatter, scan, sort and op on a paged cache into one block's tiles";
  let description = [{
    These kernels have no schedule. Their tiles and warps follow from their shapes.
  }];
  let dependentDialects = [
    "::kiln::tile::TileDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"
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
    "::mlir::LLVM::LLVMDialect", "::mlir::arith::ArithDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"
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
