// The algorithms, each written once on tiles. Each function builds the body of
// task number `task`, and returns the number of tasks in the sizes of the
// kernel on tensors.

#pragma once

#include "kiln/Tile/Blocks.h"
#include "kiln/Tile/TileBuilder.h"
#include "kiln/Tile/Tiling.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::codegen {

Dim buildTask(TileBuilder &b, const MapTiling &tiling, const Dim &task);
Dim buildTask(TileBuilder &b, const ContractionTiling &tiling, const Dim &task);
Dim buildTask(TileBuilder &b, const WinogradTiling &tiling, const Dim &task);
Dim buildTask(TileBuilder &b, const AttentionTiling &tiling, const Dim &task);
Dim buildTask(TileBuilder &b, const PagedTiling &tiling, const Dim &task);
Dim buildTask(TileBuilder &b, const SequentialTiling &tiling, const Dim &task);

/// These compute some rows of a result, with all their columns. Those of a
/// depthwise convolution are whole lines.
void buildRows(TileBuilder &b, const MapTiling &tiling, const Span &rows);
void buildRows(TileBuilder &b, const ContractionTiling &tiling,
               const Span &rows);

/// Adds the tasks for the border of a padded result, if there is one, to those
/// that `buildInterior` builds and counts.
Dim buildWithBorder(TileBuilder &b, const Tiling &tiling, const Dim &task,
                    function_ref<Dim(const Dim &task)> buildInterior);
Value getBorderValue(TileBuilder &b, tensor::PadOp pad);

/// The sums of one block of a contraction, whose tiling asks for that.
Value multiplyByStrassen(TileBuilder &b, const Contraction &contraction,
                         const ContractionTiling &tiling, const Span &rows,
                         const Span &columns);

/// Fills the border of a result that `pad` surrounds.
Dim buildBorder(TileBuilder &b, tensor::PadOp pad, const MapTiling &tiling,
                const Dim &task);

/// On an attention: which of its kernel's arguments is NaN for each head in
/// which no key may be skipped.
constexpr llvm::StringLiteral kGuardAttr = "guard";

} // namespace kiln::codegen
