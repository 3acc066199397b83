// Spells slices, broadcasts and products as ops of the tile dialect.

#include "kiln/Tile/TileBuilder.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Schedule.h"
#include "kiln/Linalg/KernelSignature.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

namespace kiln::codegen {

TileBuilder::TileBuilder(KernelAnalysis &analysis, func::FuncOp target)
    : LoopBuilder(analysis, target, analysis.kernel.getNumArguments()),
      buffers(target.getArguments().begin(), target.getArguments().end()) {}

TileBuilder::TileBuilder(KernelAnalysis &analysis, func::FuncOp target, Unbound)
    : LoopBuilder(analysis, target, 0),
      buffers(analysis.kernel.getNumArguments() +
              analysis.kernel.getNumResults()) {}

void TileBuilder::bind(unsigned index, Value buffer, const Dim &offset) {
  buffers[index] = buffer;
  if (offset != 0)
    offsets[buffer] = offset;
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Value TileBuilder::getArgument(Value tensor) {
  return buffers[cast<BlockArgument>(tensor).getArgNumber()];
}

Value TileBuilder::getResult(unsigned index) {
  return buffers[analysis.kernel.getNumArguments() + index];
}

View TileBuilder::getView(const StridedAccess &memory,
                          ArrayRef<ArrayRef<Loop>> axes) {
  View view{getArgument(memory.buffer),
            getSignlessType(getElementTypeOrSelf(memory.buffer)),
            memory.offset,
            {}};
  for (ArrayRef<Loop> loops : axes)
    view.axes.push_back(llvm::map_to_vector<3>(loops, [&](const Loop &loop) {
      return Mode{loop.size, memory.strides[loop.position]};
    }));
  return view;
}

View TileBuilder::allocate(Type elementType, const Dim &count) {
  auto type =
      MemRefType::get(ShapedType::kDynamic, getStorageType(elementType));
  return {tile::AllocOp::create(*this, type, materialize(count)),
          elementType,
          0,
          {}};
}

TileBuilder::IndexList TileBuilder::spell(ArrayRef<Dim> indices) {
  IndexList list{{}, getStaticShape(indices)};
  for (const Dim &index : indices)
    if (!index.isConstant())
      list.operands.push_back(materialize(index));
  return list;
}

TileBuilder::IndexList TileBuilder::spellExtents(const Slice &slice) {
  return slice.extents.empty() || slice.extents == slice.getBounds()
             ? IndexList()
             : spell(slice.extents);
}

Value TileBuilder::createView(const View &view) {
  Shape numbers{view.offset + offsets.lookup(view.buffer)};
  SmallVector<int64_t> counts;
  for (const Modes &modes : view.axes) {
    counts.push_back(std::ssize(modes));
    for (const Mode &mode : modes)
      numbers.append({mode.size, mode.stride});
  }
  IndexList list = spell(numbers);
  return tile::ViewOp::create(*this, getType<tile::ViewType>(view.elementType),
                              view.buffer, list.operands, list.constants,
                              counts);
}

Value TileBuilder::load(const Slice &slice) {
  Value view = createView(slice.view);
  Value mask = slice.mask ? broadcast(slice.mask, slice.shape) : nullptr;
  IndexList origin = spell(slice.origin), extents = spellExtents(slice);
  return tile::LoadOp::create(
      *this, RankedTensorType::get(slice.shape, slice.view.elementType), view,
      origin.operands, origin.constants, extents.operands, extents.constants,
      mask);
}

void TileBuilder::store(Value value, const Slice &slice) {
  value = broadcast(value, slice.shape);
  Value view = createView(slice.view);
  Value mask = slice.mask ? broadcast(slice.mask, slice.shape) : nullptr;
  IndexList origin = spell(slice.origin), extents = spellExtents(slice);
  tile::StoreOp::create(*this, value, view, origin.operands, origin.constants,
                        extents.operands, extents.constants, mask);
}

Value TileBuilder::gather(Value buffer, Type elementType, Value indices,
                          ArrayRef<Dim> extents, Value mask) {
  ArrayRef<int64_t> shape = tile::getShape(indices);
  IndexList list =
      getStaticShape(extents) == shape ? IndexList() : spell(extents);
  mask = mask ? broadcast(mask, shape) : nullptr;
  return tile::GatherOp::create(
      *this, RankedTensorType::get(shape, elementType), buffer, indices,
      list.operands, list.constants, mask);
}

void TileBuilder::scatter(Value tile, Value buffer, Value indices, Value mask) {
  tile::ScatterOp::create(*this, tile, buffer, indices, ValueRange(),
                          ArrayRef<int64_t>(), mask);
}

Value TileBuilder::loadScalar(const View &view, ArrayRef<Dim> origin) {
  return extract(load({view, Shape(origin), {1, 1}}));
}

Value TileBuilder::loadIndex(Value tensor, const Dim &at) {
  View list{getArgument(tensor),
            getElementTypeOrSelf(tensor),
            0,
            {{}, {{Dim::product(analysis.getShape(tensor)), 1}}}};
  return make<arith::IndexCastOp>(getIndexType(), loadScalar(list, {0, at}));
}

Values
TileBuilder::loopDisjoint(const Dim &count, ValueRange carried,
                          function_ref<Values(const Dim &, ValueRange)> body) {
  Value zero = materialize(0), one = materialize(1);
  auto op = scf::ForOp::create(*this, zero, materialize(count), one, carried,
                               [](OpBuilder &, Location, Value, ValueRange) {});
  op->setAttr(tile::kDisjointAttr, getUnitAttr());
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBody());
  Values next = body(toDim(op.getInductionVar()), op.getRegionIterArgs());
  scf::YieldOp::create(*this, next);
  return op.getResults();
}

void TileBuilder::loopDisjoint(const Dim &count,
                               function_ref<void(const Dim &)> body) {
  loopDisjoint(count, {}, [&](const Dim &i, ValueRange) {
    body(i);
    return Values();
  });
}

void TileBuilder::cached(const Dim &key, function_ref<void()> body) {
  auto op = tile::CachedOp::create(*this, materialize(key));
  InsertionGuard guard(*this);
  createBlock(&op.getRegion());
  body();
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

Value TileBuilder::getScalar(Type type, double value) {
  return make<arith::ConstantOp>(getScalarAttr(type, value));
}

Value TileBuilder::iota(int64_t axis, int64_t size, const Dim &first) {
  TileShape shape(2, 1);
  shape[axis] = size;
  Value indices = tile::IotaOp::create(
      *this, RankedTensorType::get(shape, getIndexType()), axis);
  return first == 0 ? indices : map<arith::AddIOp>(indices, materialize(first));
}

Value TileBuilder::broadcast(Value value, ArrayRef<int64_t> shape) {
  if (tile::getShape(value) == shape)
    return value;
  if (auto earlier = value.getDefiningOp<tile::BroadcastOp>())
    value = earlier.getSource();
  auto type = RankedTensorType::get(shape, getElementTypeOrSelf(value));
  Attribute number;
  if (!matchPattern(value, m_Constant(&number)))
    return tile::BroadcastOp::create(*this, type, value);
  if (auto splat = dyn_cast<SplatElementsAttr>(number))
    number = splat.getSplatValue<Attribute>();
  return make<arith::ConstantOp>(DenseElementsAttr::get(type, number));
}

Value TileBuilder::transpose(Value matrix) {
  auto type = cast<RankedTensorType>(matrix.getType());
  return tile::TransposeOp::create(
      *this, type.clone({type.getDimSize(1), type.getDimSize(0)}), matrix);
}

Value TileBuilder::extract(Value matrix) {
  return make<tensor::ExtractOp>(matrix, Values(2, materialize(0)));
}

void TileBuilder::join(TileShape &shape, Value value) {
  ArrayRef<int64_t> own = tile::getShape(value);
  shape.resize(std::max(shape.size(), own.size()), 1);
  for (auto [size, other] : llvm::zip(shape, own))
    size = std::max(size, other);
}

Values TileBuilder::map(Operation *op, ValueRange operands) {
  TileShape shape;
  for (Value operand : operands)
    join(shape, operand);
  Values fitted = llvm::map_to_vector(
      operands, [&](Value operand) { return broadcast(operand, shape); });
  Operation *copy = cloneWithoutRegions(*op);
  copy->setOperands(fitted);
  for (Value result : copy->getResults())
    if (Type type = getElementTypeOrSelf(result); !operands.empty())
      result.setType(shape.empty() ? type : RankedTensorType::get(shape, type));
  return copy->getResults();
}

Value TileBuilder::spellLength(const Dim &length, int64_t size) {
  return length == size ? nullptr : materialize(length);
}

Value TileBuilder::dot(Value lhs, Value rhs, Value accumulator, const Dim &k,
                       Attribute schedule) {
  Value terms = spellLength(k, tile::getShape(rhs)[0]);
  auto op = tile::DotOp::create(*this, accumulator.getType(), lhs, rhs,
                                accumulator, terms);
  if (schedule)
    op->setAttr(ScheduleAttr::kName, schedule);
  return op;
}

Value TileBuilder::combine(vector::CombiningKind kind, Value lhs, Value rhs) {
  TileShape shape;
  join(shape, lhs);
  join(shape, rhs);
  lhs = broadcast(lhs, shape);
  return vector::makeArithReduction(*this, getLoc(), kind, lhs,
                                    broadcast(rhs, shape));
}

Value TileBuilder::reduce(vector::CombiningKind kind, Value tile, int64_t axis,
                          std::optional<Dim> length) {
  TileShape shape(tile::getShape(tile));
  int64_t size = std::exchange(shape[axis], 1);
  Value terms = spellLength(std::move(length).value_or(size), size);
  return tile::ReduceOp::create(
      *this, RankedTensorType::get(shape, getElementTypeOrSelf(tile)), kind,
      tile, axis, terms);
}

std::pair<Value, Value> TileBuilder::scan(vector::CombiningKind kind,
                                          Value matrix) {
  auto type = cast<RankedTensorType>(matrix.getType());
  auto op = tile::ScanOp::create(
      *this, type, type.clone({type.getDimSize(0), 1}), kind, matrix);
  return {op.getTile(), op.getTotal()};
}

} // namespace kiln::codegen
