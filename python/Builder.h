// The part of `kiln._compiler` with which the PyTorch front end builds IR.

#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void defineBuilder(nanobind::module_ &module);

} // namespace kiln::python
