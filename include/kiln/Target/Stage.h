// The stages of a compile, in order.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

#include <cstdint>
#include <optional>

namespace kiln {

enum class Stage : uint8_t {
  Import,
  Graph,
  Fusion,
  Linalg,
  Schedule,
  Tile,
  Loops,
  Host,
  LLVM
};

llvm::ArrayRef<llvm::StringRef> getStageNames();
llvm::StringRef getStageName(Stage stage);
std::optional<Stage> parseStage(llvm::StringRef name);

} // namespace kiln
