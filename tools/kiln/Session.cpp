// Takes a model from its file to a context that is ready to run.

#include "Session.h"
#include "Paths.h"
#include "TensorFiles.h"
#include "Text.h"

#include "kiln/Compiler/Compiler.h"
#include "kiln/Runtime/Timing.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <chrono>
#include <random>
#include <utility>

#include <unistd.h>

using namespace llvm;

namespace kiln::cli {
namespace {

/// The sizes of random inputs where neither the model nor --shape gives one.
constexpr int64_t defaultBatch = 1;
constexpr int64_t defaultLength = 32;

ArrayRef<kiln_tensor_info> inputsOf(const kiln_entry_info &entry) {
  return {entry.inputs, entry.input_count};
}

/// Chooses a size for every dimension of the inputs, one per symbol.
class SizeChooser {
public:
  /// Takes the sizes from one --shape.
  Error request(const kiln_tensor_info &input, ArrayRef<std::string> dims) {
    if (dims.size() != input.rank)
      return createStringError(
          formatv("--shape gives input '{0}' {1} dimensions, but it has {2}",
                  input.name, dims.size(), input.rank));
    for (auto [axis, text] : enumerate(dims)) {
      int64_t size = 0;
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

Error Session::check(kiln_status status) const {
  if (status == KILN_OK)
    return Error::success();
  StringRef message = kiln_last_error();
  message.consume_front(options.model + ": ");
  return errorIn(options.model, message);
}

Expected<Session> Session::open(const Options &options) {
  return open(options, options.getSource());
}

Expected<Session> Session::open(const Options &options,
                                const ModelSource &source) {
  Session session(options);
  if (Error error = session.load(source))
    return std::move(error);
  // Inspecting needs no default: it shows every entry point.
  if (options.command == Command::Inspect && options.entry.empty())
    return session;
  const char *name = options.entry.empty() ? nullptr : options.entry.c_str();
  if (Error error = session.selectEntry(name))
    return std::move(error);
  return session;
}

Error Session::selectEntry(const char *name) {
  return check(kiln_model_find_entry(model.get(), name, &entry));
}

Error Session::load(const ModelSource &source) {
  kiln_model *loaded = nullptr;
  kiln_status status = KILN_OK;
  bool inspects = options.command == Command::Inspect;
  const char *device =
      options.device.empty() ? nullptr : options.device.c_str();
  if (options.modelIsArtifact()) {
    const char *path = options.model.c_str();
    auto open = options.mmap ? kiln_model_map_file : kiln_model_load_file_on;
    status = inspects ? kiln_model_inspect_file(path, &loaded)
                      : open(path, device, &loaded);
  } else {
    Expected<int> fd = compileToMemoryFile(source, options.compile);
    if (!fd)
      return fd.takeError();
    status = inspects ? kiln_model_inspect_fd(*fd, &loaded)
                      : kiln_model_load_fd_on(*fd, device, &loaded);
    close(*fd);
  }
  model.reset(loaded);
  if (status == KILN_OK && options.verify && (inspects || options.mmap))
    status = kiln_model_verify_weights(loaded);
  return check(status);
}

Error Session::reload() {
  const kiln_model_info &info = *kiln_model_get_info(model.get());
  kiln_model *copy = nullptr;
  if (Error error = check(kiln_model_load_memory_on(
          info.file_data, info.file_bytes, info.device, &copy)))
    return error;
  model.reset(copy);
  return Error::success();
}

Error Session::readInputs() {
  SmallVector<StringRef> names;
  for (const kiln_tensor_info &input : inputsOf(getInfo()))
    names.push_back(input.name);
  for (StringRef argument : options.inputs) {
    auto [name, path] = splitInput(argument, names);
    Expected<std::vector<Tensor>> tensors = readTensorFile(path);
    if (!tensors)
      return errorIn(path, tensors.takeError());
    for (Tensor &tensor : *tensors) {
      if (tensor.name.empty() && name.empty() && getInfo().input_count != 1)
        return errorIn(path, "say which input this is: --input NAME=" + path);
      if (tensor.name.empty() || !name.empty())
        tensor.name = name.empty() ? getInfo().inputs[0].name : name;
      for (const kiln_tensor_info &input : inputsOf(getInfo()))
        if (input.name == tensor.name)
          tensor.adoptType(input.dtype);
      inputs.push_back(std::move(tensor));
    }
  }
  return Error::success();
}

Error Session::makeRandomInputs() {
  SizeChooser sizes;
  for (const auto &[name, dims] : options.compile.shapes) {
    StringRef wanted = name;
    const kiln_tensor_info *input =
        find_if(inputsOf(getInfo()),
                [&](const auto &input) { return input.name == wanted; });
    if (input == inputsOf(getInfo()).end())
      return errorIn(options.model, "there is no input '" + wanted + "'");
    if (Error error = sizes.request(*input, dims))
      return errorIn(options.model, std::move(error));
  }

  std::mt19937 random; // NOLINT(bugprone-random-generator-seed): repeatable.
  SmallVector<std::string> descriptions;
  for (const kiln_tensor_info &input : inputsOf(getInfo())) {
    Expected<Tensor> tensor =
        Tensor::allocate(input.name, input.dtype, sizes.getDims(input));
    if (!tensor)
      return errorIn(options.model, tensor.takeError());
    fillRandomly(*tensor, random);
    descriptions.push_back(tensor->name + " " + describe(*tensor));
    inputs.push_back(std::move(*tensor));
  }
  if (!inputs.empty())
    errs() << options.model << ": note: no --input, so using seeded random "
           << "values: " << getPrintable(join(descriptions, ", ")) << "\n";
  return Error::success();
}

Error Session::prepare() {
  if (Error error = options.inputs.empty() ? makeRandomInputs() : readInputs())
    return error;
  return prepare(inputs);
}

Error Session::prepare(ArrayRef<Tensor> given) {
  kiln_context_options settings{sizeof(settings), options.threads, /*flags=*/0};
  kiln_context *created = nullptr;
  if (Error error =
          check(kiln_context_create(model.get(), &settings, &created)))
    return error;
  context.reset(created);

  SmallVector<kiln_tensor> views;
  for (const Tensor &input : given)
    views.push_back({input.name.c_str(), input.dtype, input.dims.size(),
                     input.dims.data(), input.data()});
  if (Error error = check(kiln_context_set_inputs(context.get(), entry,
                                                  views.data(), views.size())))
    return error;
  return allocateOutputs();
}

Error Session::allocateOutputs() {
  outputs.clear();
  buffers.clear();
  for (size_t index = 0; index < getInfo().output_count; ++index) {
    kiln_tensor view{};
    if (Error error = check(
            kiln_context_get_output(context.get(), index, &view, nullptr)))
      return error;
    // The context owns a data-dependent output, so a scalar stands in for it.
    size_t rank = getInfo().outputs[index].data_dependent ? 0 : view.rank;
    Expected<Tensor> tensor = Tensor::allocate(getInfo().outputs[index].name,
                                               view.dtype, {view.dims, rank});
    if (!tensor)
      return errorIn(options.model, tensor.takeError());
    buffers.push_back({tensor->data(), tensor->bytes()});
    outputs.push_back(std::move(*tensor));
  }
  return Error::success();
}

/// Every run draws the same random numbers, so that any two can be compared.
void Session::restartDraws() {
  kiln_model_set_seed(model.get(), options.compile.seed.value_or(
                                       kiln_model_get_seed(model.get())));
}

Error Session::run() {
  restartDraws();
  return check(kiln_context_run(context.get(), buffers.data(), buffers.size()));
}

Error Session::time(int runs, function_ref<bool(double)> take) {
  restartDraws();
  return check(runtime::runTimed(*context, buffers, {runs, take}));
}

Error Session::read(const void *result, Tensor &values) {
  return check(
      kiln_context_read(context.get(), values.data(), result, values.bytes()));
}

Expected<double> Session::run(function_ref<void(const LaunchEvent &)> observe) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
  auto report = [&](size_t launch, int64_t startNs, int64_t endNs) {
    std::chrono::duration<double> since =
        std::chrono::nanoseconds(startNs) - start.time_since_epoch();
    LaunchEvent event{launch, since.count(), (endNs - startNs) * 1e-9, {}};
    kiln_context_get_launch_state(context.get(), &event.state);
    observe(event);
  };
  kiln_context_set_launch_hook(
      context.get(),
      [](void *callee, size_t launch, int64_t startNs, int64_t endNs) {
        (*static_cast<decltype(report) *>(callee))(launch, startNs, endNs);
      },
      &report);
  Error error = run();
  std::chrono::duration<double> time = Clock::now() - start;
  kiln_context_set_launch_hook(context.get(), nullptr, nullptr);
  if (error)
    return std::move(error);
  return time.count();
}

Expected<std::vector<Tensor>> Session::takeOutputs() {
  for (auto [index, output] : enumerate(outputs)) {
    if (!getInfo().outputs[index].data_dependent)
      continue;
    kiln_tensor view{};
    if (Error error = check(
            kiln_context_get_output(context.get(), index, &view, nullptr)))
      return std::move(error);
    Expected<Tensor> tensor =
        Tensor::allocate(output.name, view.dtype, {view.dims, view.rank});
    if (!tensor)
      return errorIn(options.model, tensor.takeError());
    std::copy_n(static_cast<const char *>(view.data), tensor->bytes(),
                tensor->data());
    output = std::move(*tensor);
  }
  return std::move(outputs);
}

} // namespace kiln::cli
