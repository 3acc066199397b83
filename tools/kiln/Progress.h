// Shows long work on standard error, if that is a terminal.

#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <string>

namespace kiln::cli {

/// One line that each new text replaces. Erase it before printing another.
class StatusLine {
public:
  StatusLine() = default;
  StatusLine(const StatusLine &) = delete;
  ~StatusLine() { erase(); }

  void show(llvm::StringRef text) {
    if (llvm::errs().is_displayed() && text != shown)
      llvm::errs() << "\r" << (shown = text) << "\x1b[K";
  }
  void erase() { show(""); }

private:
  std::string shown;
};

/// A bar for the `seconds` that are spent of `budget`.
inline std::string formatProgress(double seconds, double budget,
                                  llvm::StringRef activity) {
  constexpr size_t width = 24;
  size_t done = width * std::min(seconds / budget, 1.0);
  return llvm::formatv("[{0}{1}] {2:f0}/{3:f0} s  {4}", std::string(done, '#'),
                       std::string(width - done, '.'), seconds, budget,
                       activity);
}

} // namespace kiln::cli
