// Evaluates sizes at their typical values, and carries those into kernels.

#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Ops.h"

namespace kiln {

/// 0 if there is none.
static int64_t getStatedTypical(func::FuncOp function, unsigned argument,
                                int64_t axis) {
  auto sizes = function.getArgAttrOfType<ArrayAttr>(argument, kTypicalAttr);
  return sizes ? cast<IntegerAttr>(sizes[axis]).getValue().getSExtValue() : 0;
}

/// 0 if there is none. Any dimension of the same name may state it.
static int64_t findTypical(DimSymbol symbol) {
  auto argument = dyn_cast<BlockArgument>(symbol.value);
  if (!argument)
    return 0;
  auto function =
      dyn_cast_if_present<func::FuncOp>(argument.getOwner()->getParentOp());
  if (!function)
    return 0;
  if (int64_t own =
          getStatedTypical(function, argument.getArgNumber(), symbol.axis))
    return own;
  StringRef name = getDimName(argument, symbol.axis);
  for (BlockArgument other : function.getArguments())
    if (auto type = dyn_cast<RankedTensorType>(other.getType());
        type && !name.empty())
      for (int64_t axis : llvm::seq(type.getRank()))
        if (int64_t stated =
                getStatedTypical(function, other.getArgNumber(), axis);
            stated && getDimName(other, axis) == name)
          return stated;
  return 0;
}

int64_t getTypicalSize(const Dim &size, int64_t unknown) {
  if (std::optional<int64_t> constant = size.getConstant())
    return std::max<int64_t>(*constant, 1);
  // No choice changes beyond this, and cost models multiply their sizes.
  constexpr int64_t kHuge = 1 << 24;
  Dim value = size.substitute([&](DimSymbol symbol) {
    int64_t typical = findTypical(symbol);
    return typical ? typical : unknown;
  });
  // A quotient by 0 has no value.
  return std::clamp<int64_t>(value.getConstant().value_or(unknown), 1, kHuge);
}

bool hasTypicalSize(const Dim &size) {
  bool isKnown = true;
  size.substitute([&](DimSymbol symbol) {
    isKnown &= findTypical(symbol) != 0;
    return Dim(symbol);
  });
  return isKnown;
}

int64_t getPlannedSize(const Dim &size, int64_t unknown) {
  int64_t typical = getTypicalSize(size, unknown);
  return size.isConstant() || typical >= kSmallSize ? typical : kUnknownSize;
}

namespace {
/// The typical sizes of a launch's operands.
struct TypicalLaunch {
  TypicalLaunch() = default;
  TypicalLaunch(LaunchOp launch, ShapeAnalysis &shapes) {
    for (Value operand : launch.getArguments()) {
      auto type = dyn_cast<RankedTensorType>(operand.getType());
      Shape shape =
          type ? shapes.getShape(operand) : Shape{shapes.getIndex(operand)};
      SmallVector<int64_t> &typical = operands.emplace_back();
      double count = 1;
      for (auto [axis, size] : llvm::enumerate(shape)) {
        // A size that is static only at this launch is no word of the user's.
        bool isStated = (!type || type.isDynamicDim(axis)) &&
                        !size.isConstant() && hasTypicalSize(size);
        typical.push_back(isStated ? getTypicalSize(size) : 0);
        count *= static_cast<double>(getTypicalSize(size));
      }
      elements += count;
    }
  }

  SmallVector<SmallVector<int64_t>> operands;
  double elements = 0;
};
} // namespace

void passTypicalSizesToKernels(ModuleOp module) {
  DenseMap<StringAttr, TypicalLaunch> largest;
  ShapeAnalysis shapes;
  for (func::FuncOp entry : getEntryPoints(module)) {
    if (llvm::none_of(llvm::seq(entry.getNumArguments()), [&](unsigned index) {
          return entry.getArgAttr(index, kTypicalAttr);
        }))
      continue;
    entry.walk([&](LaunchOp launch) {
      TypicalLaunch &known = largest[launch.getKernel().getLeafReference()];
      if (TypicalLaunch own(launch, shapes); own.elements > known.elements)
        known = std::move(own);
    });
  }
  Builder builder(module);
  for (func::FuncOp kernel : getKernels(module))
    for (auto [index, sizes] :
         llvm::enumerate(largest[kernel.getNameAttr()].operands))
      if (llvm::any_of(sizes, [](int64_t size) { return size != 0; }))
        kernel.setArgAttr(index, kTypicalAttr, builder.getI64ArrayAttr(sizes));
}

} // namespace kiln
