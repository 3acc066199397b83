// Builds the generics, and the scalars inside them, that kiln ops lower to.

#include "LinalgBuilder.h"

#include "kiln/Linalg/KernelSignature.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln {

bool isInKernel(Operation *op) {
  auto module = op->getParentOfType<ModuleOp>();
  return module && module.getName() == kKernelsModule;
}

Type getComputeType(Type elementType) {
  if (isa<Float8E4M3FNType, Float16Type, BFloat16Type>(elementType))
    return Float32Type::get(elementType.getContext());
  return elementType;
}

/// The one value of a splat constant, or null.
static TypedAttr getSplat(Value tensor) {
  SplatElementsAttr splat;
  if (!matchPattern(tensor, m_Constant(&splat)) || splat.empty())
    return {};
  return splat.getSplatValue<TypedAttr>();
}

Sizes LinalgBuilder::getSizes(Value tensor) {
  Sizes sizes;
  for (auto [stated, dim] :
       llvm::zip_equal(getTensorType(tensor).getShape(), getShape(tensor)))
    sizes.push_back(ShapedType::isStatic(stated)
                        ? OpFoldResult(getIndexAttr(stated))
                        : materialize(dim));
  return sizes;
}

Indices LinalgBuilder::getLoops(int64_t count) {
  return llvm::map_to_vector(llvm::seq(count),
                             [&](int64_t i) { return getAffineDimExpr(i); });
}

Access LinalgBuilder::broadcast(Value tensor, ArrayRef<AffineExpr> loops,
                                ArrayRef<OpFoldResult> sizes) {
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  Indices indices(loops.take_back(shape.size()));
  for (auto [index, from, to] :
       llvm::zip_equal(indices, shape, sizes.take_back(shape.size())))
    if (from == 1 && !isOneInteger(to))
      index = getAffineConstantExpr(0);
  return {tensor, indices};
}

/// `body` gets the inputs' elements, then the accumulator if there is one.
Value LinalgBuilder::createGeneric(Value init, int64_t numLoops,
                                   ArrayRef<AffineExpr> indices,
                                   ArrayRef<Access> inputs, bool isReduction,
                                   Body body) {
  // A reduction keeps its splats, whose shapes may bound its loops.
  auto getInlined = [&](const Access &input) {
    return isReduction ? TypedAttr() : getSplat(input.tensor);
  };
  SmallVector<Value> operands;
  SmallVector<AffineMap> maps;
  for (const Access &input : inputs) {
    if (getInlined(input))
      continue;
    operands.push_back(input.tensor);
    maps.push_back(AffineMap::get(numLoops, 0, input.indices, getContext()));
  }
  maps.push_back(AffineMap::get(numLoops, 0, indices, getContext()));
  auto iterators = llvm::map_to_vector(llvm::seq(numLoops), [&](int64_t loop) {
    return maps.back().isFunctionOfDim(loop) ? utils::IteratorType::parallel
                                             : utils::IteratorType::reduction;
  });

  auto buildBody = [&](OpBuilder &, Location, ValueRange arguments) {
    SmallVector<Value> elements;
    auto next = arguments.begin();
    for (const Access &input : inputs) {
      TypedAttr splat = getInlined(input);
      elements.push_back(splat ? createConstant(splat) : toSignless(*next++));
    }
    if (isReduction)
      elements.push_back(toSignless(*next));
    linalg::YieldOp::create(
        *this, toElement(body(elements), getElementTypeOrSelf(init)));
  };
  return linalg::GenericOp::create(*this, init.getType(), operands, init, maps,
                                   iterators, buildBody)
      .getResult(0);
}

Value LinalgBuilder::createMap(ArrayRef<OpFoldResult> sizes, Type elementType,
                               ArrayRef<Access> inputs, Body body) {
  return createGeneric(make<tensor::EmptyOp>(sizes, elementType),
                       std::ssize(sizes), getLoops(std::ssize(sizes)), inputs,
                       /*isReduction=*/false, body);
}

Value LinalgBuilder::createElementwise(ArrayRef<OpFoldResult> sizes,
                                       Type elementType, ValueRange tensors,
                                       Body body) {
  Indices loops = getLoops(std::ssize(sizes));
  SmallVector<Access> inputs;
  for (Value tensor : tensors)
    inputs.push_back(broadcast(tensor, loops, sizes));
  return createMap(sizes, elementType, inputs, body);
}

Value LinalgBuilder::createReduction(ReduceKind kind,
                                     ArrayRef<OpFoldResult> sizes,
                                     Type elementType, int64_t numLoops,
                                     ArrayRef<AffineExpr> indices,
                                     ArrayRef<Access> inputs, Body body) {
  // A partial product may leave the range of f32 where the whole does not.
  bool isSum = kind == ReduceKind::Sum || kind == ReduceKind::Mean;
  if (elementType.isF32() && (isSum ? widensSums : kind == ReduceKind::Prod)) {
    Value totals =
        createReduction(kind, sizes, getF64Type(), numLoops, indices, inputs,
                        [&](ValueRange x) {
                          return make<arith::ExtFOp>(getF64Type(), body(x));
                        });
    return createElementwise(sizes, elementType, totals,
                             [](ValueRange x) { return x[0]; });
  }
  Value identity =
      toElement(createConstant(getIdentity(kind, elementType)), elementType);
  Value empty = make<tensor::EmptyOp>(sizes, elementType);
  Value init = linalg::FillOp::create(*this, identity, empty).getResult(0);
  return createGeneric(init, numLoops, indices, inputs, /*isReduction=*/true,
                       [&](ValueRange elements) {
                         Value term = body(elements.drop_back());
                         return combine(*this, kind, elementType,
                                        elements.back(), term);
                       });
}

Value LinalgBuilder::createPad(Value input, ArrayRef<Dim> low,
                               ArrayRef<Dim> high, ArrayRef<OpFoldResult> sizes,
                               TypedAttr value) {
  using enum arith::CmpIPredicate;
  Shape shape = getShape(input);
  // Where the input starts and ends; null on a side with no border.
  SmallVector<Value> starts, ends;
  for (auto [size, before, after] : llvm::zip_equal(shape, low, high)) {
    starts.push_back(before == 0 ? Value() : materialize(before));
    ends.push_back(after == 0 ? Value() : materialize(before + size));
  }
  return createMap(sizes, value.getType(), {}, [&](ValueRange) {
    SmallVector<Value> indices = createLoopIndices(std::ssize(shape));
    Value inside;
    auto require = [&](Value holds) {
      inside = inside ? make<arith::AndIOp>(inside, holds) : holds;
    };
    for (auto [index, start, end] : llvm::zip_equal(indices, starts, ends)) {
      if (start)
        require(make<arith::CmpIOp>(sge, index, start));
      if (end)
        require(make<arith::CmpIOp>(slt, index, end));
    }
    auto read = [&] {
      for (auto [index, start] : llvm::zip_equal(indices, starts))
        if (start)
          index = make<arith::SubIOp>(index, start);
      return createExtract(input, indices);
    };
    if (!inside)
      return read();
    return createIf(inside, value.getType(), read,
                    [&] { return createConstant(value); });
  });
}

Value LinalgBuilder::createConstant(TypedAttr value) {
  if (auto integer = dyn_cast<IntegerAttr>(value))
    value =
        getIntegerAttr(getSignlessType(value.getType()), integer.getValue());
  return make<arith::ConstantOp>(value);
}

Value LinalgBuilder::createConstant(Type type, double value) {
  return createConstant(getScalarAttr(type, value));
}

SmallVector<Value> LinalgBuilder::createLoopIndices(int64_t count) {
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t loop) {
    return make<linalg::IndexOp>(loop);
  });
}

Value LinalgBuilder::createExtract(Value tensor, ValueRange indices) {
  if (TypedAttr splat = getSplat(tensor))
    return createConstant(splat);
  return toSignless(make<tensor::ExtractOp>(tensor, indices));
}

Value LinalgBuilder::createIf(Value condition, Type type,
                              function_ref<Value()> onTrue,
                              function_ref<Value()> onFalse) {
  auto branch = scf::IfOp::create(*this, getSignlessType(type), condition,
                                  /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  scf::YieldOp::create(*this, onTrue());
  setInsertionPointToStart(branch.elseBlock());
  scf::YieldOp::create(*this, onFalse());
  return branch.getResult(0);
}

Value LinalgBuilder::widen(Value scalar) {
  Type type = getComputeType(scalar.getType());
  return type == scalar.getType() ? scalar : make<arith::ExtFOp>(type, scalar);
}

Value LinalgBuilder::toElement(Value scalar, Type elementType) {
  if (scalar.getType() == elementType)
    return scalar;
  if (isa<FloatType>(elementType))
    return make<arith::TruncFOp>(elementType, scalar);
  return UnrealizedConversionCastOp::create(*this, elementType, scalar)
      .getResult(0);
}

Value LinalgBuilder::toSignless(Value scalar) {
  return toElement(scalar, getSignlessType(scalar.getType()));
}

} // namespace kiln
