// The context half of the C API: checks a caller's tensors against an entry
// point, and hands them to its host program.

#include "Interpreter.h"
#include "Model.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/kiln.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

using namespace kiln::runtime;

static constexpr int maxThreads = 4096;

template <typename... Parts>
static kiln_status refuse(const Parts &...parts) {
  return fail(KILN_INVALID_ARGUMENT, parts...);
}

static std::string formatShape(std::span<const int64_t> dims) {
  std::string text;
  for (int64_t dim : dims)
    text += concat(text.empty() ? "" : ", ", dim);
  return concat("[", text, "]");
}

static std::string formatShape(const Tensor &tensor) {
  std::string text;
  for (const Dimension &dim : tensor.dims) {
    text += text.empty() ? "" : ", ";
    if (dim.size != KILN_DYNAMIC)
      append(text, dim.size);
    else
      append(text, dim.name.empty() ? "?" : dim.name);
  }
  return concat("[", text, "]");
}

namespace {

/// An input or output, with the shape and memory that it has at present.
struct Binding {
  Binding(const Tensor &tensor, const char *role)
      : tensor(tensor), role(role),
        dtype(static_cast<kiln_dtype>(tensor.dtype)),
        elementBytes(kiln_dtype_size(dtype)), dims(tensor.dims.size()) {}

  std::string getLabel() const { return concat(role, " '", tensor.name, "'"); }

  kiln_status computeBytes() {
    auto total = static_cast<int64_t>(elementBytes);
    for (int64_t dim : dims)
      if (dim < 0 || __builtin_mul_overflow(total, dim, &total))
        return refuse(getLabel(), " has shape ", formatShape(dims), ", which ",
                      dim < 0 ? "has a negative size" : "is too large");
    bytes = total;
    return KILN_OK;
  }

  kiln_status readShape(const Frame &frame) {
    for (size_t i = 0; i < dims.size(); ++i)
      dims[i] = frame.registers[tensor.dims[i].value];
    return computeBytes();
  }

  void forgetRun() {
    data = nullptr;
    if (!tensor.dataDependent)
      return;
    std::ranges::transform(tensor.dims, dims.begin(), &Dimension::size);
    bytes = 0;
  }

  kiln_status checkData() const {
    if (bytes != 0 && !data)
      return refuse(getLabel(), " has a null data pointer");
    if (bytes != 0 && (toRegister(data) & (elementBytes - 1)) != 0)
      return refuse(getLabel(), " is not aligned to ", elementBytes, " bytes");
    return KILN_OK;
  }

  bool overlaps(const Binding &other) const {
    auto start = reinterpret_cast<uintptr_t>(data);
    auto otherStart = reinterpret_cast<uintptr_t>(other.data);
    return std::max(start, otherStart) <
           std::min(start + bytes, otherStart + other.bytes);
  }

  const Tensor &tensor;
  const char *role;
  kiln_dtype dtype;
  size_t elementBytes;
  std::vector<int64_t> dims;
  size_t bytes = 0;
  const void *data = nullptr;
  bool isGiven = false;
};

/// One entry point within one context.
class Call {
public:
  explicit Call(const Entry &entry) : frame(entry) {
    for (const Tensor &input : entry.inputs)
      inputs.emplace_back(input, "input");
    for (const Tensor &output : entry.outputs)
      outputs.emplace_back(output, "output");
  }

  kiln_status setInputs(std::span<const kiln_tensor> given,
                        Interpreter &interpreter);
  kiln_status run(std::span<const kiln_buffer> buffers, Memory &arena,
                  Interpreter &interpreter);

  void setAddress(Register reg, const void *address) {
    frame.registers[reg] = toRegister(address);
  }
  size_t getArenaBytes() const {
    return frame.registers[frame.entry.arenaBytes];
  }
  std::span<const Binding> getOutputs() const { return outputs; }

private:
  Binding *findInput(const char *name, size_t position);
  kiln_status setInput(Binding &input, const kiln_tensor &given);
  kiln_status checkSymbol(const Binding &input, size_t axis) const;
  kiln_status prepare(Interpreter &interpreter);
  kiln_status bindOutput(size_t index, const kiln_buffer &buffer);
  kiln_status bindAndExecute(std::span<const kiln_buffer> buffers,
                             Memory &arena, Interpreter &interpreter);
  kiln_status blameInputs(kiln_status status) const;

  Frame frame;
  std::vector<Binding> inputs;
  std::vector<Binding> outputs;
  /// Whether the `prepare` section has succeeded for the shapes in `inputs`.
  bool isPrepared = false;
};

} // namespace

Binding *Call::findInput(const char *name, size_t position) {
  if (position < inputs.size() &&
      (!name || inputs[position].tensor.name == name))
    return &inputs[position];
  for (Binding &input : inputs)
    if (name && input.tensor.name == name)
      return &input;
  return nullptr;
}

kiln_status Call::setInput(Binding &input, const kiln_tensor &given) {
  if (std::exchange(input.isGiven, true))
    return refuse(input.getLabel(), " is given twice");
  if (given.dtype != input.dtype) {
    const char *name = kiln_dtype_name(given.dtype);
    return refuse(input.getLabel(), " has type ", name ? name : "unknown",
                  ", but the model takes ", kiln_dtype_name(input.dtype));
  }
  if (given.rank != 0 && !given.dims)
    return refuse(input.getLabel(), " has a null dims pointer");

  input.data = given.data;
  std::span dims(given.dims, given.rank);
  if (isPrepared && std::ranges::equal(dims, input.dims))
    return KILN_OK;

  isPrepared = false;
  auto fits = [](int64_t size, const Dimension &dim) {
    return dim.size == KILN_DYNAMIC || dim.size == size;
  };
  if (!std::ranges::equal(dims, input.tensor.dims, fits))
    return refuse(input.getLabel(), " has shape ", formatShape(dims),
                  ", but the model takes ", formatShape(input.tensor));
  std::ranges::copy(dims, input.dims.begin());
  return input.computeBytes();
}

/// Compares a dimension with the first one that has the same symbol.
kiln_status Call::checkSymbol(const Binding &input, size_t axis) const {
  const std::string &symbol = input.tensor.dims[axis].name;
  if (symbol.empty())
    return KILN_OK;
  for (const Binding &other : inputs) {
    auto found = std::ranges::find(other.tensor.dims, symbol, &Dimension::name);
    if (found == other.tensor.dims.end())
      continue;
    size_t otherAxis = found - other.tensor.dims.begin();
    if (other.dims[otherAxis] == input.dims[axis])
      break;
    return refuse("'", symbol, "' is ", other.dims[otherAxis], " in dimension ",
                  otherAxis, " of ", other.getLabel(), ", but ",
                  input.dims[axis], " in dimension ", axis, " of ",
                  input.getLabel());
  }
  return KILN_OK;
}

/// Adds the input shapes to the last error, as they are what led to it.
kiln_status Call::blameInputs(kiln_status status) const {
  std::string shapes;
  for (const Binding &input : inputs)
    shapes += concat(shapes.empty() ? "" : ", ", input.getLabel(), " is ",
                     formatShape(input.dims));
  return shapes.empty() ? status
                        : fail(status, kiln_last_error(), " (", shapes, ")");
}

kiln_status Call::prepare(Interpreter &interpreter) {
  for (const Binding &input : inputs) {
    for (size_t axis = 0; axis < input.dims.size(); ++axis) {
      if (kiln_status status = checkSymbol(input, axis))
        return status;
      frame.registers[input.tensor.dims[axis].value] = input.dims[axis];
    }
  }
  if (kiln_status status = interpreter.execute(frame, frame.entry.prepare))
    return blameInputs(status);
  for (Binding &output : outputs)
    if (!output.tensor.dataDependent)
      if (kiln_status status = output.readShape(frame))
        return blameInputs(status);
  isPrepared = true;
  return KILN_OK;
}

kiln_status Call::setInputs(std::span<const kiln_tensor> given,
                            Interpreter &interpreter) {
  for (Binding &input : inputs)
    input.isGiven = false;
  for (size_t i = 0; i < given.size(); ++i) {
    Binding *input = findInput(given[i].name, i);
    if (!input && given[i].name)
      return refuse("the model has no input '", given[i].name, "'; it takes ",
                    listNames(frame.entry.inputs));
    if (!input)
      return refuse("too many inputs: the model takes ",
                    listNames(frame.entry.inputs));
    if (kiln_status status = setInput(*input, given[i]))
      return status;
  }
  for (const Binding &input : inputs)
    if (!input.isGiven)
      return refuse(input.getLabel(), " is missing");
  for (Binding &output : outputs)
    output.forgetRun();
  return isPrepared ? KILN_OK : prepare(interpreter);
}

kiln_status Call::bindOutput(size_t index, const kiln_buffer &buffer) {
  Binding &output = outputs[index];
  output.data = buffer.data;
  if (kiln_status status = output.checkData())
    return status;
  if (buffer.bytes < output.bytes)
    return refuse(output.getLabel(), " needs ", output.bytes,
                  " bytes, but its buffer has ", buffer.bytes);
  for (auto others : {std::span(inputs), std::span(outputs).first(index)})
    for (const Binding &other : others)
      if (output.overlaps(other))
        return refuse(output.getLabel(), " overlaps ", other.getLabel());
  setAddress(output.tensor.address, output.data);
  return KILN_OK;
}

kiln_status Call::bindAndExecute(std::span<const kiln_buffer> buffers,
                                 Memory &arena, Interpreter &interpreter) {
  if (buffers.size() != outputs.size())
    return refuse(buffers.size(),
                  " output buffers are given, but the model has ",
                  outputs.size(), ": ", listNames(frame.entry.outputs));
  for (const Binding &input : inputs) {
    if (kiln_status status = input.checkData())
      return status;
    setAddress(input.tensor.address, input.data);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].tensor.dataDependent)
      outputs[i].forgetRun();
    else if (kiln_status status = bindOutput(i, buffers[i]))
      return status;
  }

  if (kiln_status status = arena.reserve(getArenaBytes(), "the arena"))
    return blameInputs(status);
  setAddress(frame.entry.arenaAddress, arena.data());
  if (kiln_status status = interpreter.execute(frame, frame.entry.run))
    return blameInputs(status);

  for (Binding &output : outputs) {
    if (!output.tensor.dataDependent)
      continue;
    output.data = toAddress(frame.registers[output.tensor.address]);
    if (kiln_status status = output.readShape(frame))
      return status;
  }
  return KILN_OK;
}

kiln_status Call::run(std::span<const kiln_buffer> buffers, Memory &arena,
                      Interpreter &interpreter) {
  kiln_status status = bindAndExecute(buffers, arena, interpreter);
  if (status != KILN_OK)
    for (Binding &output : outputs)
      output.forgetRun();
  return status;
}

//===----------------------------------------------------------------------===//
// C API
//===----------------------------------------------------------------------===//

struct kiln_context {
  kiln_context(std::shared_ptr<const Model> loaded, int threads)
      : model(std::move(loaded)), interpreter(*model, threads),
        states(model->getStates().size()) {}

  kiln_status initialize() {
    for (size_t i = 0; i < states.size(); ++i) {
      const State &state = model->getStates()[i];
      if (kiln_status status =
              states[i].reserve(state.bytes, state.name.c_str()))
        return status;
    }
    for (const Entry &entry : model->getEntries()) {
      Call &call = calls.emplace_back(entry);
      for (const Weight &weight : entry.weights)
        call.setAddress(weight.address, model->getWeights() + weight.offset);
      for (const StateUse &use : entry.states)
        call.setAddress(use.address, states[use.state].data());
    }
    return KILN_OK;
  }

  std::shared_ptr<const Model> model;
  Interpreter interpreter;
  std::vector<Memory> states;
  Memory arena;
  std::deque<Call> calls;
  /// The entry point whose inputs were last set, unless that failed.
  Call *current = nullptr;
};

/// Reads the options of a caller built against an older or newer header.
static kiln_status readOptions(const kiln_context_options *given,
                               kiln_context_options &options) {
  if (!given)
    return KILN_OK;
  if (given->size < sizeof(given->size))
    return refuse("kiln_context_options.size is not set");
  std::span bytes(reinterpret_cast<const char *>(given), given->size);
  size_t known = std::min(bytes.size(), sizeof(options));
  if (std::ranges::any_of(bytes.subspan(known), [](char c) { return c != 0; }))
    return fail(KILN_UNSUPPORTED, "an option is newer than this runtime");
  std::memcpy(&options, given, known);
  if (options.threads < 0 || options.threads > maxThreads)
    return refuse("threads must be between 1 and ", maxThreads, ", not ",
                  options.threads);
  return KILN_OK;
}

kiln_status kiln_context_create(const kiln_model *model,
                                const kiln_context_options *options,
                                kiln_context **context) {
  if (!context)
    return refuse("the place for the context is null");
  *context = nullptr;
  if (!model)
    return refuse("the model is null");
  if (!model->model->canRun())
    return refuse("the model was opened only to be inspected");
  kiln_context_options chosen = {};
  if (kiln_status status = readOptions(options, chosen))
    return status;
  auto created = std::make_unique<kiln_context>(
      model->model, chosen.threads ? chosen.threads : kiln_default_threads());
  if (kiln_status status = created->initialize())
    return status;
  *context = created.release();
  return KILN_OK;
}

void kiln_context_destroy(kiln_context *context) { delete context; }

kiln_status kiln_context_set_inputs(kiln_context *context, size_t entry,
                                    const kiln_tensor *inputs, size_t count) {
  if (!context)
    return refuse("the context is null");
  context->current = nullptr;
  if (entry >= context->calls.size())
    return refuse("the model has no entry point number ", entry);
  if (!inputs && count != 0)
    return refuse("the array of inputs is null");
  Call &call = context->calls[entry];
  if (kiln_status status =
          call.setInputs({inputs, count}, context->interpreter))
    return status;
  context->current = &call;
  return KILN_OK;
}

static kiln_status checkHasInputs(const kiln_context *context) {
  if (!context)
    return refuse("the context is null");
  return context->current ? KILN_OK : refuse("no inputs are set");
}

kiln_status kiln_context_get_output(const kiln_context *context, size_t index,
                                    kiln_tensor *output, size_t *bytes) {
  if (kiln_status status = checkHasInputs(context))
    return status;
  if (!output)
    return refuse("the place for the output is null");
  std::span<const Binding> outputs = context->current->getOutputs();
  if (index >= outputs.size())
    return refuse("the model has no output number ", index);
  const Binding &found = outputs[index];
  *output = {found.tensor.name.c_str(), found.dtype, found.dims.size(),
             found.dims.data(), found.data};
  if (bytes)
    *bytes = found.bytes;
  return KILN_OK;
}

kiln_status kiln_context_run(kiln_context *context, const kiln_buffer *outputs,
                             size_t count) {
  if (kiln_status status = checkHasInputs(context))
    return status;
  if (!outputs && count != 0)
    return refuse("the array of outputs is null");
  return context->current->run({outputs, count}, context->arena,
                               context->interpreter);
}

size_t kiln_context_arena_bytes(const kiln_context *context) {
  return context && context->current ? context->current->getArenaBytes() : 0;
}

int kiln_context_threads(const kiln_context *context) {
  return context ? context->interpreter.getThreadCount() : 0;
}

kiln_status kiln_context_set_launch_hook(kiln_context *context,
                                         kiln_launch_hook hook,
                                         void *userData) {
  if (!context)
    return refuse("the context is null");
  context->interpreter.setLaunchHook(hook, userData);
  return KILN_OK;
}

kiln_status kiln_context_get_launch_state(const kiln_context *context,
                                          kiln_launch_state *state) {
  if (!context || !state)
    return refuse("the context or the state is null");
  const kiln_launch_state *current = context->interpreter.getLaunchState();
  if (!current)
    return refuse("a launch can be described only from a launch hook");
  *state = *current;
  return KILN_OK;
}

kiln_status kiln_context_set_parallel_loop(kiln_context *context,
                                           kiln_parallel_loop loop,
                                           void *userData) {
  if (!context)
    return refuse("the context is null");
  context->interpreter.setParallelLoop(loop, userData);
  return KILN_OK;
}
