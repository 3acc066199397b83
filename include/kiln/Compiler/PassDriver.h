// The `kiln-opt` command, for the program of that name and for the Python
// package.

#pragma once

namespace kiln {

/// Does all that `main` would, and so registers Kiln's passes for the process.
int runPassDriver(int argc, char **argv);

} // namespace kiln
