// Reads a buffer far larger than any cache: the rate at which the weights of a
// language model can arrive.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t Line __attribute__((ext_vector_type(8)));

enum { bufferBytes = 1 << 30, hugePageBytes = 2 << 20 };

typedef struct {
  const Line *lines;
  size_t length, streams;
  pthread_t thread;
} Share;

/// Several streams keep more misses in flight than one does.
static void *readShare(void *argument) {
  const Share *share = argument;
  Line sum = 0;
  for (size_t i = 0; i < share->length; ++i)
    for (size_t stream = 0; stream < share->streams; ++stream)
      sum += share->lines[stream * share->length + i];
  volatile Line kept = sum;
  (void)kept;
  return NULL;
}

void *createBuffer(void) {
  void *buffer = aligned_alloc(hugePageBytes, bufferBytes);
  if (!buffer)
    return NULL;
  madvise(buffer, bufferBytes, MADV_HUGEPAGE);
  return memset(buffer, 1, bufferBytes);
}

/// Reads the buffer once, in `streams` streams on each of `threads` threads.
/// Returns the bytes read.
double readBuffer(const Line *buffer, int threads, int streams) {
  // An odd length keeps the streams out of each other's cache sets.
  size_t length = (bufferBytes / sizeof(Line) / threads / streams - 1024) | 1;
  Share shares[threads];
  for (int i = 0; i < threads; ++i)
    shares[i] = (Share){buffer + length * streams * i, length, streams, 0};
  int started = 1;
  while (started < threads && pthread_create(&shares[started].thread, NULL,
                                             readShare, &shares[started]) == 0)
    ++started;
  readShare(&shares[0]);
  for (int i = 1; i < started; ++i)
    pthread_join(shares[i].thread, NULL);
  return (double)(sizeof(Line) * length * streams * started);
}
