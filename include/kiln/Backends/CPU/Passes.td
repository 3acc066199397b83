// The passes that turn kernels in linalg into tiled vector loops for a CPU.

include "mlir/Pass/PassBase.td"

def SeparateSparsePass : Pass<"kiln-separate-sparse", "::mlir::ModuleOp"> {
  let summary = "Gives sparse weights a kernel apart from dense ones";
  let description = [{
    Layers of one shape share a kernel, and so a schedule. Where only some of a
    contraction's launches have weights with many zeros, those get a copy.
  }];
}

def AddVariantsPass : Pass<"kiln-add-variants", "::mlir::ModuleOp"> {
  let summary = "Gives contractions a kernel of their own for few rows";
  let description = [{
    Where a contraction's rows are dynamic, and the cost model expects a schedule
    for one row, for a few or for their typical number to be clearly faster, the
    kernel gets a copy marked `kiln.max_rows`. An `arith.select` chooses among
    the launches, of which the host program runs one.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::arith::ArithDialect"];
}

def SelectSchedulePass : Pass<"kiln-select-schedule", "::mlir::ModuleOp"> {
  let summary = "Chooses tile sizes and loop order for each kernel";
  let description = [{
    Gives each kernel that has none a `#kiln.schedule`, from a model of the
    target's registers and caches. The passes after this one only obey it.
  }];
  let dependentDialects = ["KilnDialect"];
}

def VerifySchedulePass : Pass<"kiln-verify-schedule", "::mlir::ModuleOp"> {
  let summary = "Refuses a schedule that does not suit its kernel or target";
}

def PackOperandsPass : Pass<"kiln-pack-operands", "::mlir::ModuleOp"> {
  let summary = "Lays a contraction's right operand out as its tile reads it";
  let description = [{
    Where a schedule says `pack`, the operand becomes `[batch..., panel,
    K..., column]`, with the last panel padded with zeros. A constant is
    packed now, straight from whatever transposed or sliced form it has.
    Anything else is packed by a kernel of its own. For a Winograd schedule,
    the weights are transformed, and floats are also kept as they are, for the
    blocks that it computes directly. Quantised and sparse weights are encoded
    for their instruction, in as few bits as the schedule says.
  }];
  let dependentDialects = [
    "KilnDialect", "::mlir::linalg::LinalgDialect", "::mlir::scf::SCFDialect"
  ];
}

def CpuGuardAttentionPass : Pass<"kiln-cpu-guard-attention", "::mlir::ModuleOp"> {
  let summary = "Finds the heads in which attention cannot skip hidden keys";
  let description = [{
    A kernel that would skip keys gets one before it, which finds the heads that
    have a value that is not finite, or under a mask such a key. In those heads
    every task reads every key, as the unfused graph does.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::linalg::LinalgDialect"];
}

def CpuChainPass : Pass<"kiln-cpu-chain", "::mlir::ModuleOp"> {
  let summary = "Runs neighbouring kernels as one, a band of rows at a time";
  let description = [{
    Where a product alone reads a tensor of over twice the second cache, the
    kernel that writes the tensor and the product become one tile kernel. Each
    task keeps its band of the tensor in scratch.
  }];
  let options = [
    Option<"cacheBytes", "cache-bytes", "int64_t", "0",
           "The size of that cache, in place of the target's">
  ];
  let dependentDialects = [
    "::kiln::tile::TileDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"
  ];
}

def CpuTilePass : Pass<"kiln-cpu-tile", "::mlir::ModuleOp"> {
  let summary = "Turns each kernel into one task's tiles";
  let description = [{
    Runs the algorithm that each kernel's schedule names, with the tiles that it
    gives, and tells each launch its number of tasks.
  }];
  let dependentDialects = [
    "::kiln::tile::TileDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"
  ];
}

def CpuTileSequentialPass : Pass<"kiln-cpu-tile-sequential", "::mlir::ModuleOp"> {
  let summary = "Does the same for a scatter, a scan, a sort or an op on a paged cache";
  let description = [{
    These kernels have no schedule. Their tiles follow from their shapes.
  }];
  let dependentDialects = [
    "::kiln::tile::TileDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"
  ];
}

def CpuSumInLoopsPass : Pass<"kiln-cpu-sum-in-loops", "::mlir::ModuleOp"> {
  let summary = "Has a loop carry the sums of long rows, instead of the rows";
  let description = [{
    Where a loop only adds to a tile, and only the sums of its rows are used
    afterwards, each step reduces its own terms.
  }];
  let dependentDialects = ["::mlir::memref::MemRefDialect"];
}

def CpuTrimTilesPass : Pass<"kiln-cpu-trim-tiles", "::mlir::ModuleOp"> {
  let summary = "Lets a kernel skip the part of a tile that its masks turn off";
  let description = [{
    A reduction of rows that repeat one value beyond some extent gets that as its
    `length`, and takes the rest in one step. The extents of a store move before
    the loops and products that precede it, which then compute nothing beyond them.
  }];
  let dependentDialects = ["::mlir::memref::MemRefDialect"];
}

def CpuPrefetchRowsPass : Pass<"kiln-cpu-prefetch-rows", "::mlir::ModuleOp"> {
  let summary = "Fetches the next rows while one is stored";
  let description = [{
    The rows are views whose offsets follow from the task or from the counter of a loop, as
    in a softmax or a norm that is written in Python. Each gets a `tile.prefetch` of its next place.
  }];
}

def CpuStageOperandsPass : Pass<"kiln-cpu-stage-operands", "::mlir::ModuleOp"> {
  let summary = "Copies operands to scratch, in the order of the register tile";
  let description = [{
    For a `tile.dot` whose schedule says `stage`, the task's rows of the left
    operand are copied, tile by tile. For one that says `pack`, the whole right
    operand becomes panels, unless it is panels already. Ops that convert or transpose
    an operand move into the copy, which is a `tile.cached` before the loops.
    A product with no schedule only has its narrow floats widened, so that its copies hold f32.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect"];
}

def CpuFuseEpiloguePass : Pass<"kiln-cpu-fuse-epilogue", "::mlir::ModuleOp"> {
  let summary = "Moves what follows a loop of products into its last step";
  let description = [{
    The sums then wait in scratch only between steps, and the epilogue runs on
    the registers.
  }];
  let dependentDialects = ["::mlir::memref::MemRefDialect"];
}

def CpuLowerTilesPass : Pass<"kiln-cpu-lower-tiles", "::mlir::ModuleOp"> {
  let summary = "Turns each tile kernel into loops over vectors";
  let description = [{
    A `tile.dot` becomes loops around a register tile. Other tiles are computed
    where they are needed, a vector at a time, or are kept in scratch.
  }];
  let dependentDialects = [
    "KilnDialect", "::mlir::affine::AffineDialect", "::mlir::amx::AMXDialect",
    "::mlir::LLVM::LLVMDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"
  ];
}

def CpuSpellOutPass : Pass<"kiln-cpu-spell-out", "::mlir::ModuleOp"> {
  let summary = "Replaces VNNI, AVX-512 BF16 and AMX by plain arithmetic";
  let description = [{
    For tests, and in no pipeline. Run it after the `loops` stage and name
    another target, and a CPU that lacks those instructions runs the kernels.
  }];
  let dependentDialects = [
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"
  ];
}
