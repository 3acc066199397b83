// The program `kiln`.

#include "Commands.h"

int main(int argc, char **argv) { return kiln::cli::runCommand(argc, argv); }
