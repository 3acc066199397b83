// A model loaded for one command, with its inputs and outputs.

#pragma once

#include "Options.h"
#include "Tensor.h"

#include "kiln/Compiler/Compiler.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Runtime/kiln.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace kiln::cli {

/// One execution of a launch.
struct LaunchEvent {
  /// An index into `kiln_entry_info::launches`.
  size_t launch;
  /// Since the run began.
  double startSeconds;
  double seconds;
  kiln_launch_state state;
};

/// Every error from here is a whole message that names the file at fault.
class Session {
public:
  /// Loads the model, after compiling it unless it is an artifact.
  static llvm::Expected<Session> open(const Options &options);
  /// The same for a model that `options.model` only names.
  static llvm::Expected<Session> open(const Options &options,
                                      const ModelSource &source);

  const kiln_model &getModel() const { return *model; }
  kiln_context &getContext() { return *context; }
  size_t getEntry() const { return entry; }
  const kiln_entry_info &getInfo() const {
    return *kiln_model_get_entry(model.get(), entry);
  }
  llvm::ArrayRef<Tensor> getInputs() const { return inputs; }
  /// The session goes on reading them, so the caller keeps them alive.
  std::vector<Tensor> takeInputs() { return std::move(inputs); }
  /// "cpu", "cuda:N" or "emulator".
  llvm::StringRef getDevice() const {
    return kiln_model_get_info(model.get())->device;
  }
  int getThreads() const { return kiln_context_threads(context.get()); }

  /// Copies the model into other memory. The session must then be prepared.
  llvm::Error reload();
  /// Null is the default entry point. The session must then be prepared.
  llvm::Error selectEntry(const char *name);
  /// Reads or makes up the inputs, and allocates outputs to match.
  llvm::Error prepare();
  /// The same for inputs that the caller keeps alive.
  llvm::Error prepare(llvm::ArrayRef<Tensor> given);
  llvm::Error run();
  /// Times series of `runs` runs, for as long as `take` returns true for their
  /// seconds. Tensors are copied to and from a GPU only once.
  llvm::Error time(int runs, llvm::function_ref<bool(double)> take);
  /// Fills `values` from the device's memory.
  llvm::Error read(const void *result, Tensor &values);
  /// Runs once, calls `observe` after each launch, and returns the seconds that
  /// it all took.
  llvm::Expected<double>
  run(llvm::function_ref<void(const LaunchEvent &)> observe);
  /// Ends the session's runs.
  llvm::Expected<std::vector<Tensor>> takeOutputs();

private:
  explicit Session(const Options &options) : options(options) {}

  llvm::Error load(const ModelSource &source);
  llvm::Error readInputs();
  llvm::Error makeRandomInputs();
  llvm::Error allocateOutputs();
  void restartDraws();
  llvm::Error check(kiln_status status) const;

  const Options &options;
  std::unique_ptr<kiln_model, void (*)(kiln_model *)> model{nullptr,
                                                            kiln_model_destroy};
  std::unique_ptr<kiln_context, void (*)(kiln_context *)> context{
      nullptr, kiln_context_destroy};
  size_t entry = 0;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<kiln_buffer> buffers;
};

} // namespace kiln::cli
