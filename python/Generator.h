// The part of `kiln._runtime` that generates tokens.

#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void defineGenerator(nanobind::module_ &module);

} // namespace kiln::python
