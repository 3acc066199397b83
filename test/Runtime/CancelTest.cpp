// Cancels runs of cancel.mlir in each way that the C API allows.

#include "../Harness.h"

#include "kiln/Runtime/kiln.h"

#include <sys/time.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>
#include <vector>

namespace {
class Runner {
public:
  Runner(const kiln_model *model, int threads) : model(model) {
    kiln_context_options options = {sizeof options, threads, 0};
    EXPECT(kiln_context_create(model, &options, &context) == KILN_OK);
  }
  Runner(const Runner &) = delete;
  Runner &operator=(const Runner &) = delete;
  ~Runner() { kiln_context_destroy(context); }

  kiln_status count(int64_t turns) {
    return run("count", {nullptr, KILN_I64, 0, nullptr, &turns},
               {&total, sizeof total});
  }

  /// One launch of many tasks, which sets each element of `y` to 1.
  kiln_status fill() {
    std::vector<float> x(size_t{1} << 22, -1);
    y.assign(x.size(), 0);
    int64_t size = std::ssize(x);
    return run("negate", {nullptr, KILN_F32, 1, &size, x.data()},
               {y.data(), y.size() * sizeof(float)});
  }

  kiln_context *context = nullptr;
  /// The turns of all the runs of `count` that have ended well.
  int64_t total = 0;
  std::vector<float> y;

private:
  kiln_status run(const char *name, kiln_tensor input, kiln_buffer output) {
    size_t entry = 0;
    EXPECT(kiln_model_find_entry(model, name, &entry) == KILN_OK);
    EXPECT(kiln_context_set_inputs(context, entry, &input, 1) == KILN_OK);
    return kiln_context_run(context, &output, 1);
  }

  const kiln_model *model;
};
} // namespace

static void testFromAnotherThread(Runner &runner) {
  std::jthread canceller([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    kiln_context_cancel(runner.context);
  });
  EXPECT(runner.count(INT64_MAX) == KILN_CANCELLED);
}

static void testFromASignalHandler(Runner &runner) {
  static std::atomic<kiln_context *> running;
  running = runner.context;
  std::signal(SIGALRM, [](int) { kiln_context_cancel(running); });
  itimerval soon = {.it_interval = {}, .it_value = {0, 10'000}};
  setitimer(ITIMER_REAL, &soon, nullptr);
  EXPECT(runner.count(INT64_MAX) == KILN_CANCELLED);
}

static void testFromThePollHook(Runner &runner) {
  auto cancel = [](void *context) {
    kiln_context_cancel(static_cast<kiln_context *>(context));
  };
  kiln_context_set_poll_hook(runner.context, cancel, runner.context);
  EXPECT(runner.count(INT64_MAX) == KILN_CANCELLED);
  kiln_context_set_poll_hook(runner.context, nullptr, nullptr);
}

static void testBetweenRuns(Runner &runner) {
  kiln_context_cancel(runner.context);
  EXPECT(runner.count(0) == KILN_CANCELLED);
  kiln_context_cancel(runner.context);
  kiln_context_clear_cancel(runner.context);
  EXPECT(runner.count(0) == KILN_OK);
}

static void testWithinALaunch(const kiln_model *model) {
  Runner runner(model, 2);
  auto cancelAndServe = [](void *context, int count, void (*body)(void *, int),
                           void *work) {
    kiln_context_cancel(static_cast<kiln_context *>(context));
    for (int i = 0; i < count; ++i)
      body(work, i);
  };
  kiln_context_set_parallel_loop(runner.context, cancelAndServe,
                                 runner.context);
  EXPECT(runner.fill() == KILN_CANCELLED);
  EXPECT(std::ranges::count(runner.y, 1) == 0);
  kiln_context_set_parallel_loop(runner.context, nullptr, nullptr);
  EXPECT(runner.fill() == KILN_OK);
  EXPECT(std::ranges::count(runner.y, 0) == 0);
}

int main(int argc, char **argv) {
  kiln_model *model = nullptr;
  EXPECT(argc == 2 && kiln_model_load_file(argv[1], &model) == KILN_OK);
  for (auto test : {testFromAnotherThread, testFromASignalHandler,
                    testFromThePollHook, testBetweenRuns}) {
    Runner runner(model, 1);
    EXPECT(runner.count(3) == KILN_OK);
    test(runner);
    EXPECT(runner.count(4) == KILN_OK && runner.total == 7);
  }
  testWithinALaunch(model);
  kiln_context_cancel(nullptr);
  kiln_model_destroy(model);
}
