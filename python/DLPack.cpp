// Borrows other libraries' tensors, and lends Kiln's. An element type here is
// DLPack's: a code and a number of bits.

#include "DLPack.h"
#include "Error.h"

#include "kiln/Runtime/Device.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace nb = nanobind;

namespace kiln::python {
namespace {

using ElementType = std::pair<uint8_t, uint8_t>;
using Lent = nb::ndarray<nb::array_api>;

template <typename Array>
std::vector<size_t> getShape(const Array &array) {
  return {array.shape_ptr(), array.shape_ptr() + array.ndim()};
}

/// Keeps a tensor alive, on whichever device it is.
struct Borrowed {
  ElementType getType() const {
    if (tensor.dtype().lanes != 1)
      raiseError("tensors of vectors are not supported");
    return {tensor.dtype().code, tensor.dtype().bits};
  }

  std::vector<int64_t> getStrides() const {
    return {tensor.stride_ptr(), tensor.stride_ptr() + tensor.ndim()};
  }

  /// The elements of a tensor on the host, as unsigned integers.
  nb::ndarray<nb::numpy, nb::ro> viewBits() {
    nb::dlpack::dtype bits{uint8_t(nb::dlpack::dtype_code::UInt),
                           tensor.dtype().bits, /*lanes=*/1};
    return {tensor.data(),  tensor.ndim(),       getShape(tensor).data(),
            nb::find(this), tensor.stride_ptr(), bits};
  }

  nb::ndarray<nb::ro> tensor;
};

Lent lendAs(nb::handle bits, ElementType type) {
  auto array = nb::cast<nb::ndarray<nb::device::cpu>>(bits, /*convert=*/false);
  return {array.data(),           array.ndim(),
          getShape(array).data(), bits,
          array.stride_ptr(),     {type.first, type.second, /*lanes=*/1}};
}

/// A new tensor on a model's GPU, and its address.
std::pair<Lent, uintptr_t> allocate(const nb::capsule &model, int ordinal,
                                    ElementType type,
                                    const std::vector<size_t> &shape) {
  size_t bytes = type.second / 8;
  for (size_t size : shape)
    bytes *= size;
  auto memory = std::make_unique<runtime::Allocation>();
  check(runtime::allocateOutput(*static_cast<kiln_model *>(model.data()),
                                std::max<size_t>(bytes, 1), *memory));
  char *data = memory->get();
  nb::capsule owner(memory.release(), [](void *memory) noexcept {
    delete static_cast<runtime::Allocation *>(memory);
  });
  return {Lent(data, shape.size(), shape.data(), owner, /*strides=*/nullptr,
               {type.first, type.second, /*lanes=*/1}, nb::device::cuda::value,
               ordinal),
          reinterpret_cast<uintptr_t>(data)};
}

} // namespace

void defineDLPack(nb::module_ &module) {
  nb::class_<Borrowed>(module, "Borrowed")
      .def(nb::init<nb::ndarray<nb::ro>>())
      .def("type", &Borrowed::getType)
      .def("shape", [](Borrowed &self) { return getShape(self.tensor); })
      .def("strides", &Borrowed::getStrides)
      .def("address",
           [](Borrowed &self) {
             return reinterpret_cast<uintptr_t>(self.tensor.data());
           })
      .def("view_bits", &Borrowed::viewBits);
  module.def("lend_as", lendAs);
  module.def("allocate", allocate);
}

} // namespace kiln::python
