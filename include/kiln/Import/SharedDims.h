// Carries the shapes that a user gives over to the inputs that have none.

#pragma once

#include "llvm/ADT/StringMap.h"

#include <optional>
#include <string>

namespace kiln {

/// With `ids[batch, seq]` and `mask[batch, seq]`, the shape `1,n` for `ids`
/// makes `mask[1, n]`. A name that is given two meanings stays as it is.
class SharedDims {
public:
  /// `given` is a size or a name. Anything else is for its own input to refuse.
  void replace(llvm::StringRef name, llvm::StringRef given) {
    if (name.empty() || given == "?" || given.starts_with("-"))
      return;
    auto [found, isNew] = meanings.try_emplace(name, given);
    if (!isNew && found->second != given)
      found->second.reset();
  }

  std::optional<llvm::StringRef> lookup(llvm::StringRef name) const {
    auto found = meanings.find(name);
    if (found == meanings.end() || !found->second)
      return std::nullopt;
    return found->second;
  }

private:
  llvm::StringMap<std::optional<std::string>> meanings;
};

} // namespace kiln
