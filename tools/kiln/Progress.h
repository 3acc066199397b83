// The clock of a time budget, shown as a bar if standard error is a terminal.

#pragma once

#include "llvm/ADT/Twine.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

namespace kiln::cli {

class Progress {
public:
  explicit Progress(double budget) : budget(budget) {}
  Progress(const Progress &) = delete;
  ~Progress() { erase(); }

  double getSeconds() const {
    return std::chrono::duration<double>(Clock::now() - start).count();
  }
  double getSecondsLeft() const { return budget - getSeconds(); }

  void show(const llvm::Twine &status) {
    constexpr size_t width = 24;
    size_t done = width * std::min(getSeconds() / budget, 1.0);
    std::string text = llvm::formatv(
        "[{0}{1}] {2:f0}/{3:f0} s  {4}", std::string(done, '#'),
        std::string(width - done, '.'), getSeconds(), budget, status);
    if (llvm::errs().is_displayed() && text != shown)
      llvm::errs() << "\r" << (shown = text) << "\x1b[K";
  }

  void erase() {
    if (!std::exchange(shown, "").empty())
      llvm::errs() << "\r\x1b[K";
  }

private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
  double budget;
  std::string shown;
};

} // namespace kiln::cli
