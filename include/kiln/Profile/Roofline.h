// The limits of this machine's CPU, which a profile sets each kernel against.

#pragma once

#include "kiln/Session/Session.h"

#include "llvm/Support/Error.h"

#include <cstdint>
#include <map>

namespace kiln::tools {

/// The best that this machine was measured to do, on the session's threads.
struct Roofline {
  /// For data that is streamed again and again, and takes this much memory.
  double getBytesPerSecond(int64_t workingSet) const;

  double flopsPerSecond = 0;
  /// Bytes per second by working set, never rising. There is at least one.
  std::map<int64_t, double> bandwidths;
};

/// Measures on the threads of a prepared session, with working sets up to
/// `largestWorkingSet`, and with one of `weightBytes`.
llvm::Expected<Roofline> measureRoofline(const Session &session,
                                         int64_t largestWorkingSet,
                                         int64_t weightBytes);

} // namespace kiln::tools
