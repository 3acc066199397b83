// The steps towards the LLVM dialect that CPU and GPU kernels share.

#pragma once

#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/ImplicitLocOpBuilder.h"
#include "mlir/Transforms/DialectConversion.h"

namespace kiln {
using namespace mlir;

/// Checks that a kernel on buffers keeps to the kernel ABI, but for `extra`
/// arguments after its task.
LogicalResult verifyKernel(func::FuncOp kernel, size_t extra = 0);

/// The descriptor of a dense buffer at `address`. Without `getNextSize`, as for
/// the scratch, whose size the ABI does not give, each dynamic size is 0.
Value packBuffer(ImplicitLocOpBuilder &b, const LLVMTypeConverter &converter,
                 MemRefType type, Value address,
                 function_ref<Value()> getNextSize);

/// Converts all that is in `kernels`. The arguments hold what only one target
/// needs, which includes the lowering of `vector.create_mask`.
LogicalResult convertToLLVM(ModuleOp kernels,
                            const LLVMTypeConverter &converter,
                            RewritePatternSet patterns,
                            ConversionTarget &target);

/// Makes whatever `kernel` computes on 16-bit floats go through f32, and
/// spells out its conversions of 8-bit floats.
void widenNarrowFloats(Operation *kernel);

/// Whether `op` is a function such as tan or pow, which Kiln can spell out.
bool isElementaryFunction(Operation *op);
/// Computes that function of `operands`, which are scalars or vectors of f32 or
/// f64, with arithmetic alone. The target must have a fused multiply-add.
Value expandFunction(ImplicitLocOpBuilder &b, Operation *op,
                     ValueRange operands);

} // namespace kiln
