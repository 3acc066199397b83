// Shows long work on standard error, if that is a terminal.

#pragma once

#include "llvm/ADT/Twine.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <chrono>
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

/// The clock of a time budget, shown as a bar.
class Progress {
public:
  explicit Progress(double budget) : budget(budget) {}

  double getSeconds() const {
    return std::chrono::duration<double>(Clock::now() - start).count();
  }
  double getSecondsLeft() const { return budget - getSeconds(); }

  void show(const llvm::Twine &status) {
    constexpr size_t width = 24;
    size_t done = width * std::min(getSeconds() / budget, 1.0);
    line.show(llvm::formatv(
                  "[{0}{1}] {2:f0}/{3:f0} s  {4}", std::string(done, '#'),
                  std::string(width - done, '.'), getSeconds(), budget, status)
                  .str());
  }
  void erase() { line.erase(); }

private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
  double budget;
  StatusLine line;
};

} // namespace kiln::cli
