// Uses every function of the C API, on the artifacts in the current folder.

#define _POSIX_C_SOURCE 200809L

#include "kiln/Runtime/generate.h"
#include "kiln/Runtime/kiln.h"

#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) EXPECT((call) == KILN_OK)

enum { rows = 7, depth = 12, columns = 20 };

static float x[rows][depth], y[rows][columns];
static const int64_t count = 3;
static const kiln_buffer buffers[] = {{y, sizeof y}, {NULL, 0}};

static void expect(int holds, const char *text, int line) {
  if (!holds) {
    fprintf(stderr, "line %d: %s\n%s\n", line, text, kiln_last_error());
    exit(1);
  }
}

static int same(const char *a, const char *b) { return a && !strcmp(a, b); }

static kiln_status setInputs(kiln_context *context, int64_t batch) {
  int64_t dims[] = {batch, depth};
  kiln_tensor inputs[] = {{"x", KILN_F32, 2, dims, x},
                          {NULL, KILN_I64, 0, NULL, &count}};
  return kiln_context_set_inputs(context, /*entry=*/0, inputs, 2);
}

static void runAndCompare(kiln_context *context) {
  memset(y, 0xff, sizeof y);
  OK(setInputs(context, rows));
  kiln_tensor output;
  size_t bytes;
  OK(kiln_context_get_output(context, 0, &output, &bytes));
  EXPECT(same(output.name, "y") && output.dtype == KILN_F32);
  EXPECT(output.rank == 2 && output.dims[0] == rows && bytes == sizeof y);
  OK(kiln_context_run(context, buffers, 2));
  OK(kiln_context_synchronize(context));
  for (int i = 0; i < rows; ++i)
    for (int j = 0; j < columns; ++j) {
      double sum = 0;
      for (int k = 0; k < depth; ++k)
        sum += x[i][k] * sin(k * columns + j);
      EXPECT(fabs(y[i][j] - fmax(sum, 0)) < 1e-5);
    }
  OK(kiln_context_get_output(context, 1, &output, NULL));
  EXPECT(output.dims[1] == count);
  EXPECT(!memcmp((const float *)output.data + count, y[1], 3 * sizeof(float)));
}

/// Destroys the model before its context.
static void useOnce(kiln_model *model) {
  kiln_context *context;
  OK(kiln_context_create(model, NULL, &context));
  kiln_model_destroy(model);
  runAndCompare(context);
  kiln_context_destroy(context);
}

static void checkElementTypes(void) {
  const kiln_dtype types[] = {
      KILN_F64, KILN_F32, KILN_F16, KILN_BF16, KILN_BOOL, KILN_I8, KILN_I16,
      KILN_I32, KILN_I64, KILN_U8,  KILN_U16,  KILN_U32,  KILN_U64};
  const char *names[] = {"f64", "f32", "f16", "bf16", "bool", "i8", "i16",
                         "i32", "i64", "u8",  "u16",  "u32",  "u64"};
  const size_t sizes[] = {8, 4, 2, 2, 1, 1, 2, 4, 8, 1, 2, 4, 8};
  for (int i = 0; i < 13; ++i)
    EXPECT(same(kiln_dtype_name(types[i]), names[i]) &&
           kiln_dtype_size(types[i]) == sizes[i]);
}

static void checkDescription(const kiln_model *model) {
  const kiln_model_info *info = kiln_model_get_info(model);
  EXPECT(info->format_version == 4 && same(info->compiler_version, "0.1.0"));
  EXPECT(info->variant_count == 3 && info->variant->runnable);
  EXPECT(info->entry_count == 2 && same(info->device, "cpu"));
  EXPECT(info->weight_bytes >= sizeof(float) * depth * columns);
  const kiln_variant_info *last = &info->variants[2];
  EXPECT(same(last->target, "neon") && same(last->arch, "aarch64"));
  EXPECT(same(last->cpu, "generic") && strstr(last->features, "neon"));
  EXPECT(last->code_bytes > 0 && last->code_bytes < info->file_bytes);
  EXPECT(same(kiln_model_get_property(model, "origin"), "release 0.1"));

  size_t index;
  OK(kiln_model_find_entry(model, NULL, &index));
  const kiln_entry_info *entry = kiln_model_get_entry(model, index);
  EXPECT(same(entry->name, "main") && entry->launch_count == 2);
  EXPECT(entry->input_count == 2 && entry->output_count == 2);
  const kiln_tensor_info *input = entry->inputs;
  EXPECT(input->dims[0] == KILN_DYNAMIC && same(input->dim_names[0], "batch"));
  EXPECT(same(input[1].name, "count") && input[1].dtype == KILN_I64);
  EXPECT(input->rank == 2 && entry->outputs[1].data_dependent);
  const kiln_launch_info *launch = &entry->launches[1];
  EXPECT(same(launch->kernel, "slice") && strstr(launch->schedule, "map"));
  EXPECT(launch->node_count == 1 && same(launch->nodes[0], "cut"));
}

static void checkLoading(const kiln_model *loaded) {
  const kiln_model_info *info = kiln_model_get_info(loaded);
  kiln_model *model;
  int fd = open("model.kiln", O_RDONLY);
  OK(kiln_model_load_fd(fd, &model));
  useOnce(model);
  OK(kiln_model_load_fd_on(fd, "cpu", &model));
  useOnce(model);
  OK(kiln_model_inspect_fd(fd, &model));
  kiln_model_destroy(model);
  close(fd);
  OK(kiln_model_load_memory(info->file_data, info->file_bytes, &model));
  useOnce(model);
  OK(kiln_model_load_memory_on(info->file_data, info->file_bytes, 0, &model));
  useOnce(model);
  OK(kiln_model_load_in_place(info->file_data, info->file_bytes, 0, &model));
  useOnce(model);
  OK(kiln_model_inspect_file("gpu.kiln", &model));
  EXPECT(same(kiln_model_get_info(model)->variant->target, "sm_80"));
  kiln_model_destroy(model);

  EXPECT(kiln_model_load_file("missing", &model) == KILN_SYSTEM_ERROR);
  EXPECT(kiln_model_load_file("model.mlir", &model) == KILN_BAD_ARTIFACT);
  EXPECT(kiln_model_load_file_on("gpu.kiln", "cpu", &model) ==
         KILN_UNSUPPORTED);
  OK(kiln_device_check_name("cuda:1"));
}

static int64_t flops;

static void countFlops(void *context, size_t launch, int64_t start,
                       int64_t end) {
  kiln_launch_state state;
  OK(kiln_context_get_launch_state(context, &state));
  EXPECT(start <= end && state.nominal_flops == state.flops);
  if (launch == 0)
    EXPECT(state.result == y && state.result_bytes == sizeof y &&
           state.input_bytes == sizeof x && state.weight_bytes > 0);
  flops += state.flops;
}

static void loopInTurn(void *unused, int parts, void (*body)(void *, int),
                       void *work) {
  (void)unused;
  for (int i = 0; i < parts; ++i)
    body(work, i);
}

static void checkContext(const kiln_model *model) {
  kiln_context_options options = {sizeof options, 3, KILN_NO_GRAPHS};
  kiln_context *context;
  OK(kiln_context_create(model, &options, &context));
  EXPECT(kiln_context_threads(context) == 3 && kiln_default_threads() > 0);
  EXPECT(kiln_context_arena_bytes(context) == 0);
  EXPECT(setInputs(context, 101) == KILN_INVALID_ARGUMENT);
  EXPECT(strstr(kiln_last_error(), "a batch of 101 is above 100") != NULL);
  EXPECT(kiln_context_set_stream(context, NULL) != KILN_OK);

  OK(kiln_context_set_parallel_loop(context, loopInTurn, NULL));
  OK(kiln_context_set_launch_hook(context, countFlops, context));
  runAndCompare(context);
  EXPECT(flops >= 2 * rows * depth * columns);
  OK(kiln_context_set_launch_hook(context, NULL, NULL));
  double seconds = -1;
  OK(kiln_context_run_timed(context, buffers, 2, &seconds));
  EXPECT(seconds >= 0);

  size_t entry;
  OK(kiln_model_find_entry(model, "accumulate", &entry));
  int32_t terms[] = {1, -2, 3}, total[3], copy[3], read[3];
  kiln_tensor input = {"terms", KILN_I32, 1, &count, terms};
  kiln_buffer output = {total, sizeof total};
  for (int run = 0; run < 4; ++run) {
    if (run == 2)
      OK(kiln_context_reset_state(context, 0));
    OK(kiln_context_set_inputs(context, entry, &input, 1));
    OK(kiln_context_run(context, &output, 1));
    OK(kiln_context_copy(context, copy, total, sizeof total));
    OK(kiln_context_read(context, read, copy, sizeof total));
    EXPECT(read[1] == -2 * (run % 2 + 1));
  }
  kiln_context_destroy(context);
}

static void checkGenerator(void) {
  kiln_model *model;
  kiln_generator *generator;
  kiln_generator_options options = {sizeof options, 128, 8, 2, 1};
  OK(kiln_model_load_file("language.kiln", &model));
  OK(kiln_generator_create(model, &options, &generator));
  kiln_model_destroy(model);
  EXPECT(kiln_context_threads(kiln_generator_get_context(generator)) == 1);
  const kiln_generator_info *info = kiln_generator_get_info(generator);
  EXPECT(info->vocabulary == 6 && info->context_length == 64);
  EXPECT(info->block_tokens == 16 && info->blocks == 8);

  // Each sequence's tokens as digits, after a leading 9.
  const int64_t prompt[] = {0, 1}, stop = 4;
  const kiln_request requests[] = {
      {sizeof(kiln_request), prompt, 2, 9, 0, 0, 0, 0, NULL, 0, 0},
      {sizeof(kiln_request), prompt, 1, 9, 2.0, 1, 0.5, 7, &stop, 1, 0},
      {sizeof(kiln_request), prompt, 2, 6, 0, 0, 0, 0, 0, 0, KILN_IGNORE_END},
      {sizeof(kiln_request), prompt, 2, 1, 0, 0, 0, 0, 0, 0, KILN_SCORE_PROMPT},
      {sizeof(kiln_request), prompt, 2, 9, 0, 0, 0, 0, NULL, 0, 0}};
  uint64_t sequences[5];
  int64_t digits[] = {9, 9, 9, 9, 9};
  kiln_event last[5] = {{0, 0, 0, KILN_CONTINUES}};
  for (int i = 0; i < 5; ++i)
    OK(kiln_generator_submit(generator, &requests[i], &sequences[i]));
  OK(kiln_generator_cancel(generator, sequences[4]));
  EXPECT(info->sequences == 4 && info->waiting == 2);
  while (info->sequences != 0) {
    const kiln_event *events;
    size_t size;
    OK(kiln_generator_step(generator, &events, &size));
    for (const kiln_event *event = events; event != events + size; ++event)
      for (int i = 0; i < 5; ++i)
        if (event->sequence == sequences[i]) {
          digits[i] = 10 * digits[i] + event->token;
          last[i] = *event;
        }
  }
  EXPECT(digits[0] == 92345 && last[0].finish == KILN_STOPPED);
  EXPECT(digits[1] == 91234 && last[1].finish == KILN_STOPPED);
  EXPECT(digits[2] == 9234501 && last[2].finish == KILN_LENGTH_REACHED);
  EXPECT(fabs(last[3].log_probability - (1 - log(exp(1) + 5))) < 1e-5);
  EXPECT(digits[4] == 9 && info->blocks_in_use == 0);
  kiln_generator_destroy(generator);
}

int main(void) {
  for (int i = 0; i < rows * depth; ++i)
    x[i / depth][i % depth] = (float)cos(i);
  checkElementTypes();
  kiln_model *model;
  OK(kiln_model_load_file("model.kiln", &model));
  OK(kiln_model_verify_weights(model));
  checkDescription(model);
  checkLoading(model);
  checkContext(model);
  kiln_model_destroy(model);
  checkGenerator();
  puts("passed");
  return 0;
}
