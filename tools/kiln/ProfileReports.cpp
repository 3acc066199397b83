// Prints a profile as a table, as JSON, as a trace and as an HTML page.

#include "Json.h"
#include "Profile.h"
#include "Text.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/ScopedPrinter.h"

#include <cmath>

using namespace llvm;

namespace kiln::cli {

static ArrayRef<const char *> getNodes(const kiln_launch_info &launch) {
  return {launch.nodes, launch.node_count};
}

static SmallVector<StringRef> getNodes(const KernelProfile &kernel) {
  SetVector<StringRef, SmallVector<StringRef>> nodes;
  for (const LaunchProfile &launch : kernel.launches)
    nodes.insert_range(getNodes(*launch.info));
  return nodes.takeVector();
}

static std::string formatBytes(int64_t bytes) {
  return bytes < (1 << 20) ? formatv("{0} KiB", bytes >> 10).str()
                           : formatv("{0} MiB", bytes >> 20).str();
}

static std::string describeRuns(const Profile &profile) {
  return formatv("{0} a run on {1} thread{2} (median of {3}), {4} in kernels",
                 formatSeconds(profile.runSeconds), profile.threads,
                 profile.threads == 1 ? "" : "s", profile.runs,
                 formatSeconds(profile.total.seconds));
}

static std::string describeBandwidth(std::pair<int64_t, double> measured) {
  return formatv("{0:f1} GB/s on {1}", measured.second * 1e-9,
                 formatBytes(measured.first));
}

static std::string describeRoofline(const Roofline &roofline) {
  return formatv("{0:f1} GFLOP/s; from {1} to {2}",
                 roofline.flopsPerSecond * 1e-9,
                 describeBandwidth(*roofline.bandwidths.begin()),
                 describeBandwidth(*roofline.bandwidths.rbegin()));
}

/// Empty unless the schedule saves operations.
static std::string describeSaving(const Usage &usage) {
  if (usage.flops == usage.nominalFlops)
    return "";
  return formatv("{0:f1} nominal GFLOP/s", usage.getNominalGigaflops());
}

constexpr StringLiteral explanation =
    "GFLOP/s counts the operations performed; the nominal figure adds those "
    "that Winograd or a causal mask saves. The roofline share is the least "
    "time that the compute peak or the bandwidth allows, over the time taken.";

//===----------------------------------------------------------------------===//
// Table
//===----------------------------------------------------------------------===//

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

void printTable(const Profile &profile, raw_ostream &os) {
  constexpr size_t indent = 11;
  size_t width = getOutputWidth();
  os << "Time      " << describeRuns(profile) << "\n"
     << "Roofline  " << describeRoofline(profile.roofline) << "\n\n"
     << "     time   share  calls  GFLOP/s    GB/s      roofline  kernel\n";
  auto printRow = [&](const Usage &usage, StringRef name) {
    os << formatv("{0,9} {1,7:p1} {2,6} {3,8:f1} {4,7:f1} {5,5:p0} {6,-7}  ",
                  formatSeconds(usage.seconds), profile.getShare(usage),
                  usage.calls, usage.getGigaflops(), usage.getGigabytes(),
                  usage.getRooflineShare(), usage.getBound())
       << getPrintable(name) << "\n";
    printWrapped(os, describeSaving(usage), indent, width);
  };
  for (const KernelProfile &kernel : profile.kernels) {
    printRow(kernel.usage, kernel.getInfo().kernel);
    if (SmallVector<StringRef> nodes = getNodes(kernel); !nodes.empty())
      os.indent(indent) << abridge(nodes, width - indent) << "\n";
    printWrapped(os, shortenSchedule(kernel.getInfo().schedule), indent, width);
  }
  os << "\n";
  printRow(profile.total, "all kernels");
  os << "\n";
  printWrapped(os, explanation, 0, width);
}

//===----------------------------------------------------------------------===//
// JSON and the trace
//===----------------------------------------------------------------------===//

static json::Object getJson(const Profile &profile, const Usage &usage) {
  return json::Object{{"calls", usage.calls},
                      {"ms", usage.seconds * 1e3},
                      {"share", profile.getShare(usage)},
                      {"flops", usage.flops},
                      {"nominal_flops", usage.nominalFlops},
                      {"bytes", usage.bytes},
                      {"gflops", usage.getGigaflops()},
                      {"nominal_gflops", usage.getNominalGigaflops()},
                      {"gbps", usage.getGigabytes()},
                      {"roofline_ms", jsonNumber(usage.leastSeconds * 1e3)},
                      {"roofline_share", jsonNumber(usage.getRooflineShare())},
                      {"bound", usage.getBound()}};
}

static json::Object getJson(const Profile &profile,
                            const KernelProfile &kernel) {
  json::Array launches;
  for (const LaunchProfile &launch : kernel.launches) {
    json::Object object = getJson(profile, launch.usage);
    object["nodes"] = json::Array(map_range(getNodes(*launch.info), jsonText));
    launches.push_back(std::move(object));
  }
  json::Object object = getJson(profile, kernel.usage);
  object["name"] = jsonText(kernel.getInfo().kernel);
  object["nodes"] = json::Array(map_range(getNodes(kernel), jsonText));
  object["schedule"] = jsonText(kernel.getInfo().schedule);
  object["launches"] = std::move(launches);
  return object;
}

json::Object getJson(const Profile &profile) {
  json::Array bandwidths, kernels;
  for (auto [bytes, bandwidth] : profile.roofline.bandwidths)
    bandwidths.push_back(json::Object{{"working_set_bytes", bytes},
                                      {"gbps", jsonNumber(bandwidth * 1e-9)}});
  for (const KernelProfile &kernel : profile.kernels)
    kernels.push_back(getJson(profile, kernel));
  json::Object roofline{
      {"gflops", jsonNumber(profile.roofline.flopsPerSecond * 1e-9)},
      {"bandwidths", std::move(bandwidths)}};
  return json::Object{{"model", jsonText(profile.model)},
                      {"entry", jsonText(profile.entry->name)},
                      {"threads", profile.threads},
                      {"runs", profile.runs},
                      {"median_ms", profile.runSeconds * 1e3},
                      {"roofline", std::move(roofline)},
                      {"total", getJson(profile, profile.total)},
                      {"kernels", std::move(kernels)}};
}

void printTrace(const Profile &profile, raw_ostream &os) {
  json::OStream out(os);
  auto printEvents = [&] {
    out.value(json::Object{
        {"name", "process_name"},
        {"ph", "M"},
        {"pid", 1},
        {"args", json::Object{{"name", jsonText(profile.model)}}}});
    for (const LaunchEvent &event : profile.typicalRun) {
      const kiln_launch_info &info = profile.entry->launches[event.launch];
      const kiln_launch_state &state = event.state;
      json::Object details{
          {"nodes", json::Array(map_range(getNodes(info), jsonText))},
          {"schedule", jsonText(info.schedule)},
          {"flops", state.flops},
          {"bytes",
           state.weight_bytes + state.input_bytes + state.result_bytes}};
      out.value(json::Object{{"name", jsonText(info.kernel)},
                             {"ph", "X"},
                             {"pid", 1},
                             {"tid", 1},
                             {"ts", event.startSeconds * 1e6},
                             {"dur", event.seconds * 1e6},
                             {"args", std::move(details)}});
    }
  };
  out.object([&] { out.attributeArray("traceEvents", printEvents); });
  os << "\n";
}

//===----------------------------------------------------------------------===//
// The page
//===----------------------------------------------------------------------===//

constexpr StringLiteral pageStyle = R"(
:root { color-scheme: light dark; --faint: #8883; --dim: #7c7c86;
        --compute: #d9622b; --memory: #2b7bd9; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto;
       padding: 0 1em; }
h1 { font-size: 1.5em; margin: 0; overflow-wrap: anywhere; }
p, small, summary { color: var(--dim); }
svg { display: block; width: 100%; max-width: 960px; margin: 1em 0; }
svg text { font-size: 12px; fill: currentColor; }
svg line { stroke: var(--faint); }
svg path { fill: none; stroke: currentColor; stroke-width: 1.5; }
circle { fill-opacity: .55; stroke: Canvas; }
circle:hover { fill-opacity: 1; }
.compute { fill: var(--compute); color: var(--compute); }
.memory { fill: var(--memory); color: var(--memory); }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .35em .6em; border-bottom: 1px solid var(--faint);
         text-align: right; vertical-align: top; white-space: nowrap;
         font-variant-numeric: tabular-nums; }
th:last-child, td:last-child { text-align: left; white-space: normal;
                               overflow-wrap: anywhere; width: 60%; }
tr:target { background: var(--faint); }
.bar { height: 4px; width: 7em; background: var(--faint); }
.bar div { height: 100%; max-width: 100%; background: currentColor; }
)";

static std::string escape(StringRef text) {
  std::string escaped;
  raw_string_ostream os(escaped);
  printHTMLEscaped(getPrintable(text), os);
  return escaped;
}

namespace {
/// A logarithmic axis over whole powers of ten.
struct Axis {
  void include(double value) {
    low = std::min(low, std::floor(std::log10(value)));
    high = std::max(high, std::ceil(std::log10(value)));
  }
  double getPixel(double value) const {
    return from + (to - from) * (std::log10(value) - low) / (high - low);
  }
  SmallVector<double> getTicks() const {
    SmallVector<double> ticks;
    for (int power = low; power <= high; ++power)
      ticks.push_back(std::pow(10, power));
    return ticks;
  }

  double from, to;
  double low = 0, high = 1;
};

/// GFLOP/s over operations per byte.
class Plot {
public:
  explicit Plot(const Profile &profile)
      : profile(profile), peak(profile.roofline.flopsPerSecond * 1e-9) {
    y.include(1.2 * peak);
    x.include(2 * profile.roofline.flopsPerSecond /
              profile.roofline.bandwidths.rbegin()->second);
    for (const KernelProfile &kernel : profile.kernels)
      if (isShown(kernel.usage)) {
        x.include(kernel.usage.flops / kernel.usage.bytes);
        y.include(kernel.usage.getGigaflops());
      }
  }

  void print(raw_ostream &os) const {
    os << R"(<svg viewBox="0 0 960 440" role="img" aria-label="Roofline">)";
    printGrid(os);
    printRoof(os, *profile.roofline.bandwidths.begin(), /*labelOffset=*/-6);
    printRoof(os, *profile.roofline.bandwidths.rbegin(), /*labelOffset=*/16);
    printText(os, x.to - 4, y.getPixel(peak) - 20, "end",
              formatv("peak {0:f1} GFLOP/s", peak));
    for (auto [index, kernel] : enumerate(profile.kernels))
      if (isShown(kernel.usage))
        printKernel(os, index, kernel);
    os << "</svg>\n";
  }

private:
  static bool isShown(const Usage &usage) {
    return usage.getGigaflops() > 0 && usage.bytes > 0;
  }

  static void printText(raw_ostream &os, double left, double top,
                        StringRef anchor, const Twine &text) {
    os << formatv(R"(<text x="{0}" y="{1}" text-anchor="{2}">{3}</text>)", left,
                  top, anchor, text);
  }

  void printGrid(raw_ostream &os) const {
    constexpr const char *line =
        R"(<line x1="{0}" y1="{1}" x2="{2}" y2="{3}"/>)";
    auto label = [](double tick) { return to_string(format("%g", tick)); };
    for (double tick : x.getTicks()) {
      os << formatv(line, x.getPixel(tick), y.from, x.getPixel(tick), y.to);
      printText(os, x.getPixel(tick), y.from + 18, "middle", label(tick));
    }
    for (double tick : y.getTicks()) {
      os << formatv(line, x.from, y.getPixel(tick), x.to, y.getPixel(tick));
      printText(os, x.from - 8, y.getPixel(tick) + 4, "end", label(tick));
    }
    printText(os, (x.from + x.to) / 2, y.from + 38, "middle",
              "operations per byte");
    printText(os, x.from, y.to - 12, "middle", "GFLOP/s");
  }

  void printRoof(raw_ostream &os, std::pair<int64_t, double> bandwidth,
                 double labelOffset) const {
    double slope = bandwidth.second * 1e-9;
    double ridge = std::max(peak / slope, x.getTicks().front());
    double start = std::max(x.getTicks().front(), y.getTicks().front() / slope);
    double left = x.getPixel(start);
    double bottom = y.getPixel(std::min(start * slope, peak));
    double right = x.getPixel(ridge), top = y.getPixel(peak);
    os << formatv(R"(<path d="M{0} {1} L{2} {3} H{4}"/>)", left, bottom, right,
                  top, x.to)
       << formatv("<g transform=\"translate({0} {1}) rotate({2})\">", left,
                  bottom,
                  std::atan2(top - bottom, right - left) * 180 / numbers::pi);
    printText(os, 12, labelOffset, "start", describeBandwidth(bandwidth));
    os << "</g>\n";
  }

  void printKernel(raw_ostream &os, size_t index,
                   const KernelProfile &kernel) const {
    const Usage &usage = kernel.usage;
    os << formatv(R"(<a href="#kernel{0}"><circle class="{1}" cx="{2}" )"
                  R"(cy="{3}" r="{4}"><title>{5}: {6}, {7:p0} of its roof)"
                  "</title></circle></a>\n",
                  index, usage.getBound(),
                  x.getPixel(usage.flops / usage.bytes),
                  y.getPixel(usage.getGigaflops()),
                  3 + 22 * std::sqrt(profile.getShare(usage)),
                  escape(kernel.getInfo().kernel), formatSeconds(usage.seconds),
                  usage.getRooflineShare());
  }

  const Profile &profile;
  double peak;
  Axis x{60, 935}, y{395, 30};
};
} // namespace

static void printCells(const Profile &profile, const Usage &usage,
                       raw_ostream &os) {
  os << formatv("<td>{0}<td>{1:p1}<td>{2}<td>{3:f1}<br><small>{4}</small>"
                R"(<td>{5:f1}<td class="{6}">{7:p0} {6}<div class="bar">)"
                R"(<div style="width: {7:p0}"></div></div><td>)",
                formatSeconds(usage.seconds), profile.getShare(usage),
                usage.calls, usage.getGigaflops(), describeSaving(usage),
                usage.getGigabytes(), usage.getBound(),
                usage.getRooflineShare());
}

static void printKernelRows(const Profile &profile, raw_ostream &os) {
  constexpr size_t summaryWidth = 56;
  for (auto [index, kernel] : enumerate(profile.kernels)) {
    os << "<tr id=\"kernel" << index << "\">";
    printCells(profile, kernel.usage, os);
    os << "<b>" << escape(kernel.getInfo().kernel) << "</b>";
    if (SmallVector<StringRef> nodes = getNodes(kernel); !nodes.empty())
      os << "<details><summary>" << escape(abridge(nodes, summaryWidth))
         << "</summary>" << join(map_range(nodes, escape), "<br>")
         << "</details>";
    os << "<div><small>" << escape(shortenSchedule(kernel.getInfo().schedule))
       << "</small></div>\n";
  }
}

void printPage(const Profile &profile, raw_ostream &os) {
  std::string title = escape(profile.model);
  os << "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
     << R"(<meta name="viewport" content="width=device-width">)"
     << "\n<title>Profile of " << title << "</title>\n<style>" << pageStyle
     << "</style>\n<h1>" << title << "</h1>\n<p>" << describeRuns(profile)
     << ".<br>Measured roofline: " << describeRoofline(profile.roofline)
     << ".</p>\n";
  Plot(profile).print(os);
  os << "<p>A circle is a kernel, and grows with its time. Its colour is the "
        R"(roof that binds it: <b class="compute">compute</b> or )"
        R"(<b class="memory">memory</b>. Kernels with no floating-point )"
        "operations are only in the table. "
     << explanation
     << "</p>\n<table>\n<tr><th>time<th>share<th>calls<th>GFLOP/s<th>GB/s"
        "<th>roofline<th>kernel, nodes and schedule\n<tr>";
  printCells(profile, profile.total, os);
  os << "all kernels\n";
  printKernelRows(profile, os);
  os << "</table>\n</html>\n";
}

} // namespace kiln::cli
