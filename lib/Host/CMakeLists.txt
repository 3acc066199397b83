kiln_passes(kiln/Host Host)

kiln_library(KilnHost
  Placement.cpp
  PlanControlFlow.cpp
  PlanMemory.cpp
  PlanSelects.cpp
  PlanState.cpp
  PlanUpdates.cpp
  ProgramBuilder.cpp
  LINK KilnHostDialect
)
