// Serves one model to many threads at once, each with its own context and with
// shapes that change from call to call. The model must be load.mlir's.

#include "kiln/Runtime/kiln.h"

#include <sys/resource.h>

#include <array>
#include <atomic>
#include <barrier>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

constexpr int kThreads = 8, kCalls = 100'000;
constexpr int64_t kColumns = 64, kMaxRows = 600;

static long readPeakKilobytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

namespace {
class Client {
public:
  Client(const kiln_model *model, int index) : random(index) {
    kiln_context_options options = {sizeof options, 1 + index % 2, 0};
    kiln_context_create(model, &options, &context);
  }
  Client(const Client &) = delete;
  Client &operator=(const Client &) = delete;
  ~Client() { kiln_context_destroy(context); }

  /// Mostly a few rows, and now and then enough for several tasks.
  int64_t drawRows() {
    return static_cast<int64_t>(random() % (random() % 64 ? 8 : kMaxRows));
  }

  /// Each row holds one small integer, so every result is exact.
  bool call(int64_t rows) {
    auto first = static_cast<int64_t>(random() % 100);
    for (int64_t i = 0; i < rows * kColumns; ++i)
      x[i] = static_cast<float>(first + (i >> 6));
    std::array<int64_t, 2> dims{rows, kColumns};
    kiln_tensor input = {"x", KILN_F32, 2, dims.data(), x.data()};
    kiln_buffer output = {y.data(), y.size() * sizeof(float)};
    if (kiln_context_set_inputs(context, 0, &input, 1) ||
        kiln_context_run(context, &output, 1))
      return false;
    for (int64_t i = 0; i < rows * kColumns; ++i)
      if (y[i] != 17 * x[i])
        return false;
    return true;
  }

private:
  kiln_context *context = nullptr;
  std::minstd_rand random;
  std::vector<float> x = std::vector<float>(kMaxRows * kColumns), y = x;
};
} // namespace

int main(int argc, char **argv) {
  kiln_model *model = nullptr;
  if (argc != 2 || kiln_model_load_file(argv[1], &model))
    return 1;
  std::atomic<int> right = 0;
  long before = 0;
  std::barrier warm(kThreads, [&]() noexcept { before = readPeakKilobytes(); });
  {
    std::array<std::jthread, kThreads> threads;
    for (int index = 0; index < kThreads; ++index)
      threads[index] = std::jthread([&, index] {
        Client client(model, index);
        for (int call = 0; call < kCalls / kThreads; ++call) {
          right += client.call(call < 10 ? kMaxRows : client.drawRows());
          if (call == kCalls / kThreads / 10)
            warm.arrive_and_wait();
        }
      });
  }
  kiln_model_destroy(model);
  constexpr long kSlackKilobytes = 2048;
  long growth = readPeakKilobytes() - before;
  std::printf("%d of %d calls are right\n", right.load(), kCalls);
  std::printf("memory is %s: %ld kB more\n",
              growth < kSlackKilobytes ? "flat" : "growing", growth);
  return 0;
}
