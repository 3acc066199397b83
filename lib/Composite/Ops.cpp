// Defines the composite dialect, whose ops call the decompositions.

#include "kiln/Composite/Ops.h"
#include "kiln/Composite/Calls.h"
#include "kiln/Composite/Detection.h"
#include "kiln/Composite/Passes.h"
#include "kiln/Composite/Random.h"
#include "kiln/Composite/Recurrent.h"
#include "kiln/Composite/Sampling.h"
#include "kiln/Composite/Scans.h"
#include "kiln/Composite/Searches.h"
#include "kiln/Composite/Signals.h"
#include "kiln/Composite/Windows.h"

#include "kiln/Composite/Dialect.cpp.inc"
#include "kiln/Composite/Interfaces.cpp.inc"
#define GET_OP_CLASSES
#include "kiln/Composite/Ops.cpp.inc"

namespace kiln::composite {

void CompositeDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "kiln/Composite/Ops.cpp.inc"
      >();
}

void registerDialect(DialectRegistry &registry) {
  registry.insert<CompositeDialect>();
}

} // namespace kiln::composite
