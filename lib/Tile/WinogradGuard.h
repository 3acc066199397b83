// Finds the blocks for which Winograd's algorithm would change the answer.
//
// The transforms mix all inputs of a block, so each output's rounding error
// follows the whole block, where that of the direct form follows the output's
// own window. A no-data pixel of -9999 would blur its neighbours, and a NaN
// would spoil them.
//
// So the inputs of a block are cut into cells of 2x2 pixels, of which each
// window holds one whole. A cell's energy is the sum of (input * gain)^2, where
// a channel's gain says how much the filters make of it. A block is uneven if
// one cell has far less energy than all together, or if that sum is not finite:
// it overflows long before the transforms could.
//
// It is uneven too if a few channels have nearly all the energy, as a band of
// no-data has. They would hide an outlier from the filters that ignore them.

#pragma once

#include "TileEmitter.h"

#include "kiln/Tile/Winograd.h"

namespace kiln::codegen {

/// Whether the block whose first output is at `corner` is uneven, as a tile of
/// one boolean. It takes `width` channels at a time.
Value isUneven(TileBuilder &b, const Contraction &contraction,
               const Winograd &winograd, Value gains, const Point &corner,
               int64_t width);

/// Some channels of the pixel at `start` of the convolution's image.
Value loadPixel(TileBuilder &b, const Contraction &contraction,
                const Dim &start, const Sweep &channels);

/// Where `memory` is at a point whose indices are all the same for the tile.
Dim locate(const StridedAccess &memory, const Point &point);

/// `x * y + z`, which a target may round once.
Value multiplyAdd(TileBuilder &b, Value x, Value y, Value z);

} // namespace kiln::codegen
