// Reads a folder of calibration samples, and prints the quantiser's report.

#include "Quantize.h"

#include "kiln/Compiler/Errors.h"
#include "kiln/Session/TensorFiles.h"
#include "kiln/Session/Text.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;

namespace kiln::cli {
using namespace tools;

static Expected<std::vector<std::string>> listSamples(StringRef folder) {
  std::vector<std::string> paths;
  std::error_code error;
  for (sys::fs::directory_iterator file(folder, error), end;
       !error && file != end; file.increment(error))
    if (StringRef(file->path()).ends_with_insensitive(".npz"))
      paths.push_back(file->path());
  if (error)
    return errorIn(folder,
                   "cannot read the calibration folder: " + error.message());
  if (paths.empty())
    return errorIn(folder, "the calibration data is empty; the folder needs "
                           "one .npz file for each sample");
  sort(paths);
  return paths;
}

Expected<std::vector<std::vector<Tensor>>> readCalibration(Options &options) {
  std::vector<std::vector<Tensor>> files;
  if (options.calibration.empty())
    return files;
  Expected<std::vector<std::string>> paths = listSamples(options.calibration);
  if (!paths)
    return paths.takeError();
  auto &samples = options.compile.quantization.calibration.emplace();
  for (const std::string &path : *paths) {
    if (Error error = readTensorFile(path).moveInto(files.emplace_back()))
      return errorIn(path, std::move(error));
    samples.push_back({path, {}});
    for (const Tensor &input : files.back())
      samples.back().inputs.push_back(input.getView());
  }
  return files;
}

void printLayers(ArrayRef<QuantizedLayer> layers, raw_ostream &os) {
  constexpr const char *row = "{0,-8}{1,14}{2,14}{3,14}{4,13}  {5}\n";
  auto percent = [](double error, bool isKnown) {
    return isKnown ? formatv("{0:P2}", error).str() : "-";
  };
  os << formatv(row, "scheme", "weights", "bytes", "weight error",
                "input error", "layer");
  int64_t weights = 0, narrow = 0, floatBytes = 0, bytes = 0;
  for (const QuantizedLayer &layer : layers) {
    bool isNarrow = layer.scheme != "float";
    os << formatv(row, layer.scheme, formatv("{0:N}", layer.weights),
                  formatv("{0:N}", layer.bytes),
                  percent(layer.weightError, isNarrow),
                  percent(layer.inputError, layer.inputError > 0),
                  getPrintable(layer.name));
    weights += layer.weights;
    narrow += isNarrow ? layer.weights : 0;
    floatBytes += layer.floatBytes;
    bytes += layer.bytes;
  }
  os << formatv("{0:N} of {1:N} weights quantised; {2:N} bytes, from {3:N}\n",
                narrow, weights, bytes, floatBytes);
}

} // namespace kiln::cli
