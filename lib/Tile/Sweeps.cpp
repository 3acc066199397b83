// Covers the points of a nest of loops with tiles.

#include "TileEmitter.h"

namespace kiln::codegen {

Sweep Sweep::of(ArrayRef<Loop> loops, int64_t size, int64_t run) {
  Sweep sweep{Loops(loops), size};
  if (loops.size() > 1 && !isMultiple(loops.back().size, run)) {
    sweep.unpadded = loops.back().size;
    sweep.loops.back().size = roundUp(loops.back().size, run);
  }
  return sweep;
}

Sweep Sweep::from(const Dim &first) const {
  return over({first, getExtent(getCount(), first, size)});
}

Sweep Sweep::over(const Span &points) const {
  Sweep sweep = *this;
  sweep.span = points;
  return sweep;
}

Values
forEachTile(LoopBuilder &b, const Sweep &sweep, const Span &span,
            int64_t unroll, ValueRange carried,
            function_ref<Values(const Sweep &, int64_t, ValueRange)> body) {
  auto [tiles, left] = b.divide(span.count, sweep.size);
  auto visit = [&](const Dim &tile, const Dim &count, int64_t copy,
                   ValueRange values) {
    return body(sweep.over({span.first + tile * sweep.size, count}), copy,
                values);
  };
  Values whole =
      b.unrolledLoop(tiles, unroll, carried,
                     [&](const Dim &tile, int64_t copy, ValueRange in) {
                       return visit(tile, sweep.size, copy, in);
                     });
  if (isMultiple(span.count, sweep.size))
    return whole;
  if (!left.isConstant())
    left = span.count - tiles * sweep.size;
  return b.branch(
      b.isLess(0, left), [&] { return visit(tiles, left, 0, whole); },
      [&] { return whole; });
}

static Shape getSizes(ArrayRef<Loop> loops) {
  return llvm::map_to_vector<4>(loops, std::mem_fn(&Loop::size));
}

void moveTo(LoopBuilder &b, Point &point, ArrayRef<Loop> loops,
            const Dim &index) {
  for (auto [loop, digit] :
       llvm::zip_equal(loops, b.delinearize(index, getSizes(loops))))
    point[loop.position] = digit;
}

TileEmitter TileEmitter::along(int64_t axis, const Sweep &sweep,
                               Point &point) const {
  TileEmitter copy = *this;
  copy.sweeps[axis] = sweep;
  llvm::erase_if(copy.known, [&](const Known &entry) {
    return llvm::any_of(entry.point, [&](const Element &index) {
      return index.variesAlong(axis);
    });
  });
  if (sweep.size == 1) {
    moveTo(b, point, sweep.loops, sweep.span.first);
    return copy;
  }
  for (auto [index, loop] : llvm::enumerate(sweep.loops)) {
    Element &counter = point[loop.position] = {};
    counter.steps[axis].resize(sweep.loops.size());
    counter.steps[axis][index] = 1;
  }
  return copy;
}

} // namespace kiln::codegen
