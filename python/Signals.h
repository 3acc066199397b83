// Lets Python's signal handlers, such as that of Ctrl-C, run during a long run.

#pragma once

#include "Error.h"

#include "kiln/Runtime/kiln.h"

#include <nanobind/nanobind.h>

#include <unistd.h>

namespace kiln::python {

/// Has a handler that raises an exception cancel the run of `context`.
inline void watchSignals(kiln_context *context) {
  auto runHandlers = [](void *running) {
    // Python runs them only on the main thread.
    if (gettid() != getpid())
      return;
    nanobind::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0)
      kiln_context_cancel(static_cast<kiln_context *>(running));
  };
  check(kiln_context_set_poll_hook(context, runHandlers, context));
}

/// Calls `run` without the GIL. Raises its error, or a handler's exception.
template <typename Run>
void runInterruptibly(Run run) {
  kiln_status status = KILN_OK;
  {
    nanobind::gil_scoped_release release;
    status = run();
  }
  if (status != KILN_OK && PyErr_Occurred())
    throw nanobind::python_error();
  check(status);
}

} // namespace kiln::python
