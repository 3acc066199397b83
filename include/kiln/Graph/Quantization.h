// What `kiln-quantize` reads from a module, and what it reports there.

#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringRef.h"

#include <cstdint>
#include <optional>

namespace kiln {

/// `Float` leaves a layer as it is.
enum class Scheme : uint8_t { Float, Int8, Fp8, W8, W4, Ternary, Binary };

llvm::StringRef getSchemeName(Scheme scheme);
std::optional<Scheme> parseScheme(llvm::StringRef name);

/// The scheme that `module` asks for. Emits an error if it is unknown, or if
/// the module's target lacks it.
mlir::FailureOr<Scheme> getScheme(mlir::ModuleOp module);

/// The name of a scheme, as `--quantize` gave it.
constexpr llvm::StringLiteral kQuantizeAttr = "kiln.quantize";
/// For each layer, the name of a scheme to use in its place, or "".
constexpr llvm::StringLiteral kLayerSchemesAttr = "kiln.layer_schemes";
/// Asks for the inputs of the layers as further results, and no quantisation.
constexpr llvm::StringLiteral kObserveAttr = "kiln.observe";
/// How the name of each such result starts.
constexpr llvm::StringLiteral kObservedPrefix = "kiln.observed.";
/// Three floats for each such result: the least and the greatest value to
/// represent, and the relative error that doing so in 8 bits causes.
constexpr llvm::StringLiteral kRangesAttr = "kiln.ranges";
/// A dictionary for each layer, with its `name`, `scheme`, `weights`,
/// `float_bytes`, `bytes`, `weight_error` and `input_error`.
constexpr llvm::StringLiteral kLayersAttr = "kiln.layers";

} // namespace kiln
