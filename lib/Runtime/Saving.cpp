// Writes a loaded model's file again, with another seed or state.

#include "kiln/Runtime/Saving.h"
#include "Model.h"

#include <algorithm>
#include <utility>

using namespace kiln::runtime;

static bool isInitial(const State &state, const std::string &value) {
  if (!state.initial.empty())
    return value == state.initial;
  return std::ranges::all_of(value, [](char byte) { return byte == 0; });
}

SavedFile kiln::runtime::save(const kiln_model &model, StateValues values) {
  const Artifact &artifact = model.model->getArtifact();
  Metadata metadata = artifact.metadata;
  metadata.seed = model.model->getDraws().getSeed();
  bool isSame = metadata.seed == artifact.metadata.seed;
  for (size_t i = 0; i < values.size(); ++i) {
    State &state = metadata.states[i];
    state.saved = isInitial(state, values[i]) ? "" : std::move(values[i]);
    isSame &= state.saved == artifact.metadata.states[i].saved;
  }
  const kiln_model_info &info = model.model->getInfo();
  if (isSame)
    return {"", {static_cast<const char *>(info.file_data), info.file_bytes}};
  return {encodeArtifactPrefix(metadata,
                               {artifact.code.data(), artifact.code.size()},
                               artifact.weights.size()),
          artifact.weights};
}
