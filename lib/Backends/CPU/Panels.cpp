// The loop over whole panels, and the partial one after it.

#include "Panels.h"

namespace kiln::cpu {

/// What `extent` leaves over whole panels if it leaves anything, where that is
/// known. An extent is often the least of whole panels and what remains.
static std::optional<int64_t> getRemainder(const Dim &extent, int64_t panel) {
  std::optional<std::pair<Dim, Dim>> least = extent.getMinOperands();
  if (!least)
    return (extent - Dim::floorDiv(extent, panel) * panel).getConstant();
  std::optional<int64_t> first = getRemainder(least->first, panel),
                         second = getRemainder(least->second, panel);
  return first == 0 ? second : second == 0 ? first : std::nullopt;
}

Panels::Panels(Lowering &lowering, const Sink &sink, int64_t size,
               int64_t lanes, bool mayOvershoot)
    : b(lowering.b), size(size), lanes(lanes), mostColumns(sink.getShape()[1]),
      columns(b.pin(lowering.translate(sink.extents[1]))),
      remainder(getRemainder(sink.extents[1], size)) {
  overshoots = mayOvershoot && !remainder && mostColumns % size == 0;
  count = b.divide(columns + size - 1, size).first;
  wholeCount =
      overshoots || remainder == 0 ? count : b.divide(columns, size).first;
}

void Panels::whenLastIsPartial(function_ref<void(const Dim &)> body) const {
  if (wholeCount != count)
    b.when(b.isLess(wholeCount, count),
           [&] { body(remainder ? *remainder : columns - wholeCount * size); });
}

void Panels::forEach(function_ref<void(const Panel &)> body) const {
  if (mostColumns >= size)
    b.loop(0, wholeCount, [&](const Dim &index) {
      body({index, SmallVector<LaneSet>(size / lanes, {lanes})});
    });
  whenLastIsPartial([&](const Dim &left) {
    Panel last{wholeCount, {}};
    for (int64_t lane = 0;
         lane < remainder.value_or(std::min(size, mostColumns)); lane += lanes)
      last.vectors.push_back(b.getFirstLanes(left - lane, lanes));
    body(last);
  });
}

} // namespace kiln::cpu
