// Raises `kiln.Error` from either extension module.

#pragma once

#include "kiln/Runtime/kiln.h"

#include <nanobind/nanobind.h>

namespace kiln::python {

/// The caller must hold the GIL. nanobind reports errors by C++ exception,
/// which is why these modules alone are built with them.
[[noreturn]] inline void raiseError(const char *message) {
  nanobind::object type = nanobind::module_::import_("kiln").attr("Error");
  // Unlike PyErr_SetString, this accepts names that are not valid UTF-8.
  PyErr_Format(type.ptr(), "%s", message);
  throw nanobind::python_error();
}

inline void check(kiln_status status) {
  if (status != KILN_OK)
    raiseError(kiln_last_error());
}

} // namespace kiln::python
