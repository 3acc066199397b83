// Registers the block dialect, and spells its layouts.

#include "kiln/Backends/GPU/Ops.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::gpu {

llvm::hash_code hash_value(const Layout &layout) {
  llvm::hash_code hash(0);
  for (Axis from : kAxes)
    for (const Point &image : layout.getImages(from))
      hash = llvm::hash_combine(hash, from, image[Axis::Row],
                                image[Axis::Column], image[Axis::Offset]);
  return hash;
}

} // namespace kiln::gpu

#include "kiln/Backends/GPU/Dialect.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "kiln/Backends/GPU/Attributes.cpp.inc"

namespace kiln::block {

using gpu::Axis;

void BlockDialect::initialize() {
  addAttributes<LayoutAttr>();
  addOperations<
#define GET_OP_LIST
#include "kiln/Backends/GPU/Ops.cpp.inc"
      >();
}

constexpr std::array<std::pair<Axis, llvm::StringLiteral>, 5> kInputNames{
    {{Axis::Register, "register"},
     {Axis::Lane, "lane"},
     {Axis::Warp, "warp"},
     {Axis::Row, "row"},
     {Axis::Column, "column"}}};

static bool givesOffsets(Axis from) {
  return from == Axis::Row || from == Axis::Column;
}

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  constexpr size_t kMaxBits = 24;
  gpu::Layout layout;
  auto parseInput = [&]() -> ParseResult {
    const auto *input = llvm::find_if(kInputNames, [&](const auto &entry) {
      return succeeded(parser.parseOptionalKeyword(entry.second));
    });
    if (input == kInputNames.end())
      return parser.emitError(parser.getCurrentLocation(),
                              "expected register, lane, warp, row or column");
    SmallVector<gpu::Point, 0> images;
    auto parseImage = [&]() -> ParseResult {
      if (images.size() == kMaxBits)
        return parser.emitError(parser.getCurrentLocation(), "too many bits");
      gpu::Point &image = images.emplace_back();
      if (givesOffsets(input->first))
        return parser.parseInteger(image[Axis::Offset]);
      return failure(
          parser.parseLSquare() || parser.parseInteger(image[Axis::Row]) ||
          parser.parseComma() || parser.parseInteger(image[Axis::Column]) ||
          parser.parseRSquare());
    };
    if (parser.parseEqual() || parser.parseCommaSeparatedList(
                                   AsmParser::Delimiter::Square, parseImage))
      return failure();
    layout = layout.with(input->first, images);
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     parseInput))
    return {};
  return get(parser.getContext(), layout);
}

void LayoutAttr::print(AsmPrinter &printer) const {
  gpu::Layout layout = getValue();
  llvm::ListSeparator comma;
  printer << "<";
  for (auto [from, name] : kInputNames) {
    if (layout.getImages(from).empty())
      continue;
    printer << StringRef(comma) << name << " = [";
    llvm::interleaveComma(layout.getImages(from), printer,
                          [&](const gpu::Point &image) {
                            if (givesOffsets(from))
                              printer << image[Axis::Offset];
                            else
                              printer << "[" << image[Axis::Row] << ", "
                                      << image[Axis::Column] << "]";
                          });
    printer << "]";
  }
  printer << ">";
}

} // namespace kiln::block

#define GET_OP_CLASSES
#include "kiln/Backends/GPU/Ops.cpp.inc"
