// Runs passes on a file, as `kiln-opt` does.

#include "kiln/Compiler/PassDriver.h"
#include "kiln/Compiler/Compiler.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/Pipelines.h"
#include "kiln/Compiler/Snapshot.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

namespace kiln {
using namespace mlir;

/// MLIR's own driver takes a byte-order mark for a stray character, and empties
/// the output before it has anything to write.
static llvm::Error runOnFile(const std::string &inputPath, StringRef outputPath,
                             DialectRegistry &registry,
                             const MlirOptMainConfig &config) {
  if (llvm::Error error = checkIsNoInput(outputPath, inputPath))
    return error;
  llvm::Expected<Snapshot::Buffer> input =
      inputPath == "-" ? llvm::errorOrToExpected(llvm::MemoryBuffer::getSTDIN())
                       : readFile(inputPath);
  if (!input)
    return errorIn(inputPath, input.takeError());
  if (StringRef text = (*input)->getBuffer();
      text.consume_front("\xef\xbb\xbf"))
    *input = llvm::MemoryBuffer::getMemBufferCopy(
        text, (*input)->getBufferIdentifier());
  return writeFileAtomically(outputPath, [&](raw_ostream &os) -> llvm::Error {
    // MLIR has printed the reason.
    if (failed(MlirOptMain(os, std::move(*input), registry, config)))
      return llvm::createStringError("");
    return llvm::Error::success();
  });
}

constexpr StringRef kPluginFlag = "target-plugin";

/// A plug-in's passes become flags, so it must be loaded before any is parsed.
static std::vector<std::string> findPlugins(ArrayRef<const char *> words) {
  std::vector<std::string> paths;
  while (!words.empty()) {
    StringRef word = words.consume_front();
    auto [flag, path] = word.split('=');
    if (!flag.starts_with("-") || flag.ltrim('-') != kPluginFlag)
      continue;
    if (flag == word && !words.empty())
      path = words.consume_front();
    paths.push_back(path.str());
  }
  return paths;
}

int runPassDriver(int argc, char **argv) {
  // So far there are only libLLVM's options, which would bury Kiln's in --help.
  for (const auto &[name, option] : llvm::cl::getRegisteredOptions())
    if (!name.starts_with("help") && name != "version")
      option->setHiddenFlag(llvm::cl::Hidden);
  static llvm::cl::list<std::string> plugins(
      kPluginFlag, llvm::cl::desc("Load the targets of a plug-in"),
      llvm::cl::value_desc("path"));
  auto targets = loadTargets(findPlugins({argv, argv + argc}));
  if (!targets) {
    llvm::errs() << llvm::toString(targets.takeError()) << "\n";
    return EXIT_FAILURE;
  }
  DialectRegistry registry;
  registerDialects(registry, **targets);
  registerPassesAndPipelines(**targets);
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv,
      "Runs Kiln's passes on MLIR text.\n\n"
      "example: kiln-opt net.mlir --kiln-fuse --kiln-to-linalg\n",
      registry);
  auto config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
  llvm::InitLLVM crashReports(argc, argv);
  llvm::Error error = runOnFile(input, output, registry, config);
  if (!error)
    return EXIT_SUCCESS;
  if (std::string message = llvm::toString(std::move(error)); !message.empty())
    llvm::errs() << message << "\n";
  return EXIT_FAILURE;
}

} // namespace kiln
