// One table of commands and one of flags drive both parsing and --help.
// llvm::cl is not used because it shares a global namespace with every option
// in libLLVM, and exits by itself with the wrong status.

#include "Options.h"
#include "Paths.h"

#include "kiln/Compiler/Library.h"
#include "kiln/Runtime/kiln.h"
#include "kiln/Target/Registry.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/raw_ostream.h"

#include <cmath>
#include <optional>
#include <utility>

using namespace llvm;

namespace kiln::cli {
namespace {

struct CommandInfo {
  Command command;
  StringLiteral name;
  StringLiteral summary;
  StringLiteral example;
};

constexpr CommandInfo commands[] = {
    {Command::Compile, "compile", "Compile a model into a .kiln file",
     "kiln compile net.onnx -o net.kiln --shape image=batch,3,224,224"},
    {Command::Run, "run", "Run a model once and summarise its outputs",
     "kiln run net.kiln --input image=cat.npy --output scores.npz"},
    {Command::Check, "check",
     "Compare a model's outputs with -O0 or with your own",
     "kiln check net.onnx --input in.npz --expect out.npz --rtol 1e-3"},
    {Command::Bench, "bench", "Measure a model's latency",
     "kiln bench net.onnx --threads 2"},
    {Command::Profile, "profile",
     "Time each kernel and set it against this machine's limits",
     "kiln profile net.onnx --threads 1 --html net.html"},
    {Command::Tune, "tune",
     "Search for faster schedules, which later compiles use",
     "kiln tune net.onnx --budget 120 --threads 2"},
    {Command::Inspect, "inspect", "List a model's inputs, outputs and kernels",
     "kiln inspect net.kiln --json"},
};

constexpr unsigned bit(Command command) {
  return 1U << static_cast<unsigned>(command);
}
constexpr unsigned running = bit(Command::Run) | bit(Command::Check) |
                             bit(Command::Bench) | bit(Command::Profile) |
                             bit(Command::Tune);
constexpr unsigned loading = running | bit(Command::Inspect);
constexpr unsigned compiling = loading | bit(Command::Compile);

struct Flag {
  StringLiteral name;
  /// The form of the flag's value, or empty if it takes none.
  StringLiteral value;
  unsigned commands;
  StringLiteral help;
  /// Returns false to refuse the value.
  bool (*apply)(Options &, StringRef);
};

template <auto Field>
bool store(Options &options, StringRef value) {
  options.*Field = value;
  return true;
}

template <std::vector<std::string> Options::*Field>
bool append(Options &options, StringRef value) {
  (options.*Field).emplace_back(value);
  return true;
}

template <std::string CompileOptions::*Field>
bool storeForCompiler(Options &options, StringRef value) {
  options.compile.*Field = value;
  return true;
}

template <std::optional<double> tools::ToleranceOptions::*Field>
bool storeTolerance(Options &options, StringRef value) {
  double &tolerance = (options.tolerance.*Field).emplace();
  return to_float(value, tolerance) && std::isfinite(tolerance) &&
         tolerance >= 0;
}

bool parseEmit(Options &options, StringRef value) {
  options.shared = value == "shared";
  options.compile.emit = options.shared ? "kiln" : value;
  return true;
}

bool parseShape(Options &options, StringRef value) {
  auto [name, list] = value.rsplit('=');
  SmallVector<StringRef> dims;
  list.split(dims, ',');
  if (name.empty() || is_contained(dims, ""))
    return false;
  options.compile.shapes[name.str()].assign(dims.begin(), dims.end());
  return true;
}

constexpr Flag flags[] = {
    {"-o", "FILE", bit(Command::Compile),
     "Where to write; text goes to standard output without it",
     store<&Options::output>},
    {"--emit", "kiln|shared|mlir|llvm|asm|ptx", bit(Command::Compile),
     "What to write (default: kiln)", parseEmit},
    {"--name", "PREFIX", bit(Command::Compile),
     "What a shared library's C names and header start with",
     [](Options &options, StringRef value) {
       options.prefix = value;
       return isLibraryPrefix(value);
     }},
    {"--stop-after", "STAGE", bit(Command::Compile),
     "Write the MLIR after this stage; compile resumes from it",
     storeForCompiler<&CompileOptions::stopAfter>},
    {"--target", "TARGET,...", compiling,
     "Any of native (default), avx2, avx512, neon, LLVM's CPU names, sm_80, "
     "sm_89 and sm_90a",
     storeForCompiler<&CompileOptions::target>},
    {"--target-plugin", "FILE", compiling,
     "A shared library that adds targets; may be repeated",
     append<&Options::targetPlugins>},
    {"--shape", "NAME=DIM,...", compiling,
     "An input's sizes; a name stays dynamic, and batch~8 is typically 8",
     parseShape},
    {"--operator", "NAME=FILE[:FUNCTION]", compiling,
     "An .mlir or .onnx file that defines an operator; may be repeated",
     [](Options &options, StringRef value) {
       auto [name, path] = value.split('=');
       options.source.operators[name.str()].path = path;
       return !name.empty() && !path.empty();
     }},
    {"--precision", "f16|bf16|tf32", compiling,
     "Run an f32 model's contractions in this type",
     [](Options &options, StringRef value) {
       options.compile.precision = value;
       return is_contained({"f16", "bf16", "tf32"}, value);
     }},
    {"--quantize", "SCHEME", compiling,
     "One of int8, fp8, w8, w4, ternary and binary",
     [](Options &options, StringRef value) {
       options.compile.quantization.scheme = value;
       return is_contained({"int8", "fp8", "w8", "w4", "ternary", "binary"},
                           value);
     }},
    {"--calibration", "DIR", compiling,
     "Sample inputs, an .npz file each, for int8 and --max-error",
     store<&Options::calibration>},
    {"--calibration-method", "METHOD", compiling,
     "How int8 picks ranges: mse (default), percentile or minmax",
     [](Options &options, StringRef value) {
       options.compile.quantization.method = value;
       return is_contained({"mse", "percentile", "minmax"}, value);
     }},
    {"--max-error", "E", compiling,
     "Keep layers precise until the relative error is at most E",
     [](Options &options, StringRef value) {
       double &budget = options.compile.quantization.maxError.emplace();
       return to_float(value, budget) && std::isfinite(budget) && budget >= 0;
     }},
    {"--seed", "N", running | bit(Command::Compile),
     "Of the model's random numbers (default: a .kiln file's, or 0)",
     [](Options &options, StringRef value) {
       return to_integer(value, options.compile.seed.emplace(), 10);
     }},
    {"--no-winograd", "", compiling,
     "Use neither Winograd's nor Strassen's algorithm",
     [](Options &options, StringRef) {
       options.compile.winograd = false;
       return true;
     }},
    {"--tuning", "FILE|none", compiling,
     "The tuning records (default: those in the cache)",
     storeForCompiler<&CompileOptions::tuning>},
    {"-O0", "", compiling, "Take the plain path: no fusion, packing or vectors",
     [](Options &options, StringRef) {
       options.compile.optimize = false;
       return true;
     }},
    {"--input", "NAME=FILE.npy|FILE.npz", running,
     "Input values, also as .pb; may be repeated (default: seeded random)",
     append<&Options::inputs>},
    {"--output", "FILE.npz", bit(Command::Run), "Save the outputs",
     store<&Options::output>},
    {"--expect", "FILE.npz", bit(Command::Check),
     "The right outputs, by name (default: those of -O0)",
     store<&Options::expect>},
    {"--rtol", "R", bit(Command::Check),
     "Relative tolerance (default: 1e-4, more for 16 bits)",
     storeTolerance<&tools::ToleranceOptions::rtol>},
    {"--atol", "A", bit(Command::Check),
     "Absolute tolerance (default: R times each value's scale)",
     storeTolerance<&tools::ToleranceOptions::atol>},
    {"--html", "FILE", bit(Command::Profile),
     "Also write a page with a roofline plot", store<&Options::html>},
    {"--trace", "FILE", bit(Command::Profile),
     "Also write one run as a trace for Perfetto", store<&Options::trace>},
    {"--budget", "SECONDS", bit(Command::Tune),
     "How long to search (default: 60)",
     [](Options &options, StringRef value) {
       return to_float(value, options.budget) &&
              std::isfinite(options.budget) && options.budget > 0;
     }},
    {"--entry", "NAME", loading, "The entry point, if the model has several",
     store<&Options::entry>},
    {"--threads", "N", running, "1 or more (default: the CPUs available)",
     [](Options &options, StringRef value) {
       return to_integer(value, options.threads, 10) && options.threads > 0;
     }},
    {"--device", "cpu|cuda[:N]|emulator", running,
     "Where to run (default: follows the target)", store<&Options::device>},
    {"--driver-plugin", "FILE", running,
     "A shared library that adds a device; may be repeated",
     append<&Options::driverPlugins>},
    {"--mmap", "", running & ~bit(Command::Tune),
     "Leave a .kiln file's weights in the file, unchecked",
     [](Options &options, StringRef) { return options.mmap = true; }},
    {"--verify", "", loading, "Check the weights for inspect or --mmap too",
     [](Options &options, StringRef) { return options.verify = true; }},
    {"--json", "", loading, "Print JSON",
     [](Options &options, StringRef) { return options.json = true; }},
};

bool needsSource(Command command) {
  return command == Command::Compile || command == Command::Tune;
}

bool isHelp(StringRef word) { return word == "--help" || word == "-h"; }

const Flag *findFlag(StringRef name) {
  return find_if(flags, [&](const Flag &flag) { return flag.name == name; });
}

Error refuseValue(const Flag &flag, StringRef value) {
  return createStringError("'" + value + "' is not valid for " + flag.name +
                           " " + flag.value);
}

/// Consumes the flag at the front of `words`, with its value.
Error parseFlag(ArrayRef<StringRef> &words, const CommandInfo &command,
                Options &options) {
  StringRef word = words.consume_front();
  auto [name, value] = word.split('=');
  const Flag *flag = findFlag(name);
  if (flag == std::end(flags) || !(flag->commands & bit(command.command)))
    return createStringError(command.name + " has no option " + name);
  if (flag->value.empty() && name != word)
    return createStringError(name + " takes no value");
  if (!flag->value.empty()) {
    if (name == word && !words.empty())
      value = words.consume_front();
    if (value.empty())
      return createStringError(name + " needs a value: " + flag->value);
  }
  return flag->apply(options, value) ? Error::success()
                                     : refuseValue(*flag, value);
}

/// Loads the plug-ins, and checks the values that they may add to.
Error loadPlugins(Options &options) {
  CompileOptions &compile = options.compile;
  if (Error error =
          loadTargets(options.targetPlugins).moveInto(compile.targets))
    return error;
  for (const std::string &path : options.driverPlugins)
    if (kiln_driver_load(path.c_str()) != KILN_OK)
      return createStringError(kiln_last_error());
  if (!options.device.empty() &&
      kiln_device_check_name(options.device.c_str()) != KILN_OK)
    return refuseValue(*findFlag("--device"), options.device);
  auto printsForm = [&](const TargetInfo &target) {
    return is_contained(target.forms, compile.emit);
  };
  if (!is_contained({"kiln", "mlir"}, compile.emit) &&
      compile.targets->listNames(printsForm).empty())
    return refuseValue(*findFlag("--emit"), compile.emit);
  return Error::success();
}

/// Checks the rules that span several flags, and fills in what they imply.
Error finish(Options &options) {
  CompileOptions &compile = options.compile;
  if (options.source.path.empty())
    return createStringError("no model given");
  options.isArtifact = isArtifact(options.source.path);
  bool quantizes = !compile.quantization.scheme.empty();
  if (!quantizes &&
      (!options.calibration.empty() || compile.quantization.maxError))
    return createStringError("--calibration and --max-error need --quantize");
  if (options.isArtifact && (needsSource(options.command) ||
                             !compile.optimize || !compile.tuning.empty() ||
                             !compile.winograd || !compile.precision.empty() ||
                             quantizes || !options.source.operators.empty() ||
                             compile.target != CompileOptions().target))
    return createStringError(options.source.path +
                             " is already compiled; give its source to "
                             "compile it again");
  if (options.command == Command::Check && options.expect.empty() &&
      (options.isArtifact || !compile.optimize))
    return createStringError("check needs --expect for a .kiln file or -O0");
  if (options.command == Command::Tune && !compile.optimize)
    return createStringError("-O0 has no schedules to tune");
  if (options.command == Command::Tune &&
      StringRef(compile.target).contains(','))
    return createStringError("tune takes one target at a time");
  if (!options.shared && !options.prefix.empty())
    return createStringError("--name needs --emit shared");
  if (options.shared && options.output == "-")
    return createStringError("--emit shared needs a file for -o");
  if (!compile.stopAfter.empty()) {
    if (options.shared || !is_contained({"kiln", "mlir"}, compile.emit))
      return createStringError("--stop-after writes only MLIR");
    compile.emit = "mlir";
  }
  if (options.command == Command::Compile && options.output.empty()) {
    if (compile.emit == "kiln")
      return createStringError("compile needs -o FILE");
    options.output = "-";
  }
  if (options.prefix.empty())
    options.prefix = getDefaultPrefix(options.output);
  return Error::success();
}

} // namespace

Expected<Options> parseOptions(ArrayRef<StringRef> words) {
  if (words.empty())
    return createStringError("no command given");
  Options options;
  options.help = any_of(words, isHelp);
  StringRef first = words.consume_front();
  options.version = first == "--version";
  if (options.version || isHelp(first))
    return options;

  const CommandInfo *command = find_if(
      commands, [&](const CommandInfo &info) { return info.name == first; });
  if (command == std::end(commands))
    return createStringError("unknown command '" + first + "'");
  options.command = command->command;
  if (options.help)
    return options;

  while (!words.empty()) {
    if (words.front().starts_with("-")) {
      if (Error error = parseFlag(words, *command, options))
        return std::move(error);
    } else if (options.source.path.empty()) {
      options.source.path = words.consume_front();
    } else {
      return createStringError("unexpected argument '" + words.front() + "'");
    }
  }
  if (Error error = loadPlugins(options))
    return std::move(error);
  if (Error error = finish(options))
    return std::move(error);
  return options;
}

void printHelp(Command command, raw_ostream &os) {
  if (command == Command::None) {
    os << "Kiln compiles trained models into native code.\n\n"
          "usage: kiln COMMAND MODEL [OPTIONS]\n"
          "       kiln COMMAND --help\n"
          "       kiln --version\n\n";
    for (const CommandInfo &info : commands)
      os << "  " << left_justify(info.name, 10) << info.summary << "\n";
    os << "\nexample: kiln run net.onnx\n";
    return;
  }
  const CommandInfo &info = *find_if(commands, [&](const CommandInfo &info) {
    return info.command == command;
  });
  os << info.summary << ".\n\nusage: kiln " << info.name
     << " MODEL [OPTIONS]\n\nMODEL is "
     << (needsSource(command) ? "an .onnx or .mlir"
                              : "an .onnx, .mlir or .kiln")
     << " file.\n\n";
  for (const Flag &flag : flags)
    if (flag.commands & bit(command))
      os << "  " << left_justify((flag.name + " " + flag.value).str(), 38)
         << flag.help << "\n";
  os << "\nexample: " << info.example << "\n";
}

} // namespace kiln::cli
