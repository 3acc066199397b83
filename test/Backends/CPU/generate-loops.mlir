// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-pack-operands \
// RUN:   --kiln-generate-loops --cse | kiln-opt | FileCheck %s --implicit-check-not=linalg --implicit-check-not=alloc

#blocks = #kiln.schedule<contraction, tile = [3, 16], task = [6, 16], depth = 20, outer = columns,
                         pack = true, prefetch = true>
!heads = tensor<1x1x4096x8xf32>
module attributes {kiln.target = "avx2"} {

// 11 rows are 4 tiles, 21 columns are 2 panels, and the unpacked weights go.
// CHECK-LABEL: func.func @product
// CHECK-NOT:     tensor<40x21xf32>
// CHECK:         kiln.launch @kernels::@matmul_relu(%arg0, %{{[0-9]+}}) tasks(%c4) scratch(%c384)
func.func @product(%a: tensor<11x40xf32>) -> tensor<11x21xf32> {
  %b = kiln.constant dense<2.0> : tensor<40x21xf32>
  %0 = kiln.matmul %a, %b {kiln.schedule = #blocks} : (tensor<11x40xf32>, tensor<40x21xf32>) -> tensor<11x21xf32>
  %1 = kiln.relu %0 : tensor<11x21xf32>
  return %1 : tensor<11x21xf32>
}

func.func @rows(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = kiln.softmax %x axis 1 : tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}

// The scratch is little more than the 256 KiB of keys and values.
// CHECK-LABEL: func.func @long
// CHECK:         kiln.launch @kernels::@attention({{.*}} scratch(%c2{{[6-9][0-9][0-9][0-9][0-9]}})
func.func @long(%x: !heads) -> !heads {
  %0 = kiln.attention %x, %x, %x scale 1.0 causal : (!heads, !heads, !heads) -> !heads
  return %0 : !heads
}

// Tiles of 3 rows and of 2, for the whole panel and for the last 5 columns.
// CHECK-LABEL: func.func @matmul_relu(%arg0: memref<11x40xf32>, %arg1: memref<2x40x16xf32>, %arg2: memref<11x21xf32>
// CHECK:         :6 = affine.for %{{.*}} = 0 to 20 iter_args
// CHECK:           memref.prefetch
// CHECK-COUNT-6:   vector.fma
// CHECK-NOT:       vector.store
// CHECK:           affine.yield
// CHECK:         :4 = affine.for %{{.*}} = 0 to 20 iter_args
// CHECK:         :3 = affine.for %{{.*}} = 0 to 20 iter_args
// CHECK:         vector.store {{.*}} vector<5xf32>
// CHECK:         :2 = affine.for %{{.*}} = 0 to 20 iter_args

// A dynamic remainder is masked, never scalar.
// CHECK-LABEL: func.func @softmax
// CHECK-NOT:     memref.load
// CHECK:         vector.maskedload
// CHECK:         math.exp {{.*}} : vector<8xf32>
// CHECK-NOT:     memref.store
// CHECK:         vector.maskedstore

// CHECK-LABEL: func.func @attention
// CHECK:         vector.fma
// CHECK:         math.exp {{.*}} : vector<8xf32>
// CHECK:         vector.fma
}
