// Makes up the inputs of a model for which the user gives none.

#include "kiln/Session/Session.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"

#include <random>

namespace kiln::tools {
using namespace llvm;

namespace {

/// The sizes of random inputs where neither the model nor the user gives one.
constexpr int64_t defaultBatch = 1;
constexpr int64_t defaultLength = 32;

/// Chooses a size for every dimension of the inputs, one per symbol.
class SizeChooser {
public:
  /// Takes the sizes that the user gives for one input.
  Error request(const kiln_tensor_info &input, ArrayRef<std::string> dims) {
    if (dims.size() != input.rank)
      return createStringError(
          formatv("input '{0}' is given {1} dimensions, but it has {2}",
                  input.name, dims.size(), input.rank));
    for (auto [axis, text] : enumerate(dims)) {
      int64_t size = 0;
      if (to_integer(StringRef(text).split('~').second, size, 10) && size > 0)
        choose(input, axis, size);
      if (!to_integer(text, size, 10))
        continue;
      if (size < 0 || choose(input, axis, size) != size)
        return createStringError(
            formatv("dimension {0} of input '{1}' cannot be {2}", axis,
                    input.name, size));
    }
    return Error::success();
  }

  SmallVector<int64_t> getDims(const kiln_tensor_info &input) {
    SmallVector<int64_t> dims;
    for (size_t axis = 0; axis < input.rank; ++axis)
      dims.push_back(choose(input, axis, axis ? defaultLength : defaultBatch));
    return dims;
  }

private:
  int64_t choose(const kiln_tensor_info &input, size_t axis, int64_t wish) {
    if (input.dims[axis] != KILN_DYNAMIC)
      return input.dims[axis];
    std::string symbol = input.dim_names[axis];
    if (symbol.empty())
      symbol = formatv("{0}[{1}]", input.name, axis);
    return sizes.try_emplace(symbol, wish).first->second;
  }

  StringMap<int64_t> sizes;
};

/// Floats lie in [-1, 1). Integers are 0 or 1, which suits indices and masks.
void fillRandomly(Tensor &tensor, std::mt19937 &random) {
  for (size_t index = 0, size = tensor.size(); index < size; ++index) {
    // The standard fixes the engine's output, but not a distribution's.
    double value = random() * 0x1p-31 - 1;
    tensor.set(index, isFloat(tensor.dtype) ? value : value < 0);
  }
}

} // namespace

Expected<std::vector<Tensor>> makeRandomInputs(const kiln_entry_info &entry,
                                               const SessionOptions &options) {
  StringRef model = options.source.path;
  ArrayRef declared(entry.inputs, entry.input_count);
  SizeChooser sizes;
  for (const auto &[name, dims] : options.compile.shapes) {
    const kiln_tensor_info *input =
        find_if(declared, [&](const auto &each) { return each.name == name; });
    if (input == declared.end())
      return errorIn(model, "there is no input '" + name + "'");
    if (Error error = sizes.request(*input, dims))
      return errorIn(model, std::move(error));
  }

  std::mt19937 random; // NOLINT(bugprone-random-generator-seed): repeatable.
  std::vector<Tensor> inputs;
  for (const kiln_tensor_info &input : declared) {
    Expected<Tensor> tensor =
        Tensor::allocate(input.name, input.dtype, sizes.getDims(input));
    if (!tensor)
      return errorIn(model, tensor.takeError());
    fillRandomly(*tensor, random);
    inputs.push_back(std::move(*tensor));
  }
  return inputs;
}

} // namespace kiln::tools
