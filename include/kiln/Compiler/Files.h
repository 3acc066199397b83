// Where the compiler keeps files between runs, and how it writes the files
// that the runtime maps.

#pragma once

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <optional>
#include <string>

namespace kiln {

/// The folder `name` in Kiln's cache, which is `$KILN_CACHE_DIR`, or else
/// `kiln` in `$XDG_CACHE_HOME` or `~/.cache`. It is not created here. There is
/// none for a user with no home.
std::optional<std::string> getCacheFolder(llvm::StringRef name);

using FileWriter = llvm::function_ref<llvm::Error(llvm::raw_fd_ostream &)>;

/// Creates or replaces `path` with what `write` produces. Readers see the old
/// file or all of the new one, and a failure leaves the old one. A device, a
/// pipe or "-" is written to directly. An error from `write` is returned as it
/// is; any other starts with "PATH: error: ".
llvm::Error writeFileAtomically(llvm::StringRef path, FileWriter write);

/// Returns the descriptor of an anonymous file, which messages call `name`,
/// that holds what `write` produces. If `write` starts by giving its size to
/// `reserveExtraSpace`, the file lies in huge pages where the system has them.
llvm::Expected<int> writeMemoryFile(llvm::StringRef name, FileWriter write);

} // namespace kiln
