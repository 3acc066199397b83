// What the toy target and its driver agree on.

#pragma once

#include <string_view>

namespace toy {

constexpr std::string_view kCodeKind = "toy";
/// Toy code is this signature and then a shared object for the host.
constexpr std::string_view kSignature = "TOY1";

} // namespace toy
