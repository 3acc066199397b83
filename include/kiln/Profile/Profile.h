// Where a model's time goes, and how near each kernel comes to the limits of
// the machine.

#pragma once

#include "kiln/Profile/Roofline.h"
#include "kiln/Session/Session.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace kiln::tools {

/// The sums over some executions of launches, within one run.
struct Usage {
  Usage &operator+=(const Usage &other);

  double getGigaflops() const { return perSecond(flops) * 1e-9; }
  double getNominalGigaflops() const { return perSecond(nominalFlops) * 1e-9; }
  double getGigabytes() const { return perSecond(bytes) * 1e-9; }
  /// The least time that the roofline allows, as a share of the time taken.
  double getRooflineShare() const { return perSecond(leastSeconds); }
  /// The order of a profile's rows.
  bool losesMoreThan(const Usage &other) const {
    return std::pair(lostSeconds, seconds) >
           std::pair(other.lostSeconds, other.seconds);
  }
  bool isComputeBound() const { return computeSeconds > memorySeconds; }
  const char *getBound() const {
    return isComputeBound() ? "compute" : "memory";
  }

  int64_t calls = 0;
  double seconds = 0;
  double flops = 0, nominalFlops = 0, bytes = 0;
  /// The time that each roof allows, and the greater of the two for each call.
  double computeSeconds = 0, memorySeconds = 0, leastSeconds = 0;
  /// The time beyond the least, for each launch that takes any.
  double lostSeconds = 0;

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

/// The kernels that are built around one operator, such as "conv".
struct OperatorProfile {
  std::string name;
  /// Positions in `Profile::kernels`, from the one that loses the most time.
  std::vector<size_t> kernels;
  Usage usage;
};

/// Points into its session.
struct Profile {
  double getShare(const Usage &usage) const {
    return total.seconds > 0 ? usage.seconds / total.seconds : 0;
  }
  /// A table of the operators, and one of the kernels that lose the most time.
  void print(llvm::raw_ostream &os) const;
  llvm::json::Object getJson() const;
  /// In the Trace Event format, which Perfetto opens.
  void printTrace(llvm::raw_ostream &os) const;
  /// One HTML page, with a plot of the roofline.
  void printPage(llvm::raw_ostream &os) const;

  std::string model, device;
  const kiln_entry_info *entry = nullptr;
  int threads = 0;
  size_t runs = 0;
  /// The median of whole runs, which includes the time between kernels.
  double runSeconds = 0;
  /// Only a CPU has one. Without it, all time counts as lost.
  std::optional<Roofline> roofline;
  /// Those that ran, from the slowest.
  std::vector<KernelProfile> kernels;
  /// From the one that loses the most time.
  std::vector<OperatorProfile> operators;
  Usage total;
  /// A run of about the median length.
  std::vector<LaunchEvent> typicalRun;
};

/// Measures a prepared session, which is not on the emulator.
llvm::Expected<Profile> profile(Session &session);

} // namespace kiln::tools
