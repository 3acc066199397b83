// Builds the code of one thread of a GPU kernel. A task is a block of threads.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "kiln/Backends/GPU/GpuTarget.h"
#include "kiln/Backends/GPU/Layout.h"

namespace kiln::gpu {

using namespace codegen;

using Combiner = function_ref<Value(Value, Value)>;

/// How TMA sees an argument of a tile kernel. Lists start with the
/// innermost dimension, which is dense and has no stride.
struct TensorMap {
  bool operator==(const TensorMap &) const = default;

  Value buffer;
  Dim offsetBytes;
  Shape sizes, strideBytes;
  /// The elements that one copy spans.
  SmallVector<int64_t> box;
  /// 0, 32, 64 or 128.
  int64_t swizzleBytes = 0;
  /// A copy takes every `steps[i]`th element of the box. Empty means all.
  SmallVector<int64_t> steps = {};
};

class BlockBuilder : public KernelBuilder {
public:
  /// What TMA's widest swizzle needs. Shared memory starts at such an address.
  static constexpr int64_t kSharedAlignment = 1024;

  BlockBuilder(KernelAnalysis &analysis, const BufferKernel &kernel,
               const GpuTarget &gpu);

  /// Neighbouring lanes are one access where they are all on and aligned, which
  /// is checked at run time unless the address proves it.
  Value load(Buffer buffer, const Lanes &address, LaneSet lanes) override;
  void store(Value value, Buffer buffer, const Lanes &address,
             LaneSet lanes) override;

  /// The start of a buffer, as a `!llvm.ptr<1>`.
  Value getGlobalPointer(Buffer buffer);
  /// The start of the block's shared memory, as a `!llvm.ptr<3>`.
  Value getSharedMemory();
  /// Makes `map` a parameter of the kernel, and gives a generic pointer to it.
  Value addTensorMap(TensorMap map);

  /// Waits for the whole block, and orders its accesses to memory.
  void barrier();
  /// The `value` of the thread whose lane differs in the bits of `mask`.
  /// Every thread of the warp must get here.
  Value shuffle(Value value, int64_t mask);
  /// Combines `value` over the threads of a warp whose numbers differ in the
  /// bits of `mask`, and gives each the result.
  Value reduceThreads(Value value, int64_t mask, Combiner combine);

  /// Runs `build` before the loops around this point that change none of
  /// `needs`.
  void hoist(ArrayRef<Dim> needs, function_ref<void()> build);

  const GpuTarget &gpu;
  /// This thread's place in its block.
  Dim thread;
  /// In a block. Each kernel sets it first.
  int64_t threads = gpu.warpLanes;
  SmallVector<TensorMap, 0> tensorMaps;

private:
  /// Emits `whole` where one aligned access covers the lanes, or else `apart`.
  Values accessLanes(Buffer buffer, const Lanes &address, LaneSet lanes,
                     function_ref<Values(llvm::Align)> whole,
                     function_ref<Values()> apart);
  /// Calls `body` with each lane, its address and whether it is on.
  void forEachLane(const Lanes &address, LaneSet lanes,
                   function_ref<void(int64_t, const Dim &, Value)> body);
};

} // namespace kiln::gpu
