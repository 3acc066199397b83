// Tells tensors from sequences and optionals.

#include "Datum.h"
#include "Sequence.h"

namespace kiln::onnx {

Datum::Datum(Sequence sequence)
    : sequence(std::make_shared<Sequence>(std::move(sequence))) {}

Tensor expectTensor(GraphBuilder &b, const Datum &datum, const Twine &what) {
  if (!datum || datum.isTensor())
    return {b, datum.tensor};
  b.fail(what + " must be a tensor, not " +
         (datum.isOptional() ? "an optional" : "a sequence"));
  return {b};
}

SmallVector<Tensor> expectTensors(GraphBuilder &b, ArrayRef<Datum> data,
                                  const Twine &what) {
  return llvm::map_to_vector(
      data, [&](const Datum &datum) { return expectTensor(b, datum, what); });
}

} // namespace kiln::onnx
