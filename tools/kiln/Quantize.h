// What `--quantize` needs of the command line: samples in, and a report out.

#pragma once

#include "Options.h"
#include "kiln/Session/Tensor.h"

namespace kiln::cli {

/// Reads the samples of `--calibration` into `options`. They point into the
/// tensors that this returns.
llvm::Expected<std::vector<std::vector<tools::Tensor>>>
readCalibration(Options &options);

void printLayers(llvm::ArrayRef<QuantizedLayer> layers, llvm::raw_ostream &os);

} // namespace kiln::cli
