// The part of `kiln._runtime` that exchanges tensors by DLPack.

#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void defineDLPack(nanobind::module_ &module);

} // namespace kiln::python
