// The `kiln` command, for the program of that name and for the Python package.

#pragma once

namespace kiln::cli {

/// Does all that `main` would, and so takes over the process's signals.
int runCommand(int argc, char **argv);

} // namespace kiln::cli
