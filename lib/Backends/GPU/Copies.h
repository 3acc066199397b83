// Brings tiles from global memory to registers or to shared memory.

#pragma once

#include "WarpBuilder.h"

#include <map>

namespace kiln::gpu {

/// The least that a `cp.async` moves.
constexpr int64_t kMinCopyBytes = 4;

/// An address or a part of one, and whether it exists. Null is true.
struct Place {
  Dim address;
  Value exists;
};

/// Reads this thread's fragment of a tile. Whatever lies outside the matrix
/// reads as zero. What a loop does not change is computed before it.
class Reader {
public:
  Reader(WarpBuilder &t, const GlobalTile &tile, const Layout &fragment);
  /// Reads in whole chunks, side by side, as a copy to shared memory does.
  Reader(WarpBuilder &t, const GlobalTile &tile);

  /// An element for each register.
  Values load() const { return load(sureRun); }
  /// Starts a copy, as part of the next group of `cp.async`. If there is an
  /// `unaligned`, it does the work where rows are not whole chunks.
  void copy(const SharedTile &target,
            function_ref<void()> unaligned = nullptr) const;

private:
  /// What each coordinate adds to an address.
  using Places = std::map<int64_t, Place>;

  Places locate(Axis side, int64_t run) const;
  /// Calls `body` for each `run` registers, with the first of them.
  void forEachRun(int64_t run,
                  function_ref<void(int64_t, const Place &)> body) const;
  Values load(int64_t run) const;
  void copyRuns(const SharedTile &target, int64_t run) const;

  WarpBuilder &t;
  const GlobalTile &tile;
  Layout fragment;
  /// The registers that one access is sure to be able to fill.
  int64_t sureRun;
};

/// Has TMA copy a tile, and count its bytes on `barrier`.
void copyBoxes(WarpBuilder &t, const GlobalTile &tile, const SharedTile &target,
               Value barrier);

} // namespace kiln::gpu
