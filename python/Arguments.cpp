// The quick way through the arguments of a launch. It takes only the usual
// ones, and leaves the others and all errors to kiln/_jit/arguments.py.

#include "Arguments.h"

#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdint>
#include <vector>

namespace kiln::python {
namespace {
namespace nb = nanobind;

nb::object intern(const char *name) {
  return nb::steal(PyUnicode_InternFromString(name));
}

class ArgumentReader {
public:
  /// Of the objects of `symbolTypes`, equal ones give the same code.
  ArgumentReader(std::vector<bool> isConstant, nb::object arrayType,
                 nb::tuple symbolTypes)
      : isConstant(std::move(isConstant)), arrayType(std::move(arrayType)),
        symbolTypes(std::move(symbolTypes)) {}

  /// A key that is equal only for arguments that take the same code, the
  /// address and length of each tensor, and the numbers. Otherwise None.
  nb::object read(const nb::list &values, const nb::tuple &tensorTypes) const {
    Found found{tensorTypes};
    for (size_t i = 0; i < isConstant.size(); ++i)
      if (!add(values[i], isConstant[i], found))
        return nb::none();
    return nb::make_tuple(nb::tuple(found.key), found.spans, found.numbers);
  }

private:
  struct Found {
    const nb::tuple &tensorTypes;
    nb::list key = {}, spans = {}, numbers = {};
  };

  bool add(nb::handle value, bool isConstant, Found &found) const {
    found.key.append(value.type());
    if (PyTuple_CheckExact(value.ptr())) {
      found.key.append(nb::len(value));
      for (nb::handle item : nb::borrow<nb::tuple>(value))
        if (!add(item, isConstant, found))
          return false;
      return true;
    }
    if (isConstant || value.is_none())
      return addConstant(value, found);
    if (PyLong_CheckExact(value.ptr()))
      return addInteger(value, found);
    if (PyFloat_CheckExact(value.ptr())) {
      found.numbers.append(std::bit_cast<uint32_t>(nb::cast<float>(value)));
      return true;
    }
    if (value.type().is(arrayType))
      return addArray(value, found);
    for (nb::handle type : found.tensorTypes)
      if (value.type().is(type))
        return addTensor(value, found);
    return false;
  }

  bool addConstant(nb::handle value, Found &found) const {
    if (PyFloat_CheckExact(value.ptr())) {
      found.key.append(std::bit_cast<uint64_t>(nb::cast<double>(value)));
      return true;
    }
    found.key.append(value);
    return nb::isinstance(value, symbolTypes);
  }

  static bool addInteger(nb::handle value, Found &found) {
    int32_t number = 0;
    if (!nb::try_cast(value, number) || number < 0)
      return false;
    found.key.append(number == 1);
    if (number != 1)
      found.numbers.append(value);
    return true;
  }

  bool addArray(nb::handle array, Found &found) const {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) {
      PyErr_Clear();
      return false;
    }
    bool isPlain = view.itemsize > 0;
    Py_ssize_t length = view.len == 0 ? 0 : 1;
    for (int axis = 0; axis < view.ndim && isPlain && length > 0; ++axis) {
      Py_ssize_t reach = (view.shape[axis] - 1) * view.strides[axis];
      isPlain = reach >= 0 && reach % view.itemsize == 0;
      length += reach / view.itemsize;
    }
    found.key.append(array.attr(dtype));
    found.key.append(view.readonly);
    found.spans.append(
        nb::make_tuple(reinterpret_cast<uintptr_t>(view.buf), length));
    PyBuffer_Release(&view);
    return isPlain;
  }

  bool addTensor(nb::handle tensor, Found &found) const {
    auto holds = [](const nb::object &flag) { return flag.ptr() == Py_True; };
    if (!holds(tensor.attr(isCpu)) || holds(tensor.attr(isNegated)()))
      return false;
    found.key.append(tensor.attr(dtype));
    try {
      nb::object address = tensor.attr(getAddress)();
      auto length = nb::cast<int64_t>(tensor.attr(count)());
      if (length > 0 && !holds(tensor.attr(isContiguous)())) {
        auto sizes = nb::cast<std::vector<int64_t>>(tensor.attr("shape"));
        auto strides = nb::cast<std::vector<int64_t>>(tensor.attr("stride")());
        length = 1;
        for (size_t axis = 0; axis < sizes.size(); ++axis)
          length += (sizes[axis] - 1) * strides[axis];
      }
      found.spans.append(nb::make_tuple(address, length));
      return true;
    } catch (const nb::python_error &) {
      // A sparse tensor has no address.
      return false;
    }
  }

  std::vector<bool> isConstant;
  nb::object arrayType;
  nb::tuple symbolTypes;
  nb::object dtype = intern("dtype"), isCpu = intern("is_cpu"),
             isNegated = intern("is_neg"), getAddress = intern("data_ptr"),
             count = intern("numel"), isContiguous = intern("is_contiguous");
};

} // namespace

void defineArgumentReader(nanobind::module_ &module) {
  nanobind::class_<ArgumentReader>(module, "ArgumentReader")
      .def(nanobind::init<std::vector<bool>, nanobind::object,
                          nanobind::tuple>())
      .def("read", &ArgumentReader::read);
}

} // namespace kiln::python
