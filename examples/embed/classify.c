// Runs a compiled classifier on one image of raw floats, and prints the best
// class and its score. It needs the runtime alone.
//
//   classify resnet18.kiln image.bin

#include <kiln/Runtime/kiln.h>

#include <stdio.h>
#include <stdlib.h>

static void require(int holds, const char *message) {
  if (!holds) {
    fprintf(stderr, "%s\n", message);
    exit(1);
  }
}

static void check(kiln_status status) {
  require(status == KILN_OK, kiln_last_error());
}

int main(int argc, char **argv) {
  require(argc == 3, "usage: classify MODEL.kiln IMAGE.bin");
  kiln_model *model = NULL;
  kiln_context *context = NULL;
  check(kiln_model_load_file(argv[1], &model));
  check(kiln_context_create(model, NULL, &context));

  // Whatever the model leaves open, such as the batch, is 1.
  const kiln_entry_info *entry = kiln_model_get_entry(model, 0);
  require(entry->input_count == 1 && entry->inputs[0].rank == 4 &&
              entry->output_count == 1 && entry->outputs[0].dtype == KILN_F32,
          "the model must take one image, and give its scores");
  int64_t dims[4];
  size_t count = 1;
  for (int axis = 0; axis < 4; ++axis) {
    int64_t size = entry->inputs[0].dims[axis];
    count *= dims[axis] = size == KILN_DYNAMIC ? 1 : size;
  }
  float *pixels = malloc(count * sizeof(float));
  FILE *file = fopen(argv[2], "rb");
  require(pixels && file && fread(pixels, sizeof(float), count, file) == count,
          "cannot read a whole image");
  fclose(file);

  kiln_tensor input = {NULL, KILN_F32, 4, dims, pixels}, output;
  kiln_buffer buffer;
  check(kiln_context_set_inputs(context, /*entry=*/0, &input, 1));
  check(kiln_context_get_output(context, 0, &output, &buffer.bytes));
  float *scores = buffer.data = malloc(buffer.bytes);
  check(kiln_context_run(context, &buffer, 1));

  size_t best = 0;
  for (size_t i = 1; i < buffer.bytes / sizeof(float); ++i)
    best = scores[i] > scores[best] ? i : best;
  printf("class %zu, score %g\n", best, scores[best]);

  free(scores);
  free(pixels);
  kiln_context_destroy(context);
  kiln_model_destroy(model);
  return 0;
}
