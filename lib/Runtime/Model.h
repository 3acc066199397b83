// A loaded artifact: its mapped file, and the code that suits this CPU.

#pragma once

#include "kiln/Runtime/Format.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/ThreadPool.h"
#include "kiln/Runtime/kiln.h"

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kiln::runtime {

/// Immutable once it has loaded.
class Model {
public:
  enum class Purpose : uint8_t { Run, Inspect };

  explicit Model(Purpose purpose) : purpose(purpose) {}
  Model(const Model &) = delete;
  Model &operator=(const Model &) = delete;
  ~Model();

  kiln_status loadFile(int fd);
  kiln_status loadCopy(std::span<const char> bytes);

  bool canRun() const { return purpose == Purpose::Run; }
  std::span<const Entry> getEntries() const { return variant->entries; }
  std::span<const State> getStates() const { return artifact.metadata.states; }
  const char *getWeights() const { return artifact.weights.data(); }
  Kernel getKernel(size_t index) const { return kernels[index]; }

  const kiln_model_info &getInfo() const { return info; }
  std::span<const kiln_entry_info> getEntryInfos() const { return entryInfos; }

private:
  kiln_status load(size_t fileBytes);
  kiln_status chooseVariant();
  kiln_status loadKernels();
  void describe(size_t fileBytes);
  const kiln_tensor_info *describe(std::span<const Tensor> tensors);
  const kiln_launch_info *describe(std::span<const Launch> launches);

  Purpose purpose;
  Memory file;
  Artifact artifact;
  const Variant *variant = nullptr;
  void *library = nullptr;
  std::vector<Kernel> kernels;

  // The C API's view of the artifact, and the arrays that it points to.
  kiln_model_info info = {};
  std::vector<kiln_variant_info> variantInfos;
  std::deque<std::string> featureLists;
  std::vector<kiln_entry_info> entryInfos;
  std::deque<std::vector<kiln_tensor_info>> tensorArrays;
  std::deque<std::vector<kiln_launch_info>> launchArrays;
  std::deque<std::vector<int64_t>> sizeArrays;
  std::deque<std::vector<const char *>> nameArrays;
};

/// "'a', 'b'", for a list of things that have names.
template <typename Named>
std::string listNames(const Named &things) {
  std::string text;
  for (const auto &thing : things)
    text += concat(text.empty() ? "'" : ", '", thing.name, "'");
  return text.empty() ? "none" : text;
}

} // namespace kiln::runtime

struct kiln_model {
  /// Shared with the model's contexts.
  std::shared_ptr<const kiln::runtime::Model> model;
};
