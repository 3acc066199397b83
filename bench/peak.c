// Independent chains of fused multiply-adds on the host's widest vectors: the
// rate that no f32 kernel can beat.

#include <pthread.h>
#include <stddef.h>

#if defined(__AVX512F__)
enum { lanes = 16, chains = 24 };
#elif defined(__AVX__)
enum { lanes = 8, chains = 12 };
#else
enum { lanes = 4, chains = 24 };
#endif
enum { steps = 1 << 23 };

typedef float Vector __attribute__((ext_vector_type(lanes)));

static void *runChains(void *unused) {
  // Volatile, so that the compiler can neither fold the chains nor drop them.
  volatile Vector opaque = 0.5f;
  Vector factor = opaque;
  Vector values[chains];
  for (int chain = 0; chain < chains; ++chain)
    values[chain] = opaque;
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (int chain = 0; chain < chains; ++chain)
      values[chain] = __builtin_elementwise_fma(factor, factor, values[chain]);
  for (int chain = 0; chain < chains; ++chain)
    opaque = values[chain];
  return unused;
}

/// Runs the chains on each of `threads` threads. Returns the operations done.
double runPeak(int threads) {
  pthread_t workers[threads];
  int started = 1;
  while (started < threads &&
         pthread_create(&workers[started], NULL, runChains, NULL) == 0)
    ++started;
  runChains(NULL);
  for (int index = 1; index < started; ++index)
    pthread_join(workers[index], NULL);
  return 2.0 * lanes * chains * steps * started;
}
