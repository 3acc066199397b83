// Prints a profile as an HTML page with a plot of the roofline.

#include "Words.h"

#include "kiln/Session/Text.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/ScopedPrinter.h"

#include <cmath>

namespace kiln::tools {
using namespace llvm;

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
.operator { font-weight: bold; background: var(--faint); }
tr:target { outline: 2px solid var(--dim); }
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
      : profile(profile), peak(profile.roofline->flopsPerSecond * 1e-9) {
    y.include(1.2 * peak);
    x.include(2 * profile.roofline->flopsPerSecond /
              profile.roofline->bandwidths.rbegin()->second);
    for (const KernelProfile &kernel : profile.kernels)
      if (isShown(kernel.usage)) {
        x.include(kernel.usage.flops / kernel.usage.bytes);
        y.include(kernel.usage.getGigaflops());
      }
  }

  void print(raw_ostream &os) const {
    os << R"(<svg viewBox="0 0 960 440" role="img" aria-label="Roofline">)";
    printGrid(os);
    printRoof(os, *profile.roofline->bandwidths.begin(), /*labelOffset=*/-6);
    printRoof(os, *profile.roofline->bandwidths.rbegin(), /*labelOffset=*/16);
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
  os << formatv(
      "<td>{0}<td>{1:p1}<td>{2}<td>{3:f1}<br><small>{4}</small><td>{5:f1}",
      formatSeconds(usage.seconds), profile.getShare(usage), usage.calls,
      usage.getGigaflops(), describeSaving(usage), usage.getGigabytes());
  if (profile.roofline)
    os << formatv(R"(<td class="{0}">{1:p0} {0}<div class="bar">)"
                  R"(<div style="width: {1:p0}"></div></div><td>{2})",
                  usage.getBound(), usage.getRooflineShare(),
                  formatSeconds(usage.lostSeconds));
  os << "<td>";
}

static void printKernelRow(const Profile &profile, size_t index,
                           raw_ostream &os) {
  constexpr size_t summaryWidth = 56;
  const KernelProfile &kernel = profile.kernels[index];
  os << "<tr id=\"kernel" << index << "\">";
  printCells(profile, kernel.usage, os);
  os << escape(kernel.getInfo().kernel);
  if (SmallVector<StringRef> nodes = getNodes(kernel); !nodes.empty())
    os << "<details><summary>" << escape(abridge(nodes, summaryWidth))
       << "</summary>" << join(map_range(nodes, escape), "<br>")
       << "</details>";
  os << "<div><small>" << escape(shortenSchedule(kernel.getInfo().schedule))
     << "</small></div>\n";
}

void Profile::printPage(raw_ostream &os) const {
  std::string title = escape(model);
  os << "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
     << R"(<meta name="viewport" content="width=device-width">)"
     << "\n<title>Profile of " << title << "</title>\n<style>" << pageStyle
     << "</style>\n<h1>" << title << "</h1>\n<p>" << describeRuns(*this)
     << ".<br>Roofline: " << describeRoofline(*this) << ".</p>\n";
  if (roofline) {
    Plot(*this).print(os);
    os << "<p>A circle is a kernel, and grows with its time. Its colour is the "
          R"(roof that binds it: <b class="compute">compute</b> or )"
          R"(<b class="memory">memory</b>. Kernels with no floating-point )"
          "operations are only in the table. "
       << kColumnsExplained << "</p>\n";
  }
  os << "<table>\n<tr><th>time<th>share<th>calls<th>GFLOP/s<th>GB/s"
     << (roofline ? "<th>roofline<th>lost" : "")
     << "<th>operator, kernel, nodes and schedule\n<tr>";
  printCells(*this, total, os);
  os << "all kernels\n";
  for (const OperatorProfile &group : operators) {
    os << R"(<tr class="operator">)";
    printCells(*this, group.usage, os);
    os << escape(group.name) << "\n";
    for (size_t kernel : group.kernels)
      printKernelRow(*this, kernel, os);
  }
  os << "</table>\n</html>\n";
}

} // namespace kiln::tools
