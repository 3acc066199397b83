// Reads the files of `--input`, and gives each tensor the name of its input.

#include "Inputs.h"
#include "Paths.h"

#include "kiln/Session/TensorFiles.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"

using namespace llvm;

namespace kiln::cli {
using tools::Tensor;

static Expected<std::vector<Tensor>> makeUpInputs(const kiln_entry_info &entry,
                                                  const Options &options) {
  Expected<std::vector<Tensor>> inputs = makeRandomInputs(entry, options);
  if (!inputs || inputs->empty())
    return inputs;
  auto describeInput = [](const Tensor &input) {
    return input.name + " " + describe(input);
  };
  options.compile.warn(options.source.path +
                       ": note: no --input, so using seeded random values: " +
                       join(map_range(*inputs, describeInput), ", "));
  return inputs;
}

Expected<std::vector<Tensor>> readInputs(const kiln_entry_info &entry,
                                         const Options &options) {
  if (options.inputs.empty())
    return makeUpInputs(entry, options);
  ArrayRef declared(entry.inputs, entry.input_count);
  SmallVector<StringRef> names;
  for (const kiln_tensor_info &input : declared)
    names.push_back(input.name);
  std::vector<Tensor> inputs;
  for (StringRef argument : options.inputs) {
    auto [name, path] = splitInput(argument, names);
    Expected<std::vector<Tensor>> tensors = tools::readTensorFile(path);
    if (!tensors)
      return errorIn(path, tensors.takeError());
    for (Tensor &tensor : *tensors) {
      if (tensor.name.empty() && name.empty() && names.size() != 1)
        return errorIn(path, "say which input this is: --input NAME=" + path);
      if (tensor.name.empty() || !name.empty())
        tensor.name = name.empty() ? names.front() : name;
      for (const kiln_tensor_info &input : declared)
        if (input.name == tensor.name)
          tensor.adoptType(input.dtype);
      inputs.push_back(std::move(tensor));
    }
  }
  return inputs;
}

decltype(CompileOptions::exampleShapes) peekAtInputs(const Options &options) {
  decltype(CompileOptions::exampleShapes) shapes;
  for (StringRef argument : options.inputs) {
    auto [name, path] = splitInput(argument, /*names=*/{});
    // A pipe can be read only once. Errors are for `readInputs` to report.
    if (!sys::fs::is_regular_file(path))
      continue;
    if (auto tensors = expectedToOptional(tools::readTensorFile(path)))
      for (const Tensor &tensor : *tensors) {
        std::string key = name.empty() ? tensor.name : name.str();
        shapes[key.empty() ? "#0" : key].assign(tensor.dims.begin(),
                                                tensor.dims.end());
      }
  }
  return shapes;
}

} // namespace kiln::cli
