// Where the compiler keeps files between runs, and how it writes files without
// harming any that exist.

#pragma once

#include "llvm/ADT/ArrayRef.h"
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

/// At most the first `bytes` of a regular file. Anything else gives none.
std::string readStart(llvm::StringRef path, size_t bytes);

/// Whether `path` is "-", a device or a pipe, which is written to directly.
bool isStream(llvm::StringRef path);

/// Fails if `output` is one of the files `inputs`, under any name or link.
llvm::Error checkIsNoInput(llvm::StringRef output,
                           llvm::ArrayRef<std::string> inputs);

using FileWriter = llvm::function_ref<llvm::Error(llvm::raw_fd_ostream &)>;

/// Creates or replaces `path` with what `write` produces. Readers see the old
/// file or all of the new one, and a failure or a signal leaves the old one and
/// no other. An error from `write` is returned as it is; any other starts with
/// "PATH: error: ".
llvm::Error writeFileAtomically(llvm::StringRef path, FileWriter write);

/// Returns the descriptor of a sealed anonymous file, which messages call
/// `name`, that holds what `write` produces. If `write` starts by giving its
/// size to `reserveExtraSpace`, the file lies in huge pages where the system
/// has them.
llvm::Expected<int> writeMemoryFile(llvm::StringRef name, FileWriter write);

} // namespace kiln
