// RUN: kiln-opt %s --kiln-lower-to-nvvm --kiln-verify-nvvm | FileCheck %s --implicit-check-not=__nv_

// Buffers come first, then sizes, the scratch and tensor maps. What the kernel
// writes is not `noalias`.
// CHECK:      llvm.func @kiln_root(
// CHECK-SAME:   %arg0: !llvm.ptr<1> {llvm.align = 16 : i64, llvm.noalias, llvm.readonly},
// CHECK-SAME:   %arg1: !llvm.ptr<1> {llvm.align = 16 : i64}, %arg2: i64, %arg3: i64, %arg4: i64, %arg5: !llvm.ptr<1>
// CHECK-SAME:   %arg6: !llvm.ptr {llvm.align = 64 : i64, llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant})
// CHECK-SAME:   kiln.buffer_bytes = [array<i64: 256, 0>, array<i64: 4, 2>]
// CHECK-SAME:   nvvm.kernel, nvvm.maxntid = array<i32: 64, 1, 1>
// CHECK:        nvvm.read.ptx.sreg.ctaid.x range <i32, 0, 7>
// CHECK:        nvvm.read.ptx.sreg.tid.x range <i32, 0, 64>
// CHECK:        llvm.intr.sqrt
// CHECK:        nvvm.barrier
module attributes {kiln.target = "sm_90a"} { module @kernels {
  func.func @root(%x: memref<?x64xf32> {llvm.readonly}, %n: index, %y: memref<?xf32>, %scratch: memref<?xi8>,
                  %block: index, %map: !llvm.ptr)
      attributes {kiln.blocks = 7, kiln.threads = 64, kiln.tensor_maps = [{}]} {
    %thread = gpu.thread_id x
    %0 = memref.load %x[%block, %thread] : memref<?x64xf32>
    %1 = math.sqrt %0 : f32
    gpu.barrier
    memref.store %1, %y[%thread] : memref<?xf32>
    return
  }
} }
