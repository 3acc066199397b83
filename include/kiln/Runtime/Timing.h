// Times runs whose tensors stay on the device, for `kiln bench`.

#pragma once

#include "kiln/Runtime/kiln.h"

#include <functional>
#include <span>

namespace kiln::runtime {

/// Series of `runs` runs, each series timed as one. They go on for as long as
/// `take`, which gets their seconds, returns true.
struct Timing {
  int runs;
  std::function<bool(double)> take;
};

/// Like kiln_context_run_timed. A GPU gets the inputs before the first series,
/// and returns the outputs after the last.
kiln_status runTimed(kiln_context &context,
                     std::span<const kiln_buffer> outputs,
                     const Timing &timing);

} // namespace kiln::runtime
