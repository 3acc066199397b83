// Cuts copies and reads into huge pages, so that one thread faults in each.

#include "kiln/Runtime/Parallel.h"

#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/ThreadPool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>

using namespace kiln::runtime;

void kiln::runtime::forEachInParallel(size_t count,
                                      const std::function<void(size_t)> &body) {
  using Body = const std::function<void(size_t)>;
  void *argument = const_cast<void *>(static_cast<const void *>(&body));
  auto call = [](void *const *arguments, const int64_t *, void *,
                 int64_t task) { (*static_cast<Body *>(*arguments))(task); };
  Job job{call, &argument};
  int threads = count > 1 ? std::min<size_t>(count, kiln_default_threads()) : 1;
  // A process that may start no threads can still load a model.
  if (ThreadPool(threads).run(job, count) != KILN_OK)
    ThreadPool(1).run(job, count);
}

template <typename Body>
static void forEachHugePage(size_t bytes, Body body) {
  size_t pages = alignUp(bytes, hugePageBytes) / hugePageBytes;
  forEachInParallel(pages, [&](size_t page) {
    size_t begin = page * hugePageBytes;
    body(begin, std::min(begin + hugePageBytes, bytes));
  });
}

void kiln::runtime::copyInParallel(std::span<const char> from, char *to) {
  forEachHugePage(from.size(), [&](size_t begin, size_t end) {
    std::memcpy(to + begin, &from[begin], end - begin);
  });
}

int kiln::runtime::readInParallel(int fd, uint64_t offset, std::span<char> to) {
  std::atomic<int> error = 0;
  forEachHugePage(to.size(), [&](size_t at, size_t end) {
    while (at < end && error == 0) {
      ssize_t bytes = pread(fd, &to[at], end - at, offset + at);
      if (bytes > 0)
        at += bytes;
      else if (bytes == 0 || errno != EINTR)
        error = bytes == 0 ? ENODATA : errno;
    }
  });
  return error;
}
