// `kiln profile`: where a model's time goes, and how near each kernel comes to
// the limits of the machine.

#pragma once

#include "Options.h"
#include "Session.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kiln::cli {

/// The best that this machine was measured to do, on the session's threads.
struct Roofline {
  /// For data that is streamed again and again, and takes this much memory.
  double getBytesPerSecond(int64_t workingSet) const;

  double flopsPerSecond = 0;
  /// Bytes per second by working set, never rising. There is at least one.
  std::map<int64_t, double> bandwidths;
};

/// The sums over some executions of launches, within one run.
struct Usage {
  Usage &operator+=(const Usage &other);

  double getGigaflops() const { return perSecond(flops) * 1e-9; }
  double getNominalGigaflops() const { return perSecond(nominalFlops) * 1e-9; }
  double getGigabytes() const { return perSecond(bytes) * 1e-9; }
  /// The least time that the roofline allows, as a share of the time taken.
  double getRooflineShare() const { return perSecond(leastSeconds); }
  bool isComputeBound() const { return computeSeconds > memorySeconds; }
  const char *getBound() const {
    return isComputeBound() ? "compute" : "memory";
  }

  int64_t calls = 0;
  double seconds = 0;
  double flops = 0, nominalFlops = 0, bytes = 0;
  /// The time that each roof allows, and the greater of the two for each call.
  double computeSeconds = 0, memorySeconds = 0, leastSeconds = 0;

private:
  double perSecond(double amount) const {
    return seconds > 0 ? amount / seconds : 0;
  }
};

struct LaunchProfile {
  const kiln_launch_info *info;
  Usage usage;
};

/// Equal layers share a kernel, so it may have several launches.
struct KernelProfile {
  const kiln_launch_info &getInfo() const { return *launches.front().info; }

  std::vector<LaunchProfile> launches;
  Usage usage;
};

/// Points into its session.
struct Profile {
  double getShare(const Usage &usage) const {
    return total.seconds > 0 ? usage.seconds / total.seconds : 0;
  }

  std::string model;
  const kiln_entry_info *entry = nullptr;
  int threads = 0;
  size_t runs = 0;
  /// The median of whole runs, which includes the time between kernels.
  double runSeconds = 0;
  Roofline roofline;
  /// Those that ran, from the slowest.
  std::vector<KernelProfile> kernels;
  Usage total;
  /// A run of about the median length.
  std::vector<LaunchEvent> typicalRun;
};

/// Measures a prepared session, and writes the reports that `options` ask for.
llvm::Error profile(Session &session, const Options &options);
/// The same on the emulator, which counts and does not time.
llvm::Error profileOnEmulator(Session &session, const Options &options);

/// As many of `nodes` as fit a line, and a count of the rest.
std::string abridge(llvm::ArrayRef<llvm::StringRef> nodes, size_t width);
void printTable(const Profile &profile, llvm::raw_ostream &os);
llvm::json::Object getJson(const Profile &profile);
/// In the Trace Event format, which Perfetto opens.
void printTrace(const Profile &profile, llvm::raw_ostream &os);
void printPage(const Profile &profile, llvm::raw_ostream &os);

/// Reorders `values`, of which there is at least one.
inline double takeMedian(llvm::MutableArrayRef<double> values) {
  double *middle = values.begin() + values.size() / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

} // namespace kiln::cli
