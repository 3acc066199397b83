// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-gpu-select-schedule --kiln-stage-tile --kiln-stage-loops \
// RUN:   | kiln-opt | FileCheck %s --implicit-check-not=linalg

module attributes {kiln.target = "sm_80"} {

// 1000 vectors, in blocks of 64.
// CHECK: kiln.launch @kernels::@relu(%arg0) tasks(%c16)
func.func @whole(%x: tensor<4000xf32>) -> tensor<4000xf32> {
  %y = kiln.relu %x {kiln.schedule = #kiln.schedule<map, tile = [1, 4], task = [64, 1]>} : tensor<4000xf32>
  return %y : tensor<4000xf32>
}

func.func @ragged(%x: tensor<?x?xf32>, %bias: tensor<?x1xf32>) -> tensor<?x?xf32> {
  %y = kiln.add %x, %bias : (tensor<?x?xf32>, tensor<?x1xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

func.func @long(%x: tensor<3x2048xf32>) -> tensor<3x1xf32> {
  %y = kiln.reduce sum %x axes [1] : (tensor<3x2048xf32>) -> tensor<3x1xf32>
  return %y : tensor<3x1xf32>
}

func.func @running(%x: tensor<3x100xf32>) -> tensor<3x100xf32> {
  %y = kiln.scan sum %x axis 1 : tensor<3x100xf32>
  return %y : tensor<3x100xf32>
}
}

// CHECK-LABEL: func.func {{.*}}@relu(
// CHECK-SAME:    kiln.blocks = 16 {{.*}} kiln.threads = 64
// CHECK-NOT:     memref.load
// CHECK:         vector.load {{.*}} {alignment = 16 : i64}
// CHECK-NOT:     memref.store
// CHECK:         return

// Rows of an unknown length are only aligned if a check says so.
// CHECK-LABEL: func.func {{.*}}@add(
// CHECK:         vector.create_mask {{.*}} : vector<4xi1>
// CHECK:         scf.if {{.*}} -> (vector<4xf32>)
// CHECK-NEXT:      vector.load {{.*}} {alignment = 16 : i64}
// CHECK:         else
// CHECK-COUNT-4:   memref.load

// Two warps share a row.
// CHECK-LABEL: func.func {{.*}}@reduce(
// CHECK-SAME:    kiln.shared_bytes = 16 {{.*}} kiln.threads = 64
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK:         llvm.store
// CHECK:         gpu.barrier
// CHECK-COUNT-2: llvm.load

// CHECK-LABEL: func.func {{.*}}@scan(
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK-NOT:     gpu.barrier
