// The CPU features that the runtime can check when it loads an artifact. The
// compiler must generate code for no others.

#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::runtime {

/// The LLVM names of the features that can be checked on `arch`, which is
/// spelled as in a target triple ("x86_64", "aarch64"). Empty for any other
/// architecture.
std::vector<std::string_view> getCheckableFeatures(std::string_view arch);

/// The architecture that this runtime was built for.
std::string_view getHostArch();

/// Those checkable features that both this CPU and its operating system
/// support. To find out for AMX, it asks Linux to let this process use it.
std::vector<std::string_view> getHostFeatures();

/// Those of `names` that are not among them. Asks for AMX only if it is named.
std::vector<std::string> findMissingFeatures(std::vector<std::string> names);

} // namespace kiln::runtime
