// Runs a model on calibration samples, for the ranges of its activations and
// for the error of its outputs.

#pragma once

#include "kiln/Compiler/Compiler.h"

namespace kiln {

/// Decides how `options` have the model quantised. May compile it several
/// times. The message of an error is ready to print.
llvm::Expected<QuantizationPlan>
planQuantization(const ModelSource &source, const CompileOptions &options);

} // namespace kiln
