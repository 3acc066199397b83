// The one function that a library from `--emit shared` adds to the runtime.

#include "kiln/Runtime/kiln.h"

// The linker puts the artifact between these.
__attribute__((visibility("hidden"))) extern const char kilnArtifactStart[],
    kilnArtifactEnd[];

// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage)
KILN_API kiln_status kiln_load(const char *device, kiln_model **model) {
  size_t bytes = (uintptr_t)kilnArtifactEnd - (uintptr_t)kilnArtifactStart;
  return kiln_model_load_in_place(kilnArtifactStart, bytes, device, model);
}
