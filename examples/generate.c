// Continues several prompts together with a language model that kiln.llm saved,
// from C and with nothing but the runtime library. Each prompt is one argument:
//
//   kiln-generate smol.kiln "1 4093 198" "1 9690"

#include "kiln/Runtime/generate.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { maxPromptLength = 4096, newTokens = 8 };

static void check(kiln_status status) {
  if (status != KILN_OK) {
    fprintf(stderr, "%s\n", kiln_last_error());
    exit(1);
  }
}

static void submit(kiln_generator *generator, const char *text) {
  int64_t prompt[maxPromptLength];
  kiln_request request = {
      .size = sizeof request, .prompt = prompt, .max_new_tokens = newTokens};
  for (char *end; request.prompt_length < maxPromptLength; text = end) {
    prompt[request.prompt_length] = strtoll(text, &end, 10);
    if (end == text)
      break;
    ++request.prompt_length;
  }
  uint64_t sequence;
  check(kiln_generator_submit(generator, &request, &sequence));
}

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL.kiln \"TOKEN...\"...\n", argv[0]);
    return 2;
  }
  kiln_model *model;
  kiln_generator *generator;
  check(kiln_model_load_file(argv[1], &model));
  check(kiln_generator_create(model, NULL, &generator));
  kiln_model_destroy(model);

  for (int i = 2; i < argc; ++i)
    submit(generator, argv[i]);
  while (kiln_generator_get_info(generator)->sequences != 0) {
    const kiln_event *events;
    size_t count;
    check(kiln_generator_step(generator, &events, &count));
    for (size_t i = 0; i < count; ++i)
      printf("sequence %" PRIu64 ": %" PRId64 "%s\n", events[i].sequence,
             events[i].token, events[i].finish ? " (last)" : "");
  }
  kiln_generator_destroy(generator);
  return 0;
}
