// Branches and loops that pass on sequences and optionals as well as tensors.

#pragma once

#include "Datum.h"
#include "kiln/Composite/ControlFlow.h"

namespace kiln::onnx {

/// As `buildIf`. Each branch may be built more than once.
Data buildIfOfData(GraphBuilder &b, const Dim &condition,
                   function_ref<Data(bool holds)> branch,
                   function_ref<void()> onOtherRanks = {});

/// As `Iteration`.
struct Step {
  Data states;
  SmallVector<Tensor> items = {};
  Dim goesOn = 1;
};

/// As `buildLoop`.
Data buildLoopOfData(GraphBuilder &b, const Dim &limit, ArrayRef<Datum> states,
                     function_ref<Step(const Dim &, ArrayRef<Datum>)> body,
                     const Dim &starts = 1);

} // namespace kiln::onnx
