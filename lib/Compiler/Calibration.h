// Runs a model on calibration samples, for the ranges of its activations and
// for the error of its outputs.

#pragma once

#include "kiln/Compiler/Compiler.h"

namespace kiln {

/// `options`, with the plan that their calibration data and error budget lead
/// to. May compile the model several times. An error is ready to print.
llvm::Expected<CompileOptions> planQuantization(const ModelSource &source,
                                                const CompileOptions &options);

} // namespace kiln
