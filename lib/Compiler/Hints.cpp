// Reads typical sizes from shapes and example inputs.

#include "Hints.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/TypicalSizes.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln {

/// "batch~8" gives "batch" and 8, and "batch" gives itself and 0.
static llvm::Expected<std::pair<StringRef, int64_t>> splitHint(StringRef dim) {
  if (!dim.contains('~'))
    return std::pair(dim, int64_t{0});
  auto [name, text] = dim.split('~');
  int64_t typical = 0;
  if (name.empty() || llvm::isDigit(name[0]) || name[0] == '-')
    return llvm::createStringError(
        "'" + dim + "' needs the name of a dynamic size, as in batch~8");
  if (!llvm::to_integer(text, typical, 10) || typical < 1)
    return llvm::createStringError(
        "'" + dim + "' needs a typical size of 1 or more, as in batch~8");
  return std::pair(name, typical);
}

llvm::Expected<ShapeHints> ShapeHints::parse(const CompileOptions &options) {
  ShapeHints hints{options.shapes, {}, options.exampleShapes};
  llvm::StringMap<int64_t> byName;
  for (auto &[input, dims] : hints.shapes)
    for (std::string &dim : dims) {
      auto parts = splitHint(dim);
      if (!parts)
        return llvm::createStringError(
            "input '" + input + "': " + llvm::toString(parts.takeError()));
      auto [name, typical] = *parts;
      if (typical && name != "?")
        if (int64_t first = byName.try_emplace(name, typical).first->second;
            first != typical)
          return llvm::createStringError(
              llvm::formatv("'{0}' is given two typical sizes, {1} and {2}",
                            name, first, typical));
      hints.stated[input].push_back(typical);
      dim.resize(name.size());
    }
  return hints;
}

std::string getInputName(BlockArgument argument) {
  auto entry = cast<func::FuncOp>(argument.getOwner()->getParentOp());
  unsigned position = argument.getArgNumber();
  auto given = entry.getArgAttrOfType<StringAttr>(position, kNameAttr);
  return given ? given.str() : "input" + std::to_string(position);
}

static void setTypical(func::FuncOp entry, BlockArgument input, int64_t axis,
                       int64_t typical) {
  Builder builder(entry);
  SmallVector<Attribute> sizes(cast<ShapedType>(input.getType()).getRank(),
                               builder.getI64IntegerAttr(0));
  unsigned position = input.getArgNumber();
  if (auto old = entry.getArgAttrOfType<ArrayAttr>(position, kTypicalAttr))
    sizes.assign(old.begin(), old.end());
  sizes[axis] = builder.getI64IntegerAttr(typical);
  entry.setArgAttr(position, kTypicalAttr, builder.getArrayAttr(sizes));
}

/// Calls `visit` with each dynamic dimension of the entry point's arguments.
static void
forEachDynamicDim(func::FuncOp entry,
                  function_ref<void(BlockArgument, int64_t)> visit) {
  for (BlockArgument input : entry.getArguments())
    if (auto type = dyn_cast<RankedTensorType>(input.getType()))
      for (int64_t axis : llvm::seq(type.getRank()))
        if (type.isDynamicDim(axis))
          visit(input, axis);
}

/// 0 if `sizes` has none. A wrong rank is for the run to report.
static int64_t findHint(const decltype(ShapeHints::stated) &sizes,
                        BlockArgument input, int64_t axis) {
  auto found = sizes.find(getInputName(input));
  if (found == sizes.end())
    found = sizes.find("#" + std::to_string(input.getArgNumber()));
  int64_t rank = cast<ShapedType>(input.getType()).getRank();
  return found != sizes.end() && std::ssize(found->second) == rank
             ? found->second[axis]
             : 0;
}

void ShapeHints::applyTo(ModuleOp module) const {
  for (func::FuncOp entry : getEntryPoints(module)) {
    // What is stated now replaces what the source says of that name.
    llvm::StringMap<int64_t> byName;
    forEachDynamicDim(entry, [&](BlockArgument input, int64_t axis) {
      if (int64_t typical = findHint(stated, input, axis))
        byName[getDimName(input, axis)] = typical;
    });
    byName.erase("");
    forEachDynamicDim(entry, [&](BlockArgument input, int64_t axis) {
      int64_t typical = std::max(findHint(stated, input, axis),
                                 byName.lookup(getDimName(input, axis)));
      if (!typical && !hasTypicalSize(Dim(DimSymbol{input, axis})))
        typical = findHint(examples, input, axis);
      if (typical)
        setTypical(entry, input, axis, typical);
    });
  }
}

} // namespace kiln
