// What a target tells an algorithm about one kernel: the sizes of its tiles,
// and how they are shared out among tasks. A target derives it from the
// kernel's schedule. It says nothing of vectors, warps or instructions.

#pragma once

#include "kiln/Tile/Winograd.h"

#include <variant>

namespace kiln::codegen {

/// A map's result is cut into items, within which every reduction stays the
/// same: a row of a softmax, or one element of an elementwise chain.
struct MapTiling {
  /// Neighbouring elements that belong together, and are loaded as one.
  int64_t width;
  /// The items in a tile, or the runs of `width` items where these are
  /// neighbours.
  int64_t items = 1;
  /// The parts in a tile that share out the terms and elements of each item.
  int64_t team = 1;
  /// A task loops over so many rows and columns, and its tiles stay within a
  /// row. With none, a task is one tile, which runs on from row to row.
  std::optional<std::array<int64_t, 2>> task = std::nullopt;
  /// The strips in which a task walks its last row loop, or 0.
  int64_t strip = 0;
  /// Copies of the body of a loop over tiles.
  int64_t unroll = 1;
  /// The bytes in each of a reduction's accumulators, which take turns. With 0,
  /// it has one, as wide as the tile.
  int64_t accumulatorBytes = 0, accumulators = 1;
};

/// How one side of a result is cut into blocks.
struct BlockSide {
  /// A block has up to `size` elements, in whole `unit`s but for the last.
  int64_t size, unit;
  /// Whether some units give up an element, so that none is a short remainder.
  bool evensOut = false;
};

/// Which blocks neighbouring tasks take.
enum class BlockOrder : uint8_t {
  RowMajor,
  ColumnMajor,
  /// Down a band of rows and then across, so that the tasks which run together
  /// share both operands.
  Banded
};

/// The kernel's last arguments are a byte that says whether its weights are
/// even, and their sums. A unit of a block is two rows, or two panels.
struct StrassenTiling {
  /// The rows and the terms of A that lie together once they are staged.
  int64_t height, run;
  /// A block with fewer takes the direct form.
  int64_t fewestRows;
  bool prefetches;
};

struct ContractionTiling {
  BlockSide rows, columns;
  /// The terms in one step along K.
  int64_t k;
  BlockOrder order = BlockOrder::RowMajor;
  /// Sums of f32 over more steps than this are added up in f64.
  std::optional<int64_t> maxSteps = std::nullopt;
  /// Whether a dynamic K that fits one step gets code with no loop.
  bool specialisesOneStep = false;
  /// For the `tile.dot`, which the target's own lowering reads.
  Attribute dot = nullptr;
  std::optional<StrassenTiling> strassen = std::nullopt;
};

/// The kernel's last argument holds the transformed weights, in panels of one
/// unit of columns.
struct WinogradTiling {
  Winograd winograd;
  /// The rows of the products are blocks of outputs.
  BlockSide blocks, columns;
  BlockOrder order = BlockOrder::RowMajor;
  /// The channels that a transform takes at once.
  int64_t width;
  /// For the products of a point, and for those of the direct form.
  Attribute dot = nullptr, directDot = nullptr;
};

struct AttentionTiling {
  /// A tile has one unit of a task's queries.
  BlockSide queries;
  /// The keys in a step, and the features of a tile of keys and one of values.
  int64_t keys, keyFeatures, valueFeatures;
  /// A step that ends early has a shorter tile, which starts at a multiple of
  /// this, and keys that a mask hides are skipped. With 0, every step has all
  /// its keys, and those that do not exist are hidden.
  int64_t keyUnit = 0;
  /// Whether the operands are widened to the type of the sums. If not, the
  /// weights are rounded to the type of the values.
  bool widens = false;
  /// Whether the running sums of a task's only tile are values that its loop
  /// carries, and not memory.
  bool carries = false;
  /// Whether exponentials are approximate powers of two.
  bool usesExp2 = false;
  Attribute dot = nullptr;
};

/// The queries of a tile are tokens of one sequence, times the heads that share
/// a head of the cache. A step of keys lies within a block.
struct PagedTiling {
  AttentionTiling tokens;
  /// For a sequence with one token, whose keys come straight from memory.
  std::optional<AttentionTiling> oneToken = std::nullopt;
};

/// For a scatter, a scan, a sort, or a write to a paged cache.
struct SequentialTiling {
  /// The columns of a tile run along the last axis, or that of a sort.
  int64_t rows, columns;
  /// A task takes tiles until it has about this many elements, and at least
  /// one.
  int64_t taskElements = 0;
  /// A scatter shares out its axis too, until it has this many tiles.
  int64_t wantedTiles = 0;
  /// Whether a sort is a bitonic network, and not a heap.
  bool usesNetwork = false;
};

/// How a scatter, a scan or a sort sees its input: [outer, length, inner].
struct AxisShape {
  /// None for any other op.
  static std::optional<AxisShape> of(Operation *op, ShapeAnalysis &shapes);

  Dim outer, length, inner;
};

struct Tiling {
  std::variant<MapTiling, ContractionTiling, WinogradTiling, AttentionTiling,
               PagedTiling, SequentialTiling>
      algorithm;
  /// For the border of a padded result.
  MapTiling border{1};
};

/// None leaves the kernel as it is.
using GetTiling = function_ref<std::optional<Tiling>(KernelAnalysis &)>;

/// Replaces kernels on tensors by tile kernels, and gives their launches the
/// number of tasks.
void tileKernels(ModuleOp module, GetTiling getTiling);
/// The same for the kernels that are one sequential op.
void tileSequentialKernels(ModuleOp module, GetTiling getTiling);

/// Gives each attention that could skip keys a kernel before it, which has no
/// schedule yet. That finds the heads in which none may be skipped, since a
/// weight of 0 times a value that is not finite is NaN.
void guardAttention(ModuleOp module, GetTiling getTiling);

} // namespace kiln::codegen
