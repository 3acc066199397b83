// Maps a kernel's tensors to the buffers that hold them.

#include "kiln/Linalg/KernelSignature.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln {

Type getStorageType(Type elementType) {
  if (auto integer = dyn_cast<IntegerType>(elementType))
    return IntegerType::get(integer.getContext(),
                            std::max(integer.getWidth(), 8U));
  return elementType;
}

Type getSignlessType(Type elementType) {
  auto integer = dyn_cast<IntegerType>(elementType);
  return integer ? IntegerType::get(integer.getContext(), integer.getWidth())
                 : elementType;
}

MemRefType getBufferType(RankedTensorType type) {
  return MemRefType::get(type.getShape(),
                         getStorageType(type.getElementType()));
}

static Type withElements(Value value, Type elementType) {
  auto vector = dyn_cast<VectorType>(value.getType());
  return vector ? vector.clone(elementType) : elementType;
}

Value fromStorage(OpBuilder &builder, Location loc, Value stored,
                  Type elementType) {
  if (!elementType.isInteger(1))
    return stored;
  Value zero = arith::ConstantOp::create(builder, loc,
                                         builder.getZeroAttr(stored.getType()));
  return arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::ne, stored,
                               zero);
}

Value toStorage(OpBuilder &builder, Location loc, Value value) {
  if (!getElementTypeOrSelf(value).isInteger(1))
    return value;
  return arith::ExtUIOp::create(
      builder, loc, withElements(value, builder.getI8Type()), value);
}

BufferKernel createBufferKernel(func::FuncOp kernel) {
  OpBuilder builder(kernel);
  SmallVector<Type> types;
  for (Type type : llvm::concat<const Type>(kernel.getArgumentTypes(),
                                            kernel.getResultTypes())) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    types.push_back(tensor ? getBufferType(tensor) : type);
  }
  types.push_back(MemRefType::get({ShapedType::kDynamic}, builder.getI8Type()));
  types.push_back(builder.getIndexType());

  auto function =
      func::FuncOp::create(builder, kernel.getLoc(), kernel.getName(),
                           builder.getFunctionType(types, {}));
  function->setDiscardableAttrs(kernel->getDiscardableAttrDictionary());
  builder.setInsertionPointToEnd(function.addEntryBlock());
  func::ReturnOp::create(builder, kernel.getLoc());

  ValueRange arguments = function.getArguments();
  return {function, arguments.take_front(kernel.getNumArguments()),
          arguments.slice(kernel.getNumArguments(), kernel.getNumResults()),
          arguments[arguments.size() - 2], arguments.back()};
}

} // namespace kiln
