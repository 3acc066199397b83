// The shared object of the artifacts that ArtifactTest.cpp assembles.

#include <cstdint>

/// The test looks for this text, and alters it to get different code.
static volatile const char extra[] = "extra=0";

/// result[task] = x[task] + y[task] + weight[0] + extra
extern "C" [[gnu::visibility("default")]] void
kiln_add(void *const *buffers, const int64_t *, void *scratch, int64_t task) {
  auto buffer = [&](int i) { return static_cast<int64_t *>(buffers[i]); };
  auto *sum = static_cast<volatile int64_t *>(scratch);
  *sum = buffer(0)[task] + buffer(1)[task];
  buffer(3)[task] = *sum + buffer(2)[0] + (extra[6] - '0');
}
