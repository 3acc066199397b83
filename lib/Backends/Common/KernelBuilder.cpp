// Loops, branches and vector memory accesses over symbolic indices.

#include "kiln/Backends/Common/KernelBuilder.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

Dim toDim(Value index) {
  std::optional<int64_t> constant = getConstantIntValue(index);
  return constant ? Dim(*constant) : Dim(DimSymbol{index});
}

Lanes::Lanes(Value value) {
  if (value.getType().isIndex())
    base = toDim(value);
  else
    this->value = value;
}

int64_t Buffer::getLineLength() const {
  return kCacheLineBytes / getByteWidth(elementType);
}

KernelBuilder::KernelBuilder(KernelAnalysis &analysis,
                             const BufferKernel &target, int64_t vectorBytes)
    : ImplicitLocOpBuilder(
          analysis.kernel.getLoc(),
          func::FuncOp(target.function).front().getTerminator()),
      analysis(analysis), task(DimSymbol{target.task}), target(target),
      vectorBytes(vectorBytes) {
  for (auto [argument, operand] :
       llvm::zip_equal(analysis.kernel.getArguments(), target.operands)) {
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    if (!type)
      sizes[{argument, 0}] = operand;
    for (int64_t axis : llvm::seq(type ? type.getRank() : 0))
      if (type.isDynamicDim(axis))
        sizes[{argument, axis}] = make<memref::DimOp>(operand, axis);
  }
  for (auto [argument, operand] :
       llvm::zip_equal(analysis.kernel.getArguments(), target.operands))
    if (isa<RankedTensorType>(argument.getType()))
      buffers[argument] = flatten(operand, argument);
  for (auto [tensor, result] :
       llvm::zip_equal(analysis.kernel.front().getTerminator()->getOperands(),
                       target.results))
    buffers[result] = flatten(result, tensor);
}

//===----------------------------------------------------------------------===//
// Indices
//===----------------------------------------------------------------------===//

Value KernelBuilder::materialize(const Dim &index) {
  return index
      .substitute([&](DimSymbol symbol) {
        Value size = sizes.lookup({symbol.value, symbol.axis});
        return Dim(size ? DimSymbol{size} : symbol);
      })
      .materializeValue(*this, getLoc());
}

Dim KernelBuilder::pin(const Dim &index) {
  return index.isConstant() ? index : toDim(materialize(index));
}

SmallVector<Dim, 8> KernelBuilder::pinAll(ArrayRef<Dim> addresses) {
  Dim first = pin(addresses.front());
  return llvm::map_to_vector<8>(addresses, [&](const Dim &address) {
    Dim distance = address - addresses.front();
    return distance.isConstant() ? first + distance : pin(address);
  });
}

std::pair<Dim, Dim> KernelBuilder::divide(const Dim &index,
                                          const Dim &divisor) {
  // An empty loop has no index to split.
  if (divisor == 0)
    return {0, 0};
  Dim quotient =
      toDim(make<arith::DivUIOp>(materialize(index), materialize(divisor)));
  return {quotient, divisor == 1 ? 0 : pin(index - quotient * divisor)};
}

void KernelBuilder::delinearize(Dim index, ArrayRef<Loop> loops,
                                MutableArrayRef<Lanes> positions) {
  if (loops.empty())
    return;
  for (const Loop &loop : llvm::reverse(loops.drop_front()))
    std::tie(index, positions[loop.position].base) = divide(index, loop.size);
  positions[loops.front().position].base = index;
}

Value KernelBuilder::isLess(const Dim &lhs, const Dim &rhs) {
  if (std::optional<int64_t> gap = (rhs - lhs).getConstant())
    return make<arith::ConstantOp>(getBoolAttr(*gap > 0));
  return make<arith::CmpIOp>(arith::CmpIPredicate::slt, materialize(lhs),
                             materialize(rhs));
}

Dim KernelBuilder::select(Value condition, const Dim &onTrue,
                          const Dim &onFalse) {
  return toDim(make<arith::SelectOp>(condition, materialize(onTrue),
                                     materialize(onFalse)));
}

//===----------------------------------------------------------------------===//
// Control flow
//===----------------------------------------------------------------------===//

Values KernelBuilder::loop(const Dim &begin, const Dim &end, int64_t step,
                           ValueRange carried,
                           function_ref<Values(const Dim &, ValueRange)> body) {
  if (std::optional<int64_t> span = (end - begin).getConstant();
      span && *span <= step)
    return *span > 0 ? body(begin, carried) : Values(carried);

  auto fill = [&](Value variable, ValueRange values, Block *block) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(block);
    return body(toDim(variable), values);
  };
  Value lower = materialize(begin), upper = materialize(end);
  // A bound that changes with an outer loop, as at a causal mask's diagonal, is
  // beyond the affine dialect.
  if (!affine::isValidSymbol(lower) || !affine::isValidSymbol(upper))
    return scf::ForOp::create(*this, lower, upper, materialize(step), carried,
                              [&](OpBuilder &nested, Location loc, Value i,
                                  ValueRange values) {
                                scf::YieldOp::create(
                                    nested, loc,
                                    fill(i, values, nested.getBlock()));
                              })
        .getResults();
  auto getBound = [&](const Dim &bound, Value &value) {
    std::optional<int64_t> constant = bound.getConstant();
    return constant ? std::pair(ValueRange(), getConstantAffineMap(*constant))
                    : std::pair(ValueRange(value), getSymbolIdentityMap());
  };
  auto [lowerOperands, lowerMap] = getBound(begin, lower);
  auto [upperOperands, upperMap] = getBound(end, upper);
  // The body is built afterwards, so that it can tell which scope it is in.
  auto op = affine::AffineForOp::create(
      *this, lowerOperands, lowerMap, upperOperands, upperMap, step, carried,
      [](OpBuilder &nested, Location loc, Value, ValueRange values) {
        affine::AffineYieldOp::create(nested, loc, values);
      });
  op.getBody()->getTerminator()->setOperands(
      fill(op.getInductionVar(), op.getRegionIterArgs(), op.getBody()));
  return op.getResults();
}

void KernelBuilder::loop(const Dim &begin, const Dim &end,
                         function_ref<void(const Dim &)> body) {
  loopBy(begin, end, 1, body);
}

void KernelBuilder::loopBy(const Dim &begin, const Dim &end, int64_t step,
                           function_ref<void(const Dim &)> body) {
  loop(begin, end, step, {}, [&](const Dim &i, ValueRange) {
    body(i);
    return Values();
  });
}

Values KernelBuilder::unrolledLoop(
    const Dim &count, int64_t unroll, ValueRange carried,
    function_ref<Values(const Dim &, int64_t, ValueRange)> body) {
  auto repeat = [&](const Dim &first, int64_t copies, Values values) {
    for (int64_t copy : llvm::seq(copies))
      values = body(first + copy, copy, values);
    return values;
  };
  auto [rounds, left] = divide(count, unroll);
  Dim end = rounds * unroll;
  Values values =
      loop(0, end, unroll, carried,
           [&](const Dim &i, ValueRange in) { return repeat(i, unroll, in); });
  if (std::optional<int64_t> copies = left.getConstant())
    return repeat(end, *copies, values);
  return loop(end, count, 1, values,
              [&](const Dim &i, ValueRange in) { return body(i, 0, in); });
}

LaneSet KernelBuilder::getFirstLanes(const Dim &count, int64_t width) {
  // A narrower vector is cheaper than a mask, above all for AVX2's stores.
  if (std::optional<int64_t> constant = count.getConstant())
    return {std::min(*constant, width)};
  return {width, make<vector::CreateMaskOp>(VectorType::get(width, getI1Type()),
                                            materialize(count))};
}

void KernelBuilder::forEachVector(
    const Dim &count, int64_t width, int64_t unroll,
    function_ref<void(const Dim &, LaneSet)> body) {
  forEachVector(count, width, unroll, {},
                [&](const Dim &first, LaneSet lanes, ValueRange) {
                  body(first, lanes);
                  return Values();
                });
}

Values KernelBuilder::forEachVector(
    const Dim &count, int64_t width, int64_t unroll, ValueRange carried,
    function_ref<Values(const Dim &, LaneSet, ValueRange)> body) {
  auto [vectors, left] = divide(count, width);
  Values whole = unrolledLoop(vectors, unroll, carried,
                              [&](const Dim &i, int64_t, ValueRange in) {
                                return body(i * width, {width}, in);
                              });
  return branch(
      isLess(0, left),
      [&] { return body(vectors * width, getFirstLanes(left, width), whole); },
      [&] { return whole; });
}

Values KernelBuilder::branch(Value condition, function_ref<Values()> onTrue,
                             function_ref<Values()> onFalse) {
  if (std::optional<int64_t> constant = getConstantIntValue(condition))
    return *constant ? onTrue() : onFalse();

  // The types of the results are only known once the branches are built.
  auto draft = scf::IfOp::create(*this, TypeRange(), condition,
                                 /*addThenBlock=*/true, /*addElseBlock=*/true);
  Values results;
  for (auto [region, body] :
       llvm::zip_equal(draft->getRegions(), std::array{onTrue, onFalse})) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(&region.front());
    results = body();
    scf::YieldOp::create(*this, results);
  }
  auto op = scf::IfOp::create(*this, ValueRange(results).getTypes(), condition,
                              /*addThenBlock=*/false, /*addElseBlock=*/false);
  op.getThenRegion().takeBody(draft.getThenRegion());
  if (!results.empty() || !llvm::hasSingleElement(*draft.elseBlock()))
    op.getElseRegion().takeBody(draft.getElseRegion());
  draft.erase();
  return op.getResults();
}

void KernelBuilder::when(Value condition, function_ref<void()> onTrue,
                         function_ref<void()> onFalse) {
  auto run = [](function_ref<void()> body) {
    if (body)
      body();
    return Values();
  };
  branch(condition, [&] { return run(onTrue); }, [&] { return run(onFalse); });
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Buffer KernelBuilder::flatten(Value memref, Value tensor) {
  Value count = materialize(Dim::product(analysis.getShape(tensor)));
  auto type =
      MemRefType::get(ShapedType::kDynamic, getElementTypeOrSelf(memref));
  OpFoldResult zero = getIndexAttr(0), one = getIndexAttr(1);
  return {memref::ReinterpretCastOp::create(*this, type, memref, zero,
                                            OpFoldResult(count), one),
          getElementTypeOrSelf(tensor)};
}

Buffer KernelBuilder::getArgument(Value tensor) { return buffers.at(tensor); }

Buffer KernelBuilder::getResult(unsigned index) {
  return buffers.at(target.results[index]);
}

Buffer KernelBuilder::allocateScratch(Type elementType, const Dim &count) {
  Value view = memref::ViewOp::create(
      *this, MemRefType::get(ShapedType::kDynamic, getStorageType(elementType)),
      target.scratch, materialize(scratchBytes), materialize(count));
  scratchBytes = scratchBytes + Dim::ceilDiv(count * getByteWidth(elementType),
                                             kCacheLineBytes) *
                                    kCacheLineBytes;
  return {view, elementType};
}

Buffer KernelBuilder::viewAs(Buffer scratch, Type elementType) {
  auto view = scratch.memref.getDefiningOp<memref::ViewOp>();
  Dim bytes = toDim(view.getSizes()[0]) * getByteWidth(scratch.elementType);
  return {memref::ViewOp::create(
              *this, MemRefType::get(ShapedType::kDynamic, elementType),
              view.getSource(), view.getByteShift(),
              materialize(Dim::floorDiv(bytes, getByteWidth(elementType)))),
          elementType};
}

Value KernelBuilder::load(Buffer buffer, const Lanes &address, LaneSet lanes) {
  auto loadScalar = [&](const Dim &at) {
    return make<memref::LoadOp>(buffer.memref, materialize(at));
  };
  Type stored = getElementTypeOrSelf(buffer.memref);
  auto type = VectorType::get(lanes.width, stored);
  bool isContiguous = address.isLinear() && address.step == 1;
  Value value;
  if (address.isUniform()) {
    value = loadScalar(address.base);
  } else if (isContiguous && !lanes.mask) {
    value =
        make<vector::LoadOp>(type, buffer.memref, materialize(address.base));
  } else if (isContiguous) {
    value = make<vector::MaskedLoadOp>(type, buffer.memref,
                                       materialize(address.base), lanes.mask,
                                       createSplat(stored, 0, lanes.width));
  } else if (address.isLinear() && !lanes.mask) {
    // Separate loads beat a gather instruction on most CPUs.
    Dim first = pin(address.base);
    value = make<vector::FromElementsOp>(
        type, llvm::map_to_vector(llvm::seq(lanes.width), [&](int64_t lane) {
          return loadScalar(first + address.step * lane);
        }));
  } else {
    value = make<vector::GatherOp>(
        type, buffer.memref, materialize(0), toVector(address, lanes.width),
        lanes.mask ? lanes.mask : createSplat(getI1Type(), 1, lanes.width),
        createSplat(stored, 0, lanes.width));
  }
  return fromStorage(*this, getLoc(), value, buffer.elementType);
}

Dim KernelBuilder::loadIndex(Buffer buffer, const Dim &address) {
  return toDim(
      make<arith::IndexCastOp>(getIndexType(), load(buffer, address, {})));
}

void KernelBuilder::store(Value value, Buffer buffer, const Lanes &address,
                          LaneSet lanes) {
  assert(address.isLinear() && "results are stored at affine positions");
  value = toStorage(*this, getLoc(), value);
  if (address.isUniform() && !isa<VectorType>(value.getType())) {
    memref::StoreOp::create(*this, value, buffer.memref,
                            materialize(address.base));
    return;
  }
  value = toVector(value, lanes.width);
  Value first = materialize(address.base);
  if (address.step == 1 && !lanes.mask) {
    vector::StoreOp::create(*this, value, buffer.memref, first);
  } else if (address.step == 1) {
    vector::MaskedStoreOp::create(*this, buffer.memref, first, lanes.mask,
                                  value);
  } else if (!lanes.mask) {
    for (int64_t lane : llvm::seq(lanes.width))
      memref::StoreOp::create(*this, make<vector::ExtractOp>(value, lane),
                              buffer.memref,
                              materialize(toDim(first) + address.step * lane));
  } else {
    vector::ScatterOp::create(*this, Type(), buffer.memref, first,
                              toVector({0, address.step}, lanes.width),
                              lanes.mask, value);
  }
}

void KernelBuilder::prefetch(Buffer buffer, const Dim &start, int64_t count) {
  constexpr unsigned kIntoSecondLevel = 2;
  for (int64_t offset = 0; offset < count; offset += buffer.getLineLength())
    memref::PrefetchOp::create(*this, buffer.memref,
                               materialize(start + offset), /*isWrite=*/false,
                               kIntoSecondLevel, /*isDataCache=*/true);
}

} // namespace kiln::codegen
