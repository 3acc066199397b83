// Prints a profile for a terminal.

#include "Words.h"

#include "kiln/Session/Text.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::tools {
using namespace llvm;

SmallVector<StringRef> getNodes(const KernelProfile &kernel) {
  llvm::SetVector<StringRef, SmallVector<StringRef>> nodes;
  for (const LaunchProfile &launch : kernel.launches)
    nodes.insert_range(ArrayRef(launch.info->nodes, launch.info->node_count));
  return nodes.takeVector();
}

std::string abridge(ArrayRef<StringRef> nodes, size_t width) {
  auto getText = [&](size_t count) {
    std::string text = getPrintable(join(nodes.take_front(count), ", "));
    if (count < nodes.size())
      text += formatv(" and {0} more", nodes.size() - count);
    return text;
  };
  size_t count = 1;
  while (count < nodes.size() && getText(count + 1).size() <= width)
    ++count;
  std::string text = getText(count);
  // The end of a path says the most.
  if (text.size() > width)
    text = "..." + getPrintable(StringRef(text).take_back(width - 3));
  return text;
}

std::string formatCount(size_t count, StringRef noun) {
  return formatv("{0} {1}{2}", count, noun, count == 1 ? "" : "s");
}

static std::string formatBytes(int64_t bytes) {
  return bytes < (1 << 20) ? formatv("{0} KiB", bytes >> 10).str()
                           : formatv("{0} MiB", bytes >> 20).str();
}

std::string describeRuns(const Profile &profile) {
  return formatv("{0} a run on {1} (median of {2}), {3} in kernels",
                 formatSeconds(profile.runSeconds),
                 profile.roofline ? formatCount(profile.threads, "thread")
                                  : profile.device,
                 profile.runs, formatSeconds(profile.total.seconds));
}

std::string describeBandwidth(std::pair<int64_t, double> measured) {
  return formatv("{0:f1} GB/s on {1}", measured.second * 1e-9,
                 formatBytes(measured.first));
}

std::string describeRoofline(const Profile &profile) {
  const std::optional<Roofline> &roofline = profile.roofline;
  if (!roofline)
    return "measured only on a CPU, so the order is by time";
  return formatv("{0:f1} GFLOP/s; from {1} to {2}",
                 roofline->flopsPerSecond * 1e-9,
                 describeBandwidth(*roofline->bandwidths.begin()),
                 describeBandwidth(*roofline->bandwidths.rbegin()));
}

std::string describeSaving(const Usage &usage) {
  if (usage.flops == usage.nominalFlops)
    return "";
  return formatv("{0:f1} nominal GFLOP/s", usage.getNominalGigaflops());
}

namespace {
class Table {
public:
  Table(const Profile &profile, raw_ostream &os) : profile(profile), os(os) {}

  void printOperators() {
    printHeading("operator");
    for (const OperatorProfile &group : profile.operators)
      printRow(group.usage, group.name + " (" +
                                formatCount(group.kernels.size(), "kernel") +
                                ")");
    printRow(profile.total, "all kernels");
  }

  /// Under their operators, and only those that lose the most.
  void printKernels() {
    constexpr size_t shown = 20;
    auto ranked = to_vector(make_pointer_range(profile.kernels));
    sort(ranked, [](const KernelProfile *lhs, const KernelProfile *rhs) {
      return lhs->usage.losesMoreThan(rhs->usage);
    });
    ArrayRef worst = ArrayRef(ranked).take_front(shown);
    printHeading("kernel");
    for (const OperatorProfile &group : profile.operators)
      for (size_t kernel : group.kernels)
        if (is_contained(worst, &profile.kernels[kernel]))
          printKernel(profile.kernels[kernel]);
    if (ranked.size() <= shown)
      return;
    Usage rest;
    for (const KernelProfile *kernel : drop_begin(ranked, shown))
      rest += kernel->usage;
    printRow(rest, formatCount(ranked.size() - shown, "other kernel") +
                       ", in the JSON and the page");
  }

private:
  static constexpr size_t indent = 11;

  void printHeading(StringRef subject) {
    os << (profile.roofline ? "\n     lost " : "\n")
       << "     time   share  calls  GFLOP/s    GB/s "
       << (profile.roofline ? "     roofline  " : " ") << subject << "\n";
  }

  void printRow(const Usage &usage, StringRef name) {
    if (profile.roofline)
      os << formatv("{0,9} ", formatSeconds(usage.lostSeconds));
    os << formatv("{0,9} {1,7:p1} {2,6} {3,8:f1} {4,7:f1} ",
                  formatSeconds(usage.seconds), profile.getShare(usage),
                  usage.calls, usage.getGigaflops(), usage.getGigabytes());
    if (profile.roofline)
      os << formatv("{0,5:p0} {1,-7} ", usage.getRooflineShare(),
                    usage.getBound());
    os << " " << getPrintable(name) << "\n";
  }

  void printKernel(const KernelProfile &kernel) {
    printRow(kernel.usage, kernel.getInfo().kernel);
    printWrapped(os, describeSaving(kernel.usage), indent, width);
    if (SmallVector<StringRef> nodes = getNodes(kernel); !nodes.empty())
      os.indent(indent) << abridge(nodes, width - indent) << "\n";
    printWrapped(os, shortenSchedule(kernel.getInfo().schedule), indent, width);
  }

  const Profile &profile;
  raw_ostream &os;
  size_t width = getOutputWidth();
};
} // namespace

void Profile::print(raw_ostream &os) const {
  os << "Time      " << describeRuns(*this) << "\n"
     << "Roofline  " << describeRoofline(*this) << "\n";
  Table table(*this, os);
  table.printOperators();
  table.printKernels();
  if (roofline)
    printWrapped(os << "\n", kColumnsExplained, 0, getOutputWidth());
}

} // namespace kiln::tools
