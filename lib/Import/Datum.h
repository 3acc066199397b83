// What a name in an ONNX graph can hold. The dialect has only tensors, so
// sequences and optionals end in the importer.

#pragma once

#include "kiln/Composite/Tensor.h"

#include <memory>

namespace kiln::onnx {

using namespace composite;

class Sequence;

/// A tensor, a sequence, or an optional of either. An optional that is known to
/// have an element is simply that element.
struct Datum {
  Datum(Value tensor = {}) : tensor(tensor) {}
  Datum(Tensor tensor) : tensor(tensor.getValue()) {}
  Datum(Sequence sequence);

  /// False after a failure, or for an omitted input.
  explicit operator bool() const { return tensor || sequence || isOptional(); }
  bool isOptional() const { return hasElement != 1; }
  bool isTensor() const { return tensor && !isOptional(); }

  Value tensor;
  std::shared_ptr<const Sequence> sequence;
  /// 0 or 1. Where it is 0, the members above are null or mean nothing.
  Dim hasElement = 1;
};

using Data = SmallVector<Datum, 0>;

/// `datum`, which `what` names in the error if it is no tensor.
Tensor expectTensor(GraphBuilder &b, const Datum &datum, const Twine &what);
SmallVector<Tensor> expectTensors(GraphBuilder &b, ArrayRef<Datum> data,
                                  const Twine &what);

} // namespace kiln::onnx
