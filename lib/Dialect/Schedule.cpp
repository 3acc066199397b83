// Registers `#kiln.schedule` and checks its form. Whether one suits its kernel
// and target is for kiln-verify-schedule to say.

#include "kiln/Dialect/Schedule.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#define GET_ATTRDEF_CLASSES
#include "kiln/Dialect/Schedule.cpp.inc"

namespace kiln {

void KilnDialect::registerAttributes() { addAttributes<ScheduleAttr>(); }

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   Strategy, DenseI64ArrayAttr tile,
                                   DenseI64ArrayAttr task, int64_t depth,
                                   int64_t unroll, Side, Side, bool, bool, bool,
                                   Instruction, int64_t stages, int64_t slices,
                                   bool, int64_t bits, int64_t sparse) {
  constexpr int64_t kMaxSize = 1 << 24, kMaxUnroll = 64, kMaxStages = 16;
  auto isSize = [](int64_t size) { return size > 0 && size <= kMaxSize; };
  for (ArrayRef<int64_t> sizes : {tile.asArrayRef(), task.asArrayRef()})
    if (sizes.size() != 2 || !llvm::all_of(sizes, isSize))
      return emitError() << "tile and task must each be [rows, columns], from "
                            "1 to "
                         << kMaxSize;
  if (depth != 0 && !isSize(depth))
    return emitError() << "depth must be from 0 to " << kMaxSize;
  if (unroll < 1 || unroll > kMaxUnroll)
    return emitError() << "unroll must be from 1 to " << kMaxUnroll;
  if (stages < 0 || stages > kMaxStages)
    return emitError() << "stages must be from 0 to " << kMaxStages;
  if (!isSize(slices))
    return emitError() << "slices must be from 1 to " << kMaxSize;
  if (!llvm::is_contained({0, 1, 2, 4, 8, 16}, bits))
    return emitError() << "bits must be 0, 1, 2, 4, 8 or 16";
  if (sparse < 0 || sparse > kMaxUnroll)
    return emitError() << "sparse must be from 0 to " << kMaxUnroll;
  return success();
}

} // namespace kiln
