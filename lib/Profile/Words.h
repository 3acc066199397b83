// The phrases that the table, the page and the emulator's counts share.

#pragma once

#include "kiln/Profile/Profile.h"

#include "llvm/ADT/SmallVector.h"

namespace kiln::tools {

constexpr llvm::StringLiteral kColumnsExplained =
    "GFLOP/s counts the operations performed; the nominal figure adds those "
    "that Winograd or a causal mask saves. The roofline share is the least "
    "time that the compute peak or the bandwidth allows, over the time taken, "
    "and the rest of that time is lost.";

llvm::SmallVector<llvm::StringRef> getNodes(const KernelProfile &kernel);
/// As many of `nodes` as fit a line, and a count of the rest.
std::string abridge(llvm::ArrayRef<llvm::StringRef> nodes, size_t width);

/// "1 kernel", "2 kernels".
std::string formatCount(size_t count, llvm::StringRef noun);
std::string describeRuns(const Profile &profile);
std::string describeBandwidth(std::pair<int64_t, double> measured);
std::string describeRoofline(const Profile &profile);
/// Empty unless the schedule saves operations.
std::string describeSaving(const Usage &usage);

} // namespace kiln::tools
