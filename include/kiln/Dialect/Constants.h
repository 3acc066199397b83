// Makes and reads constant tensors as plain bytes. Weights live in resource
// blobs, outside the IR, and are never handled an attribute per element.

#pragma once

#include "mlir/IR/AsmState.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"

#include <cstring>
#include <memory>
#include <optional>

namespace kiln {
using namespace mlir;

/// The bytes that one element takes in memory; a boolean takes one.
int64_t getByteWidth(Type elementOrTensorType);

/// The elements of a constant, in row-major order. A mapped weight may have any
/// alignment.
struct ConstantData {
  RankedTensorType type;
  /// Every element, or just one if `isSplat`.
  ArrayRef<char> bytes;
  bool isSplat = false;
  /// Owns `bytes` when the attribute stores them in another form.
  std::shared_ptr<SmallVector<char>> storage = nullptr;

  /// Element `index`, where `T` is how the element type is stored.
  template <typename T>
  T load(int64_t index) const {
    T value;
    std::memcpy(&value, bytes.data() + (isSplat ? 0 : index) * sizeof(T),
                sizeof(T));
    return value;
  }
  /// Element `index` of an integer or boolean tensor.
  int64_t getInteger(int64_t index) const;
  /// Element `index` of a tensor of any type.
  double getDouble(int64_t index) const;
};

ConstantData getConstantData(ElementsAttr attribute);
/// The data of `tensor`, if it is a `kiln.constant`.
std::optional<ConstantData> getConstantData(Value tensor);
/// The value of a constant whose elements are all stored as one.
std::optional<double> getSplatValue(Value tensor);

/// An attribute that takes over `blob`, or copies it if it is small.
ElementsAttr getConstantAttr(RankedTensorType type, AsmResourceBlob blob);
/// An attribute whose bytes `fill` writes, into aligned memory.
ElementsAttr getConstantAttr(RankedTensorType type,
                             function_ref<void(MutableArrayRef<char>)> fill);

/// `value` as a float, integer or boolean attribute.
TypedAttr getScalarAttr(Type elementType, double value);
/// A `kiln.constant` of rank 0, which broadcasts to any shape.
Value createScalar(OpBuilder &builder, Location loc, TypedAttr value);
Value createScalar(OpBuilder &builder, Location loc, Type elementType,
                   double value);

/// Frees every blob that no constant in `module` uses, which MLIR never does.
/// `module` must be the only one in its context.
void releaseDeadBlobs(ModuleOp module);

} // namespace kiln
