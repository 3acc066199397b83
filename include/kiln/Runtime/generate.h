// The C API for generating tokens with a language model that `kiln.llm` has
// compiled. A generator owns a context and its cache, and serves one thread at
// a time. Sequences join and leave between steps:
//
//   kiln_generator_create(model, NULL, &generator);
//   kiln_generator_submit(generator, &request, &sequence);
//   while (kiln_generator_get_info(generator)->sequences != 0) {
//     kiln_generator_step(generator, &events, &count);
//     ...  // events[i].token continues events[i].sequence
//   }

#pragma once

#include "kiln/Runtime/kiln.h"

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size)

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_generator kiln_generator;

/// Zero every field that you do not set.
typedef struct kiln_generator_options {
  /// sizeof(kiln_generator_options), which lets the struct grow.
  size_t size;
  /// The tokens that the cache can hold, rounded up to whole blocks. The
  /// default is 16384, or on the CPU the context length if that is more.
  size_t cache_tokens;
  /// The most tokens in one step; 512 by default. A longer prompt takes
  /// several.
  size_t step_tokens;
  /// The most sequences that run together; 32 by default.
  size_t max_sequences;
  /// As in kiln_context_options.
  size_t threads;
} kiln_generator_options;

/// `options` may be null. The model may be destroyed before the generator.
KILN_API kiln_status kiln_generator_create(
    const kiln_model *model, const kiln_generator_options *options,
    kiln_generator **generator);

/// Accepts null.
KILN_API void kiln_generator_destroy(kiln_generator *generator);

typedef struct kiln_generator_info {
  size_t vocabulary;
  size_t context_length;
  /// The tokens in each block of the cache.
  size_t block_tokens;
  size_t blocks;
  size_t blocks_in_use;
  /// Those that have been submitted and not finished, and how many of them wait
  /// for room.
  size_t sequences;
  size_t waiting;
} kiln_generator_info;

/// Null if `generator` is null. It lives as long as the generator, which keeps
/// it up to date.
KILN_API const kiln_generator_info *
kiln_generator_get_info(const kiln_generator *generator);

/// The context that runs the steps, to give it hooks or a parallel loop, or to
/// cancel a step.
KILN_API kiln_context *kiln_generator_get_context(kiln_generator *generator);

typedef enum kiln_request_flag {
  /// The model's own end-of-sequence tokens do not stop it.
  KILN_IGNORE_END = 1,
  /// Generates nothing. Each token of the prompt but the first gets an event
  /// with its log probability.
  KILN_SCORE_PROMPT = 2,
} kiln_request_flag;

/// Zero every field that you do not set. The arrays are copied.
typedef struct kiln_request {
  /// sizeof(kiln_request), which lets the struct grow.
  size_t size;
  const int64_t *prompt;
  size_t prompt_length;
  /// At least 1. A sequence also ends when its context is full.
  size_t max_new_tokens;
  /// 0 takes the likeliest token. Otherwise logits are divided by this, cut to
  /// the `top_k` greatest, and then to the fewest whose probabilities add up to
  /// `top_p`. A `top_k` or `top_p` of 0 cuts nothing.
  double temperature;
  size_t top_k;
  double top_p;
  /// Each sequence draws its own numbers, whatever others run beside it.
  uint64_t seed;
  /// Each of these is the sequence's last, once it has been generated.
  const int64_t *stop_tokens;
  size_t stop_count;
  /// A sum of kiln_request_flag values.
  uint64_t flags;
} kiln_request;

/// Queues a sequence, and gives it a number that is never used again. It starts
/// when all before it have, and the cache has room for its prompt and all of
/// its new tokens. One that could never fit is refused.
KILN_API kiln_status kiln_generator_submit(kiln_generator *generator,
                                           const kiln_request *request,
                                           uint64_t *sequence);

/// Drops a sequence and frees its blocks. One that has finished is ignored.
KILN_API kiln_status kiln_generator_cancel(kiln_generator *generator,
                                           uint64_t sequence);

typedef enum kiln_finish {
  KILN_CONTINUES = 0,
  /// The token is a stop token, or one of the model's own.
  KILN_STOPPED = 1,
  /// The sequence has all its new tokens, or has filled the context.
  KILN_LENGTH_REACHED = 2,
  /// The logits hold a NaN, or their greatest is infinite. There is no token.
  KILN_NOT_FINITE = 3,
} kiln_finish;

typedef struct kiln_event {
  uint64_t sequence;
  int64_t token;
  /// The natural logarithm, and only with KILN_SCORE_PROMPT.
  double log_probability;
  kiln_finish finish;
} kiln_event;

/// Runs the model once: on the last token of each running sequence, and on as
/// much of the unread prompts as fits. `events` is valid until the next step,
/// and is empty while prompts are only being read. A step that fails moves no
/// sequence on.
KILN_API kiln_status kiln_generator_step(kiln_generator *generator,
                                         const kiln_event **events,
                                         size_t *count);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)
