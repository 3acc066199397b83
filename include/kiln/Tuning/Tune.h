// Searches for faster schedules by racing builds of a model against each other.

#pragma once

#include "kiln/Session/Session.h"

#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"

namespace kiln::tools {

struct TuneOptions {
  /// In seconds, with the compiles.
  double budget = 60;
  /// Gets the seconds spent and a few words on the search.
  std::function<void(double, llvm::StringRef)> progress;
};

struct TuneReport {
  struct Kernel {
    std::string name, signature;
    /// The cost model's schedule, the best at the start, and the best now.
    std::string initial, before, after;
    /// Of the time in kernels at the start.
    double share;
    /// The time with `after` over that with `before`.
    double ratio;
    int tried;
  };

  void print(llvm::raw_ostream &os) const;
  llvm::json::Object getJson() const;

  /// Those that run and can be tuned.
  std::vector<Kernel> kernels;
  /// Empty if nothing is saved.
  std::string recordsPath;
  double seconds;
  /// Of the time in all kernels, now over at the start.
  double ratio;
  int tried;
  /// Whether nothing is left to try.
  bool isFinished;
};

/// Searches until the budget is spent. The records are saved after every round,
/// so the process may be ended at any time.
llvm::Expected<TuneReport> tune(const SessionOptions &options,
                                const TuneOptions &tuning);

} // namespace kiln::tools
