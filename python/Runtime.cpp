// `kiln._runtime`: the C API for Python, with no LLVM behind it. Conveniences
// belong in kiln/_model.py.

#include "Arguments.h"
#include "DLPack.h"
#include "Error.h"
#include "Generator.h"
#include "Launcher.h"
#include "OpenMP.h"
#include "Signals.h"

#include "kiln/Runtime/Saving.h"
#include "kiln/Runtime/kiln.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace nb = nanobind;
using kiln::python::check;
using kiln::python::OpenMP;
using kiln::python::raiseError;
using kiln::runtime::StateValues;

namespace {

/// Names come from the model's file, so they may be any bytes.
nb::object text(const char *bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes, std::strlen(bytes), "replace"));
}

/// (name, type name, shape), with a dynamic dimension as its symbol or None.
nb::list describe(const kiln_tensor_info *tensors, size_t count) {
  nb::list descriptions;
  for (const auto *tensor = tensors; tensor != tensors + count; ++tensor) {
    nb::list shape;
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
      const char *symbol = tensor->dim_names[axis];
      if (tensor->dims[axis] != KILN_DYNAMIC)
        shape.append(tensor->dims[axis]);
      else
        shape.append(*symbol ? text(symbol) : nb::none());
    }
    descriptions.append(nb::make_tuple(
        text(tensor->name), kiln_dtype_name(tensor->dtype), nb::tuple(shape)));
  }
  return descriptions;
}

/// One entry point of a loaded artifact.
struct Model {
  Model(int fd, const std::optional<std::string> &device,
        const std::optional<std::string> &entryName, bool maps) {
    kiln_model *loaded = nullptr;
    kiln_status status = KILN_OK;
    {
      nb::gil_scoped_release release;
      status = (maps ? kiln_model_map_fd : kiln_model_load_fd_on)(
          fd, device ? device->c_str() : nullptr, &loaded);
    }
    check(status);
    handle.reset(loaded);
    check(kiln_model_find_entry(
        loaded, entryName ? entryName->c_str() : nullptr, &entry));
    info = kiln_model_get_entry(loaded, entry);
  }

  void verifyWeights() const {
    kiln_status status = KILN_OK;
    {
      nb::gil_scoped_release release;
      status = kiln_model_verify_weights(handle.get());
    }
    check(status);
  }

  const char *getDevice() const {
    return kiln_model_get_info(handle.get())->device;
  }

  nb::list getInputs() const {
    return describe(info->inputs, info->input_count);
  }

  nb::list getOutputs() const {
    return describe(info->outputs, info->output_count);
  }

  bool hasState() const { return info->state_count != 0; }
  bool isRandom() const { return info->is_random; }
  uint64_t getSeed() const { return kiln_model_get_seed(handle.get()); }
  void setSeed(uint64_t seed) const {
    check(kiln_model_set_seed(handle.get(), seed));
  }

  nb::list getKernels() const {
    nb::list kernels;
    for (size_t index = 0; index < info->launch_count; ++index) {
      const kiln_launch_info &launch = info->launches[index];
      nb::list nodes;
      for (size_t node = 0; node < launch.node_count; ++node)
        nodes.append(text(launch.nodes[node]));
      kernels.append(nb::make_tuple(text(launch.kernel), nb::tuple(nodes),
                                    text(launch.schedule)));
    }
    return kernels;
  }

  nb::object getProperty(const char *name) const {
    const char *value = kiln_model_get_property(handle.get(), name);
    return value ? text(value) : nb::none();
  }

  std::unique_ptr<kiln_model, void (*)(kiln_model *)> handle{
      nullptr, kiln_model_destroy};
  size_t entry = 0;
  const kiln_entry_info *info = nullptr;
};

/// A type that NumPy lacks, such as bfloat16, travels as its bits.
nb::dlpack::dtype arrayType(kiln_dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::UInt;
  if (dtype == KILN_BOOL)
    code = Code::Bool;
  else if (dtype <= KILN_F16)
    code = Code::Float;
  else if (dtype >= KILN_I8 && dtype <= KILN_I64)
    code = Code::Int;
  return {uint8_t(code), uint8_t(8 * kiln_dtype_size(dtype)), /*lanes=*/1};
}

using InputArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using OutputArray = nb::ndarray<nb::numpy>;
/// A name, the value of a kiln_dtype, and an array of elements of that size.
using Input = std::tuple<std::string, int, InputArray>;
/// The same with a shape and an address on the GPU.
using DeviceInput =
    std::tuple<std::string, int, std::vector<int64_t>, uintptr_t>;

/// With NumPy's own 16-byte alignment, vector stores would straddle cache
/// lines. A large output gets huge pages, as a tile's rows each lie on another
/// page.
void *allocateOutput(size_t bytes) {
  constexpr size_t line = 64, hugePage = 2 << 20;
  size_t alignment = bytes < hugePage ? line : hugePage;
  size_t size = (std::max(bytes, line) + alignment - 1) / alignment * alignment;
  void *data = std::aligned_alloc(alignment, size);
  if (data && alignment == hugePage)
    madvise(data, size, MADV_HUGEPAGE);
  return data;
}

class Context {
public:
  Context(const Model &model, const kiln_context_options &options,
          OpenMP *openMP)
      : model(model) {
    kiln_context *created = nullptr;
    check(kiln_context_create(model.handle.get(), &options, &created));
    handle.reset(created);
    kiln::python::watchSignals(created);
    if (openMP)
      check(kiln_context_set_parallel_loop(created, OpenMP::loop, openMP));
  }

  kiln_context &get() const { return *handle; }

  nb::list run(std::span<const kiln_tensor> inputs) {
    return run(inputs, [&](size_t index) { return makeOutput(index); });
  }

  /// `allocate(type name, shape)` gives a new tensor and its address. Without a
  /// `stream`, this takes CUDA's default one and waits for it.
  nb::list runOnDevice(std::span<const kiln_tensor> inputs,
                       std::optional<uintptr_t> stream, nb::handle allocate) {
    check(kiln_context_set_stream(
        handle.get(), reinterpret_cast<void *>(stream.value_or(0))));
    nb::list outputs = run(inputs, [&](size_t index) {
      return makeDeviceOutput(index, allocate);
    });
    if (!stream)
      check([&] {
        nb::gil_scoped_release release;
        return kiln_context_synchronize(handle.get());
      }());
    return outputs;
  }

private:
  template <typename MakeOutput>
  nb::list run(std::span<const kiln_tensor> inputs, MakeOutput make) {
    check(kiln_context_set_inputs(handle.get(), model.entry, inputs.data(),
                                  inputs.size()));
    size_t count = model.info->output_count;
    nb::list outputs;
    buffers.assign(count, {});
    for (size_t index = 0; index < count; ++index)
      outputs.append(model.info->outputs[index].data_dependent ? nb::none()
                                                               : make(index));
    kiln::python::runInterruptibly(
        [&] { return kiln_context_run(handle.get(), buffers.data(), count); });
    for (size_t index = 0; index < count; ++index)
      if (model.info->outputs[index].data_dependent)
        outputs[index] = make(index);
    return outputs;
  }

  nb::object makeDeviceOutput(size_t index, nb::handle allocate) {
    kiln_tensor tensor{};
    size_t bytes = 0;
    check(kiln_context_get_output(handle.get(), index, &tensor, &bytes));
    nb::object made =
        allocate(kiln_dtype_name(tensor.dtype),
                 std::vector(tensor.dims, tensor.dims + tensor.rank));
    auto *data = reinterpret_cast<void *>(nb::cast<uintptr_t>(made[1]));
    buffers[index] = {data, bytes};
    if (tensor.data)
      check(kiln_context_copy(handle.get(), data, tensor.data, bytes));
    return made[0];
  }

  /// A new array for an output, holding its value if the context has that.
  nb::object makeOutput(size_t index) {
    kiln_tensor tensor{};
    size_t bytes = 0;
    check(kiln_context_get_output(handle.get(), index, &tensor, &bytes));
    void *data = allocateOutput(bytes);
    if (!data)
      raiseError("the outputs do not fit in memory");
    nb::capsule owner(data, [](void *data) noexcept { std::free(data); });
    buffers[index] = {data, bytes};
    if (tensor.data)
      std::memcpy(data, tensor.data, bytes);
    shape.assign(tensor.dims, tensor.dims + tensor.rank);
    return OutputArray(data, shape.size(), shape.data(), owner,
                       /*strides=*/nullptr, arrayType(tensor.dtype))
        .cast();
  }

  const Model &model;
  std::unique_ptr<kiln_context, void (*)(kiln_context *)> handle{
      nullptr, kiln_context_destroy};
  std::vector<kiln_buffer> buffers;
  std::vector<size_t> shape;
};

/// Borrows the memory of a NumPy array that a kernel can read as it is.
class PlainArray {
public:
  PlainArray() = default;
  PlainArray(const PlainArray &) = delete;
  ~PlainArray() { PyBuffer_Release(&view); }

  /// Fails, with no exception, unless `array` is dense, row-major, aligned, in
  /// native byte order and of type `dtype`.
  bool borrow(nb::handle array, kiln_dtype dtype) {
    if (PyObject_GetBuffer(array.ptr(), &view,
                           PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
      PyErr_Clear();
      return false;
    }
    // Indexed by kiln_dtype. NumPy adds a prefix if the array is misaligned or
    // swapped, and has no code for bfloat16 or the narrow types.
    constexpr std::string_view formats = "dfe ?bhilBHIL";
    tensor = {nullptr, dtype, static_cast<size_t>(view.ndim), view.shape,
              view.buf};
    return dtype < formats.size() && view.format == formats.substr(dtype, 1);
  }

  kiln_tensor tensor = {};

private:
  Py_buffer view = {};
};

/// Runs a model for any number of callers at once, each in a context that no
/// other is using. The GIL guards the idle ones.
class Runner {
public:
  Runner(const Model &model, int threads, OpenMP *openMP, bool onDevice)
      : model(model), openMP(openMP) {
    options = {sizeof(options), threads, onDevice ? KILN_DEVICE_TENSORS : 0U};
    for (nb::handle input : model.getInputs())
      inputNames.append(input[0]);
    for (nb::handle output : model.getOutputs())
      outputNames.append(output[0]);
  }

  Runner(const Runner &) = delete;

  nb::list run(const std::vector<Input> &inputs) {
    std::vector<kiln_tensor> tensors;
    tensors.reserve(inputs.size());
    for (const auto &[name, dtype, array] : inputs)
      tensors.push_back({name.c_str(), static_cast<kiln_dtype>(dtype),
                         array.ndim(), array.shape_ptr(), array.data()});
    return execute(tensors);
  }

  nb::list runOnDevice(const std::vector<DeviceInput> &inputs,
                       std::optional<uintptr_t> stream, nb::handle allocate) {
    std::vector<kiln_tensor> tensors;
    tensors.reserve(inputs.size());
    for (const auto &[name, dtype, shape, address] : inputs)
      tensors.push_back({name.c_str(), static_cast<kiln_dtype>(dtype),
                         shape.size(), shape.data(),
                         reinterpret_cast<void *>(address)});
    return borrowContext()->runOnDevice(tensors, stream, allocate);
  }

  // A model with state has one context, as Python lets its callers take turns.

  StateValues readStates() {
    StateValues values;
    check(kiln::runtime::readStates(borrowContext()->get(), values));
    return values;
  }
  void takeStates(Runner &other) {
    check(
        kiln::runtime::writeStates(borrowContext()->get(), other.readStates()));
  }
  void resetStates() {
    check(kiln_context_reset_state(&borrowContext()->get(), /*rows=*/0));
  }

  /// The outputs by name, or None if the call is not a plain one.
  nb::object tryRun(nb::handle inputs) {
    if (!PyDict_CheckExact(inputs.ptr()))
      return nb::none();
    nb::object outputs = tryCall(nb::tuple(), nb::borrow<nb::dict>(inputs));
    if (outputs.is_none())
      return outputs;
    nb::dict named;
    for (size_t index = 0; index < outputNames.size(); ++index)
      named[outputNames[index]] = outputs[index];
    return named;
  }

  /// The usual call gives each input once, as an array that needs no copy. It
  /// skips the checks and conversions in Python, which cost more than a small
  /// model does. Any other call gives None.
  nb::object tryCall(const nb::tuple &positional, const nb::dict &named) {
    size_t count = inputNames.size();
    if (positional.size() + named.size() != count)
      return nb::none();
    std::vector<PlainArray> arrays(count);
    std::vector<kiln_tensor> tensors(count);
    for (size_t index = 0; index < count; ++index) {
      nb::handle value =
          index < positional.size()
              ? PyTuple_GetItem(positional.ptr(), index)
              : PyDict_GetItem(named.ptr(), inputNames[index].ptr());
      if (!value || !value.type().is(arrayClass) ||
          !arrays[index].borrow(value, model.info->inputs[index].dtype))
        return nb::none();
      tensors[index] = arrays[index].tensor;
    }
    return execute(tensors);
  }

private:
  struct PutBack {
    void operator()(Context *context) const {
      runner->idle.emplace_back(context);
    }
    Runner *runner;
  };

  std::unique_ptr<Context, PutBack> borrowContext() {
    if (idle.empty())
      idle.push_back(std::make_unique<Context>(model, options, openMP));
    std::unique_ptr<Context, PutBack> context(idle.back().release(), {this});
    idle.pop_back();
    return context;
  }

  nb::list execute(std::span<const kiln_tensor> inputs) {
    return borrowContext()->run(inputs);
  }

  const Model &model;
  kiln_context_options options = {};
  OpenMP *openMP;
  nb::list inputNames, outputNames;
  nb::object arrayClass = nb::module_::import_("numpy").attr("ndarray");
  std::vector<std::unique_ptr<Context>> idle;
};

/// The two parts of the model's file, with the state that `runner` has. The
/// second is a view that must not outlive the model.
nb::tuple save(const Model &model, Runner *runner) {
  auto [start, rest] = kiln::runtime::save(
      *model.handle, runner ? runner->readStates() : StateValues());
  return nb::make_tuple(
      nb::bytes(start.data(), start.size()),
      nb::steal(PyMemoryView_FromMemory(const_cast<char *>(rest.data()),
                                        std::ssize(rest), PyBUF_READ)));
}

} // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares it.
NB_MODULE(_runtime, module) {
  // A model that is alive at exit is no leak of Kiln's: a daemon thread may
  // hold it, or Dynamo, whose cache on a function's code hides the function's
  // globals from the collector. `python -X dev` still lists such objects.
  nb::set_leak_warnings(nb::cast<bool>(
      nb::module_::import_("sys").attr("flags").attr("dev_mode")));

  nb::dict dtypes;
  for (int dtype = KILN_F64; dtype <= KILN_U2; ++dtype)
    dtypes[kiln_dtype_name(static_cast<kiln_dtype>(dtype))] = dtype;
  module.attr("DTYPES") = dtypes;
  module.attr("VERSION") = KILN_VERSION;
  module.def(
      "check_device_name",
      [](const std::optional<std::string> &device) {
        check(kiln_device_check_name(device ? device->c_str() : nullptr));
      },
      nb::arg().none());
  module.def("load_driver", [](const nb::bytes &path) {
    check(kiln_driver_load(path.c_str()));
  });

  nb::class_<Model>(module, "Model")
      .def(nb::init<int, const std::optional<std::string> &,
                    const std::optional<std::string> &, bool>(),
           nb::arg("fd"), nb::arg("device").none(), nb::arg("entry").none(),
           nb::arg("mmap"))
      .def("verify_weights", &Model::verifyWeights)
      .def("device", &Model::getDevice)
      .def("inputs", &Model::getInputs)
      .def("outputs", &Model::getOutputs)
      .def("kernels", &Model::getKernels)
      .def("has_state", &Model::hasState)
      .def("is_random", &Model::isRandom)
      .def_prop_rw("seed", &Model::getSeed, &Model::setSeed)
      .def("property", &Model::getProperty)
      .def("handle", [](Model &self) { return nb::capsule(self.handle.get()); })
      .def("save", save, nb::arg().none());
  kiln::python::defineDLPack(module);
  kiln::python::defineGenerator(module);
  nb::class_<OpenMP>(module, "OpenMP").def(nb::init<const std::string &>());
  kiln::python::defineArgumentReader(module);
  kiln::python::defineLauncher(module);
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const Model &, int, OpenMP *, bool>(), nb::arg("model"),
           nb::arg("threads"), nb::arg("openmp").none(),
           nb::arg("on_device") = false, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 4>())
      .def("take_state", &Runner::takeStates)
      .def("reset_state", &Runner::resetStates)
      .def("run", &Runner::run)
      .def("run_on_device", &Runner::runOnDevice, nb::arg(), nb::arg().none(),
           nb::arg())
      .def("try_run", &Runner::tryRun, nb::arg().none())
      .def("try_call", &Runner::tryCall);
}
