// Compiles a model: the one entry to the compiler, for the command line and for
// Python. Calls on different threads are independent.

#pragma once

#include "kiln/Compiler/Quantization.h"
#include "kiln/Target/Stage.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

class Snapshot;
class TargetRegistry;

/// Where the user's function for an operator is. The members are those of
/// `ModelSource`, but `path` may end in ":FUNCTION". With an empty `path`, the
/// compile asks for a function for each node, as `Definition` describes.
struct OperatorSource {
  std::string path;
  std::optional<llvm::StringRef> onnxBytes = std::nullopt;
  std::optional<llvm::StringRef> mlirText = std::nullopt;
  std::map<std::string, llvm::ArrayRef<char>> weights = {};
};

struct ModelSource {
  /// The path of an ONNX or MLIR file. With `onnxBytes` or `mlirText`,
  /// only what messages call the model.
  std::string path;
  /// A serialised ONNX model, which must last unchanged through the compile.
  std::optional<llvm::StringRef> onnxBytes = std::nullopt;
  /// What a `.mlir` file would hold.
  std::optional<llvm::StringRef> mlirText = std::nullopt;
  /// The elements of each `dense_resource<NAME>` that the text leaves out.
  std::map<std::string, llvm::ArrayRef<char>> weights = {};
  /// The operators that the user defines, by name.
  std::map<std::string, OperatorSource> operators = {};
  /// A compile works on a copy of the files and `weights`. Compiles that share
  /// a snapshot share that copy, so all of them see the same model.
  std::shared_ptr<Snapshot> snapshot = nullptr;

  /// This source, with a new snapshot unless it has one.
  ModelSource withSnapshot() const;
};

/// The model's own file, those of its external weights and those that define
/// its operators. None for what is in memory.
std::vector<std::string> listSourceFiles(const ModelSource &source);

/// Replaces the outputs of an entry point with tensors that one of them depends
/// on. The model must not be past the `import` stage.
struct Probe {
  std::string entry;
  /// The position of that output.
  size_t output = 0;
  /// A position in `listTensors`. The model ends there, and its outputs are the
  /// tensors that the rest would read. Without it, they are all the tensors.
  std::optional<size_t> last;
};

struct NodeTensor {
  /// The node that computes the tensor.
  std::string node;
  std::string tensor;
};

struct CompileOptions {
  static constexpr llvm::StringLiteral kNoTuning = "none";

  /// One name, or several with commas between them for an artifact that picks
  /// the best at load time.
  ///
  /// A source that `stopAfter` wrote keeps its own target and optimisation
  /// level. Asking for others than those, or than these defaults, is an error.
  std::string target = "native";
  /// The targets that may be named. Null is those that are part of Kiln.
  std::shared_ptr<const TargetRegistry> targets;
  /// False is `-O0`, the plain path.
  bool optimize = true;
  /// Whether 3x3 convolutions may use Winograd's algorithm.
  bool winograd = true;
  /// "f16", "bf16" or "tf32" for the contractions of an f32 model, or empty.
  std::string precision;
  QuantizationOptions quantization;
  /// Of the artifact's random numbers. Otherwise it is the module's, or 0.
  std::optional<uint64_t> seed;
  /// New shapes for inputs, by name. Each dimension is a size or a symbol, and
  /// equal symbols are equal sizes. "batch~8" also gives a typical value.
  std::map<std::string, std::vector<std::string>> shapes;
  /// The shapes of example inputs, by name or by position, as in "#0".
  /// They give typical values to the dynamic sizes that have none.
  std::map<std::string, std::vector<int64_t>> exampleShapes;
  /// A file of tuning records, or `kNoTuning`. Empty is the one in the cache.
  std::string tuning;
  /// In place of the records: by kernel, a schedule for each of its launches.
  std::optional<std::map<std::string, std::vector<std::string>>> trial;
  /// "kiln", "mlir", or a form of the target's code: "llvm", "asm", "ptx".
  std::string emit = "kiln";
  /// One of `getStageNames()`: writes the MLIR after that stage, whatever
  /// `emit` is. Without it, "mlir" stops after `loops`.
  std::string stopAfter;
  std::optional<Probe> probe;
  /// False neither reads nor fills the artifact cache.
  bool useCache = true;
  /// Receives each warning, ready to print, on the thread that compiles.
  std::function<void(const std::string &)> warn;
  /// Is told in a few words of each step that `compile` begins, on the thread
  /// that compiles, and gets an empty text at the end.
  std::function<void(llvm::StringRef)> progress;
  /// Any thread may set this. The compile then fails before its next pass,
  /// group of kernels or calibration sample.
  const std::atomic<bool> *cancelled = nullptr;

  const TargetRegistry &getTargets() const;
  bool isCancelled() const { return cancelled && *cancelled; }
  void reportProgress(const llvm::Twine &step) const {
    if (progress)
      progress(step.str());
  }
};

/// Kiln's own targets, and those of the shared libraries at `plugins`.
llvm::Expected<std::shared_ptr<const TargetRegistry>>
loadTargets(llvm::ArrayRef<std::string> plugins);

/// The file of tuning records that `options` choose, or empty for none.
std::string getTuningPath(const CompileOptions &options);

/// Compiles `source` into `os`. The message of an error is ready to print: it
/// starts with the file, as in "FILE:3:5: error: ", and has no final newline.
/// An internal failure names its pass and leaves a reproducer. That covers a
/// crash only if the program has enabled `llvm::CrashRecoveryContext`.
llvm::Error compile(const ModelSource &source, const CompileOptions &options,
                    llvm::raw_ostream &os);

/// The tensors behind the output that `options.probe` gives, in the order of
/// the model's nodes.
llvm::Expected<std::vector<NodeTensor>>
listTensors(const ModelSource &source, const CompileOptions &options);

/// Compiles into an anonymous file for the runtime to map, and returns its
/// descriptor. The caller closes it.
llvm::Expected<int> compileToMemoryFile(const ModelSource &source,
                                        const CompileOptions &options);

/// Compiles into the file `path`, or standard output for "-". A failure leaves
/// an existing file as it was, and a file of the source is refused.
llvm::Error compileToFile(const ModelSource &source,
                          const CompileOptions &options, llvm::StringRef path);

} // namespace kiln
