// Times whole runs of a model.

#pragma once

#include "kiln/Session/Session.h"

namespace kiln::tools {

/// Of each run on the CPU, and of each series of runs on a GPU.
struct Latencies {
  /// For one run, sorted.
  std::vector<double> milliseconds;
  int runsEach = 1;
};

/// Warms a prepared session up, and runs it for a second.
llvm::Expected<Latencies> measureLatency(Session &session);

} // namespace kiln::tools
