// How a causal attention hides the later keys.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace kiln {

/// On a `causal` attention, the number that the model adds to the scores of the
/// later keys. Without it those scores are dropped, even if they are NaN.
constexpr llvm::StringLiteral kAddedMaskAttr = "added_mask";

} // namespace kiln
