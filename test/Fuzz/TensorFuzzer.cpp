// Whatever the bytes, a file of tensors is refused, or gives tensors that can
// be written and read back unchanged.

#include "Harness.h"
#include "kiln/Session/TensorFiles.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/ADT/StringExtras.h"

#include <algorithm>
#include <optional>

using namespace kiln::tools;
using namespace llvm;

static std::optional<std::vector<Tensor>> parse(StringRef bytes,
                                                StringRef name) {
  return expectedToOptional(parseTensorFile(MemoryBuffer::getMemBuffer(
      bytes, name, /*RequiresNullTerminator=*/false)));
}

static bool areEqual(const Tensor &a, const Tensor &b) {
  return a.name == b.name && a.dtype == b.dtype && a.dims == b.dims &&
         a.storage->getBuffer() == b.storage->getBuffer();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  for (StringRef name : {"input.npy", "input.pb"}) {
    std::optional<std::vector<Tensor>> tensors =
        parse(toStringRef({data, size}), name);
    if (!tensors)
      continue;
    for (const Tensor &tensor : *tensors)
      EXPECT(tensor.size() == 0 || !tensor.format(tensor.size() - 1).empty());
    SmallString<0> written;
    raw_svector_ostream os(written);
    EXPECT(!errorToBool(writeNpz(os, *tensors)));
    std::optional<std::vector<Tensor>> again = parse(written, "output.npz");
    if (again)
      for (auto [tensor, original] : zip(*again, *tensors))
        tensor.adoptType(original.dtype);
    EXPECT(again && std::ranges::equal(*tensors, *again, areEqual));
  }
  return 0;
}
