// Runs a compiled model from C, with nothing but the shared runtime library.

#include "kiln/Runtime/kiln.h"

#include <stdio.h>
#include <stdlib.h>

static void check(kiln_status status) {
  if (status != KILN_OK) {
    fprintf(stderr, "%s\n", kiln_last_error());
    exit(1);
  }
}

/// Takes a model and its entry point, which maps [rows, 2] floats to floats.
int main(int argc, char **argv) {
  kiln_model *model;
  kiln_context *context;
  size_t entry;
  if (argc != 3)
    return 2;
  check(kiln_model_load_file(argv[1], &model));
  check(kiln_model_find_entry(model, argv[2], &entry));
  check(kiln_context_create(model, NULL, &context));

  const float x[] = {1, -2, 3, -4};
  for (int64_t rows = 0; rows <= 2; ++rows) {
    int64_t dims[] = {rows, 2};
    kiln_tensor input = {"x", KILN_F32, 2, dims, x};
    kiln_tensor output;
    float y[4];
    kiln_buffer buffer = {y, sizeof(y)};
    size_t bytes;
    check(kiln_context_set_inputs(context, entry, &input, 1));
    check(kiln_context_get_output(context, 0, &output, &bytes));
    check(kiln_context_run(context, &buffer, 1));
    printf("%s =", output.name);
    for (size_t i = 0; i < bytes / sizeof(float); ++i)
      printf(" %g", y[i]);
    printf("\n");
  }
  kiln_context_destroy(context);
  kiln_model_destroy(model);
  return 0;
}
