// The command line of `kiln`.

#pragma once

#include "kiln/Session/Session.h"
#include "kiln/Session/Tolerance.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>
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

struct Options : tools::SessionOptions {
  Command command = Command::None;
  bool help = false;
  bool version = false;
  std::vector<std::string> targetPlugins, driverPlugins;
  /// The folder of `--calibration`.
  std::string calibration;
  /// `-o` when compiling and `--output` when running.
  std::string output;
  /// Each is NAME=FILE.npy, FILE.npy or FILE.npz.
  std::vector<std::string> inputs;
  /// The reference of `check`; without it, `-O0` is.
  std::string expect;
  tools::ToleranceOptions tolerance;
  /// Where `profile` writes its page and its trace.
  std::string html, trace;
  /// The seconds that `tune` may take.
  double budget = 60;
  bool json = false;
  /// Whether `compile` writes a library, and what its names start with.
  bool shared = false;
  std::string prefix;
};

/// Parses the words after the program's name. An error is one of usage.
llvm::Expected<Options> parseOptions(llvm::ArrayRef<llvm::StringRef> words);

void printHelp(Command command, llvm::raw_ostream &os);

} // namespace kiln::cli
