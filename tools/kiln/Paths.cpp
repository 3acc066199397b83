// Lists the files that each command reads and writes.

#include "Paths.h"

#include "kiln/Compiler/Errors.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/Library.h"
#include "kiln/Runtime/Format.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace llvm;

namespace kiln::cli {

bool isArtifact(StringRef path) {
  return runtime::startsLikeArtifact(
             readStart(path, runtime::fileStartBytes)) ||
         path.ends_with_insensitive(".kiln");
}

/// Every way to read `argument`, with the shortest name first.
static SmallVector<InputArgument> listSplits(StringRef argument) {
  SmallVector<InputArgument> splits{{"", argument}};
  for (auto [at, c] : enumerate(argument.drop_back()))
    if (c == '=')
      splits.push_back({argument.take_front(at), argument.drop_front(at + 1)});
  return splits;
}

InputArgument splitInput(StringRef argument, ArrayRef<StringRef> names) {
  SmallVector<InputArgument> splits = listSplits(argument);
  auto getRank = [&](const InputArgument &split) {
    return std::pair(sys::fs::exists(split.path),
                     is_contained(names, split.name));
  };
  return *std::ranges::max_element(splits, {}, getRank);
}

static std::vector<std::string> listInputs(const Options &options) {
  std::vector<std::string> paths = options.isArtifact
                                       ? std::vector{options.source.path}
                                       : listSourceFiles(options.source);
  for (StringRef argument : options.inputs)
    for (const InputArgument &split : listSplits(argument))
      paths.push_back(split.path.str());
  if (const auto &samples = options.compile.quantization.calibration)
    for (const CalibrationSample &sample : *samples)
      paths.push_back(sample.name);
  if (options.command != Command::Tune)
    paths.push_back(getTuningPath(options.compile));
  return paths;
}

static std::vector<std::string> listOutputs(const Options &options) {
  std::vector<std::string> paths{options.output, options.html, options.trace};
  if (options.shared)
    paths.push_back(getHeaderPath(options.output, options.prefix));
  if (options.command == Command::Tune)
    paths.push_back(getTuningPath(options.compile));
  erase_if(paths,
           [](StringRef path) { return path.empty() || isStream(path); });
  return paths;
}

/// Whether two files, which need not exist yet, have one name in one folder.
static bool isSamePlace(StringRef a, StringRef b) {
  auto getFolder = [](StringRef path) {
    return sys::path::has_parent_path(path) ? sys::path::parent_path(path)
                                            : ".";
  };
  return sys::path::filename(a) == sys::path::filename(b) &&
         sys::fs::equivalent(getFolder(a), getFolder(b));
}

Error checkOutputs(const Options &options) {
  std::vector<std::string> outputs = listOutputs(options);
  for (auto [index, output] : enumerate(outputs)) {
    for (StringRef earlier : ArrayRef(outputs).take_front(index))
      if (isSamePlace(earlier, output))
        return errorIn(output, "two outputs would be written to this file; "
                               "give one of them another name");
    if (sys::fs::exists(output))
      if (Error error = checkIsNoInput(output, listInputs(options)))
        return error;
  }
  return Error::success();
}

} // namespace kiln::cli
