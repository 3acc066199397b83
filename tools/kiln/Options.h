// The command line of `kiln`.

#pragma once

#include "kiln/Compiler/Compiler.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kiln::cli {

enum class Command : uint8_t {
  None,
  Compile,
  Run,
  Check,
  Bench,
  Profile,
  Tune,
  Inspect
};

struct Options {
  Command command = Command::None;
  bool help = false;
  bool version = false;
  std::string model;
  /// Whether `model` is compiled already.
  bool isArtifact = false;
  /// Set while the command may read the model again.
  std::shared_ptr<Snapshot> snapshot;
  std::map<std::string, OperatorSource> operators;
  CompileOptions compile;
  /// The folder of `--calibration`.
  std::string calibration;
  /// `-o` when compiling and `--output` when running.
  std::string output;
  /// Each is NAME=FILE.npy, FILE.npy or FILE.npz.
  std::vector<std::string> inputs;
  std::string entry;
  /// The reference of `check`; without it, `-O0` is.
  std::string expect;
  std::optional<double> rtol, atol;
  /// Where `profile` writes its page and its trace.
  std::string html, trace;
  /// The seconds that `tune` may take.
  double budget = 60;
  /// Empty follows the target.
  std::string device;
  int threads = 0;
  bool json = false;
  bool mmap = false;
  bool verify = false;
  /// Whether `compile` writes a library, and what its names start with.
  bool shared = false;
  std::string prefix;

  bool modelIsArtifact() const { return isArtifact; }
  ModelSource getSource() const {
    return {.path = model, .operators = operators, .snapshot = snapshot};
  }
};

/// Parses the words after the program's name. An error is one of usage.
llvm::Expected<Options> parseOptions(llvm::ArrayRef<llvm::StringRef> words);

void printHelp(Command command, llvm::raw_ostream &os);

} // namespace kiln::cli
