// `kiln._runtime.ArgumentReader`, which takes the arguments of a kernel apart.

#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void defineArgumentReader(nanobind::module_ &module);

} // namespace kiln::python
