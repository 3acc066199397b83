// The form of an error about a file as a whole, which has no line to point to.

#pragma once

#include "llvm/Support/Error.h"

namespace kiln {

inline llvm::Error errorIn(llvm::StringRef path, const llvm::Twine &message) {
  return llvm::createStringError(path + ": error: " + message);
}

inline llvm::Error errorIn(llvm::StringRef path, llvm::Error error) {
  return errorIn(path, llvm::toString(std::move(error)));
}

} // namespace kiln
