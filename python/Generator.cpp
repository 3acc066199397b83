// The C API of generate.h for Python. kiln/llm holds the lock around it.

#include "Generator.h"
#include "Error.h"
#include "Signals.h"

#include "kiln/Runtime/generate.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <span>
#include <tuple>
#include <vector>

namespace nb = nanobind;

namespace kiln::python {
namespace {

class Generator {
public:
  Generator(const nb::capsule &model, size_t cacheTokens, size_t stepTokens,
            size_t maxSequences, size_t threads) {
    kiln_generator_options options = {sizeof(options), cacheTokens, stepTokens,
                                      maxSequences, threads};
    kiln_generator *created = nullptr;
    check(kiln_generator_create(static_cast<kiln_model *>(model.data()),
                                &options, &created));
    handle.reset(created);
    watchSignals(kiln_generator_get_context(created));
  }

  auto getInfo() const {
    const kiln_generator_info &info = *kiln_generator_get_info(handle.get());
    return std::tuple(info.vocabulary, info.context_length, info.block_tokens,
                      info.blocks, info.blocks_in_use, info.sequences,
                      info.waiting);
  }

  uint64_t submit(const std::vector<int64_t> &prompt, size_t maxNewTokens,
                  double temperature, size_t topK, double topP, uint64_t seed,
                  const std::vector<int64_t> &stopTokens, bool ignoreEnd,
                  bool score) {
    kiln_request request = {.size = sizeof(request),
                            .prompt = prompt.data(),
                            .prompt_length = prompt.size(),
                            .max_new_tokens = maxNewTokens,
                            .temperature = temperature,
                            .top_k = topK,
                            .top_p = topP,
                            .seed = seed,
                            .stop_tokens = stopTokens.data(),
                            .stop_count = stopTokens.size(),
                            .flags = (ignoreEnd ? KILN_IGNORE_END : 0U) |
                                     (score ? KILN_SCORE_PROMPT : 0U)};
    uint64_t sequence = 0;
    check(kiln_generator_submit(handle.get(), &request, &sequence));
    return sequence;
  }

  void cancel(uint64_t sequence) {
    check(kiln_generator_cancel(handle.get(), sequence));
  }

  /// Appends each event to the inbox of its sequence. Python code could be
  /// interrupted between the step and that, and would lose the tokens.
  void step(const nb::dict &inboxes) {
    const kiln_event *events = nullptr;
    size_t count = 0;
    runInterruptibly(
        [&] { return kiln_generator_step(handle.get(), &events, &count); });
    for (const kiln_event &event : std::span(events, count)) {
      nb::int_ sequence(event.sequence);
      // An interrupt just after `submit` leaves a sequence with no reader.
      if (!inboxes.contains(sequence)) {
        cancel(event.sequence);
        continue;
      }
      inboxes[sequence].attr("append")(nb::make_tuple(
          event.token, event.log_probability, event.finish != KILN_CONTINUES));
    }
  }

private:
  std::unique_ptr<kiln_generator, void (*)(kiln_generator *)> handle{
      nullptr, kiln_generator_destroy};
};

} // namespace

void defineGenerator(nb::module_ &module) {
  nb::class_<Generator>(module, "Generator")
      .def(nb::init<const nb::capsule &, size_t, size_t, size_t, size_t>(),
           nb::arg("model"), nb::arg("cache_tokens"), nb::arg("step_tokens"),
           nb::arg("max_sequences"), nb::arg("threads"))
      .def("info", &Generator::getInfo)
      .def("submit", &Generator::submit, nb::arg("prompt"),
           nb::arg("max_new_tokens"), nb::arg("temperature"), nb::arg("top_k"),
           nb::arg("top_p"), nb::arg("seed"), nb::arg("stop_tokens"),
           nb::arg("ignore_end"), nb::arg("score"))
      .def("cancel", &Generator::cancel)
      .def("step", &Generator::step);
}

} // namespace kiln::python
