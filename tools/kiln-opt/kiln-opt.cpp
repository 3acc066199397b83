// Runs any of Kiln's passes and pipelines on MLIR text.

#include "kiln/Compiler/PassDriver.h"

int main(int argc, char **argv) { return kiln::runPassDriver(argc, argv); }
