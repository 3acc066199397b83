// Prints what a search has found, as text and as JSON.

#include "kiln/Session/Json.h"
#include "kiln/Session/Text.h"
#include "kiln/Tuning/Tune.h"

namespace kiln::tools {
using namespace llvm;

void TuneReport::print(raw_ostream &os) const {
  constexpr size_t indent = 4;
  size_t width = getOutputWidth(), changed = 0;
  for (const Kernel &kernel : kernels) {
    if (kernel.ratio == 1)
      continue;
    ++changed;
    os << formatv("{0}: {1:f2}x as fast, and was {2:p1} of the time\n",
                  getPrintable(kernel.name), 1 / kernel.ratio, kernel.share);
    printWrapped(os, kernel.signature, indent, width);
    printWrapped(os, "was " + shortenSchedule(kernel.before), indent, width);
    printWrapped(os, "now " + shortenSchedule(kernel.after), indent, width);
  }
  os << formatv("Tried {0} schedules in {1:f0} s. ", tried, seconds);
  if (changed)
    os << formatv("{0} won, for about {1:p1} less time in kernels.\n", changed,
                  1 - ratio);
  else
    os << "None was confirmed to be faster.\n";
  if (recordsPath.empty())
    os << "Nothing is saved.\n";
  else
    os << "The records are in " << getPrintable(recordsPath) << ". "
       << (isFinished ? "Nothing is left to try.\n"
                      : "Tune again to continue.\n");
}

json::Object TuneReport::getJson() const {
  auto toJson = [](const Kernel &kernel) -> json::Value {
    return json::Object{{"name", jsonText(kernel.name)},
                        {"signature", jsonText(kernel.signature)},
                        {"share", kernel.share},
                        {"tried", kernel.tried},
                        {"default", kernel.initial},
                        {"before", kernel.before},
                        {"schedule", kernel.after},
                        {"speedup", jsonNumber(1 / kernel.ratio)}};
  };
  return json::Object{{"records", jsonText(recordsPath)},
                      {"seconds", seconds},
                      {"tried", tried},
                      {"finished", isFinished},
                      {"speedup", jsonNumber(1 / ratio)},
                      {"kernels", json::Array(map_range(kernels, toJson))}};
}

} // namespace kiln::tools
