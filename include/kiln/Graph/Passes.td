// The passes that rewrite a model's graph and cut it into kernels.

include "mlir/Pass/PassBase.td"

def CheckShapesPass : Pass<"kiln-check-shapes", "::mlir::func::FuncOp"> {
  let summary = "Has the run check what shapes alone cannot prove";
  let description = [{
    Adds a `kiln.assert` for each condition on sizes that an op needs and that
    the symbolic shapes leave open, and a range check for the indices of each
    `kiln.gather`. Later passes rely on these conditions, and no kernel reads
    outside its buffers because of them.
  }];
  let dependentDialects = ["KilnDialect"];
}

def FusePass : Pass<"kiln-fuse", "::mlir::ModuleOp"> {
  let summary = "Groups ops into kernels";
  let description = [{
    Moves every op that computes a tensor into a function of `module @kernels`
    and calls that with `kiln.launch`. Equal kernels are kept once. A kernel
    holds at most one matmul, convolution, pooling, attention, norm, softmax or
    reduction, and around it:

    - the pointwise ops that consume its result (bias, activation, residual);
    - the transposes, slices and broadcasts of its operands;
    - for a norm, softmax or reduction, the ops that produce its input;
    - the padding that the next convolution or pooling needs, marked `in_place`.

    Chains of pointwise and shape ops form kernels of their own. An op is never
    fused into a user that would compute its elements more than once.

    A value that several kernels need is one more result of the first of them, if that
    reads it at its own positions. So a matmul can store its sums both before and after
    an activation, and a norm the sum that it normalises.
  }];
  let options = [
    Option<"fuse", "fuse", "bool", "true",
           "Whether a kernel may hold more than one op">
  ];
  let dependentDialects = ["KilnDialect"];
}

def RecognizePass : Pass<"kiln-recognize", "::mlir::func::FuncOp"> {
  let summary = "Finds attention, GELU, norms and softmax spelled in primitives";
  let description = [{
    Expects folded constants and no common subexpressions. Operands may come in
    either order and products in any association. A constant of a formula must
    be exact up to the rounding of its element type, and a layer is left alone
    if its intermediate results have other uses.

    Attention takes its scale from the scores, the query and the key. Added
    masks are summed. A `kiln.select` of the scores becomes a boolean mask if
    it fills in -inf, or if it is the only mask and fills in -1e9 or less; in
    that case a row without visible keys still averages the values. Repeated
    key and value heads become grouped heads, and a mask that hides nothing is
    dropped.

    A mask that hides exactly the later keys becomes `causal`. If it was added
    to the scores, the op keeps its number as `added_mask`. A kernel then adds
    that wherever a key or value is not finite, and skips no key.
  }];
  let dependentDialects = ["KilnDialect"];
}

def RefineShapesPass : Pass<"kiln-refine-shapes", "::mlir::ModuleOp"> {
  let summary = "Makes types as static as the arguments allow";
  let description = [{
    Carries sizes that have become known, as through `--shape`, into the types
    of `kiln` ops, `tensor.empty`, linalg ops and each function's results. Any
    other op keeps its operand types through a `tensor.cast`. Reports an op whose
    operands no longer fit.
  }];
  let dependentDialects = ["KilnDialect"];
}

def FoldConstantsPass : Pass<"kiln-fold-constants", "::mlir::ModuleOp"> {
  let summary = "Computes what is known at compile time";
  let description = [{
    Does what `kiln-refine-shapes` does, and evaluates every subgraph of
    constants, freeing the weights that it no longer needs as it goes. Each size
    becomes a constant or an expression of the symbols, so no tensor stays alive
    for its shape alone. Assertions that provably hold are dropped.

    Two things are left to the kernel that reads them: a large tensor that a
    broadcast, iota or pad makes from a small one, and the transpose of a large
    weight that only matrix products use.
  }];
  let dependentDialects = ["KilnDialect"];
}

def SimplifyPass : Pass<"kiln-simplify", "::mlir::ModuleOp"> {
  let summary = "Applies algebraic identities";
  let description = [{
    - Drops ops that change nothing, and expands simple powers.
    - Composes reshapes, transposes, slices and casts.
    - Sinks broadcasts below pointwise ops, or leaves them implicit.
    - Turns a gather of evenly spaced indices into a slice, and decides
      comparisons of such indices.
    - Moves pads into convolutions and poolings, and batch norms and constant
      scales into weights.
    - Applies a gate for each channel to the weights of the 1x1 convolution
      after it, where those are much smaller than the image.
    - Reshapes a stored tensor in place of its slice, joins a transpose to the
      shuffle before it, and orders a convolution's filters as the pixel shuffle
      after it reads them.
    - Dequantises after the ops that only move or pick elements, and quantises
      before them. Drops a round trip through floats, and folds the conversions
      of constants other than weights and tables.

    NaN and infinity keep their places. `x + 0` may keep the sign of a zero, and
    constants after an `f32` or `f64` convolution or matrix product are
    reassociated, as is a gate before one. The rewrites rely on the assertions
    of `kiln-check-shapes`.
  }];
  let options = [
    Option<"forFusion", "for-fusion", "bool", "true",
           "Also move ops across reshapes, to share a kernel or save a copy">
  ];
  let dependentDialects = ["KilnDialect"];
}

def ChannelsLastPass : Pass<"kiln-channels-last", "::mlir::ModuleOp"> {
  let summary = "Makes channels the innermost dimension of images";
  let description = [{
    Every convolution becomes `channels_last`. The poolings, pointwise ops,
    pads, slices, concatenations, gathers, broadcasts, reductions and norms
    around them follow wherever that transposes fewer elements, or as many.
  }];
  let dependentDialects = ["KilnDialect"];
}

def SplitImageNormsPass : Pass<"kiln-split-image-norms", "::mlir::ModuleOp"> {
  let summary = "Lets group and instance norms follow any layout";
  let description = [{
    Replaces a group or instance norm of `f32` or `f64` near a convolution by
    means over each channel's pixels, a small step for each group, and pointwise
    ops on the image. The variance is the mean of centred squares.
  }];
  let dependentDialects = ["KilnDialect"];
}

def SplitContextsPass : Pass<"kiln-split-contexts", "::mlir::ModuleOp"> {
  let summary = "Shares a long context among tasks when tokens are few";
  let description = [{
    Gives each `kiln.paged_attention` a number of parts, which the host computes
    from the tokens and the width of the table, and merges them with
    `kiln.merge_attention`. Static sizes that call for one part are left alone.
  }];
  let dependentDialects = ["KilnDialect"];
}

def ExpandGathersPass : Pass<"kiln-expand-gathers", "::mlir::ModuleOp"> {
  let summary = "Turns gathers along rows into copies";
  let description = [{
    On a target with vectors, a gather along the last axis whose constant indices
    repeat each element, or are mostly one run, becomes a concatenation.
  }];
  let dependentDialects = ["KilnDialect"];
}

def SwapOperandsPass : Pass<"kiln-swap-operands", "::mlir::ModuleOp"> {
  let summary = "Lets a product with few rows read its weights where they lie";
  let description = [{
    Rewrites `x @ transpose(w)` as `transpose(w @ transpose(x))`, where `w` is no
    constant and `x` has few rows. A target that packs right operands then copies
    the rows of `x`, and not all of `w`. On other targets it does nothing.
  }];
  let dependentDialects = ["KilnDialect"];
}

def MergeProjectionsPass : Pass<"kiln-merge-projections", "::mlir::ModuleOp"> {
  let summary = "Computes query, key and value with one matrix product";
  let description = [{
    Merges the matmuls of one tensor, and their biases, if each has a constant
    or quantised weight of its own,
    all are then split into heads of one size, and no
    attention lies between them. Each result becomes a slice of the merged one,
    which `kiln-simplify` lets its users read in place.
  }];
  let dependentDialects = ["KilnDialect"];
}

def QuantizePass : Pass<"kiln-quantize", "::mlir::ModuleOp"> {
  let summary = "Rounds a float model's weights, and its activations";
  let description = [{
    Does what the module's `kiln.quantize` asks for. A layer is a constant that
    matmuls or convolutions multiply by, or a large table that is gathered from.
    Each becomes dequantised levels, and `kiln.layers` reports on them in order.
    `kiln.layer_schemes` overrides the scheme of each.

    With `kiln.observe`, the pass only adds the layers' inputs to the results.
    `kiln.ranges` then gives a least value, a greatest value and an error for
    each of those, by which `int8` rounds them.
  }];
  let dependentDialects = ["KilnDialect"];
}

def NarrowContractionsPass
    : Pass<"kiln-narrow-contractions", "::mlir::ModuleOp"> {
  let summary = "Multiplies quantised weights without widening them";
  let description = [{
    A matmul or convolution with a dequantised constant becomes a
    `kiln.quantized_matmul`, `kiln.quantized_conv` or `kiln.grouped_matmul`.
    Zero points, scales and the bias become pointwise ops on its sums, and the
    scale of a `kiln.quantize` that follows is folded into those.

    An input that is dequantised from 8 bits is multiplied exactly. Any other
    stays a float, unless `kiln.activations` on the weight lets it be rounded as
    the model runs: `i16`, `i8`, `i8_groups` or `sign`. A GPU rounds only for
    `i8` and `sign`. Other dequantised constants are folded.

    On a CPU, an integer matmul of two tensors of bytes becomes a
    `kiln.quantized_matmul` even if neither is a constant.
  }];
  let dependentDialects = ["KilnDialect"];
}

def WidenArithmeticPass : Pass<"kiln-widen-arithmetic", "::mlir::ModuleOp"> {
  let summary = "Keeps f32 between the steps of 16-bit arithmetic";
  let description = [{
    An `f16` or `bf16` result becomes `f32` if all of its users are arithmetic,
    comparisons or casts to `f32`, or only pass elements on to such ops. It is
    rounded, for all of its users, if one is a matmul, convolution, pooling,
    attention, scan, sort or any other cast, or if it leaves its block. A cast
    marked `optional`, with which an importer ends an operator, counts as
    arithmetic.

    A matmul, convolution or pooling keeps its 16-bit types, and is followed by
    a cast that `kiln-to-linalg` gives the unrounded totals.

    A scatter that adds or multiplies floats does so in `f32`, and in `f64` if it
    may have over 256 indices.
  }];
  let dependentDialects = ["KilnDialect"];
}

def ConvertPrecisionPass : Pass<"kiln-convert-precision", "::mlir::ModuleOp"> {
  let summary = "Runs an f32 model's contractions in 16 bits";
  let description = [{
    Does what the module's `kiln.precision` asks for. With `f16` or `bf16`,
    matmul, convolution and attention take and give that type, and the tensors
    that they read are stored in it. Everything else still computes in `f32`,
    and inputs and outputs keep their types. A float attention mask is clamped,
    so that finite values stay finite.

    A contraction stays in `f32` if a constant that it reads is outside the
    type's range, or if its result goes on to a sine, cosine, tangent, rounding,
    remainder or cast to an integer with no other layer in between.

    `tf32` only marks the module with `kiln.tf32`, for GPU code generation.
  }];
  let dependentDialects = ["KilnDialect"];
}
