// The functions behind `kiln.check`, `kiln.profile` and `kiln.tune`.

#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void defineTools(nanobind::module_ &module);

} // namespace kiln::python
