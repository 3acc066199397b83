// The names of the stages.

#include "kiln/Target/Stage.h"

namespace kiln {
using llvm::StringRef;

constexpr StringRef kStageNames[] = {"import", "graph",    "fusion",
                                     "linalg", "schedule", "tile",
                                     "loops",  "host",     "llvm"};

llvm::ArrayRef<StringRef> getStageNames() { return kStageNames; }

StringRef getStageName(Stage stage) {
  return kStageNames[static_cast<size_t>(stage)];
}

std::optional<Stage> parseStage(StringRef name) {
  const StringRef *found = llvm::find(kStageNames, name);
  if (found == std::end(kStageNames))
    return std::nullopt;
  return static_cast<Stage>(found - kStageNames);
}

} // namespace kiln
