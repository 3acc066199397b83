// What reports share to print text for a terminal.

#pragma once

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <string>

#include <sys/ioctl.h>
#include <unistd.h>

namespace kiln::tools {

/// The columns of the terminal on standard output, and at least 80.
inline size_t getOutputWidth() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0)
    return 120;
  return std::max<size_t>(size.ws_col, 80);
}

/// Names come from the model's file, and must not drive the terminal.
inline std::string getPrintable(llvm::StringRef name) {
  std::string text =
      llvm::json::isUTF8(name) ? name.str() : llvm::json::fixUTF8(name);
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

/// Prints an error or a warning, which may quote names, and ends its line.
inline void printMessage(llvm::raw_ostream &os, llvm::StringRef message) {
  for (llvm::StringRef line : llvm::split(message.rtrim(), '\n'))
    os << getPrintable(line) << "\n";
}

inline std::string formatSeconds(double seconds) {
  if (seconds >= 1)
    return llvm::formatv("{0:f2} s", seconds);
  return seconds >= 1e-3 ? llvm::formatv("{0:f2} ms", seconds * 1e3).str()
                         : llvm::formatv("{0:f1} us", seconds * 1e6).str();
}

/// The parameters of a `#kiln.schedule<...>`.
inline std::string shortenSchedule(llvm::StringRef schedule) {
  if (schedule.consume_front("#kiln.schedule<"))
    schedule.consume_back(">");
  return getPrintable(schedule);
}

/// Breaks lines after a comma near their end, or else between words.
inline void printWrapped(llvm::raw_ostream &os, llvm::StringRef text,
                         size_t indent, size_t width) {
  constexpr size_t nearEnd = 20;
  for (size_t room = width - indent; !text.empty();) {
    size_t length = text.size();
    if (length > room) {
      llvm::StringRef line = text.take_front(room + 1);
      size_t comma = line.rfind(", ");
      length = comma != llvm::StringRef::npos && comma + nearEnd >= room
                   ? comma + 1
                   : std::min(line.rfind(' '), room);
    }
    os.indent(indent) << text.take_front(length) << "\n";
    text = text.drop_front(length).ltrim();
  }
}

} // namespace kiln::tools
