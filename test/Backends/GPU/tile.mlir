// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-gpu-tile --cse | kiln-opt | FileCheck %s --implicit-check-not=linalg

#product = #kiln.schedule<contraction, tile = [16, 16], task = [32, 16], depth = 16, stages = 3, instruction = mma>
#rows = #kiln.schedule<map, tile = [1, 4], task = [2, 32], unroll = 2>
module attributes {kiln.target = "sm_80"} {

// CHECK: kiln.launch @kernels::@matmul({{.*}}) tasks(%c6)
// CHECK: kiln.launch @kernels::@reduce({{.*}}) tasks(%c3)
func.func @main(%a: tensor<70x200xf16>, %b: tensor<200x24xf16>, %x: tensor<5x256xf32>)
    -> (tensor<70x24xf16>, tensor<5x1xf32>) {
  %0 = kiln.matmul %a, %b {kiln.schedule = #product} : (tensor<70x200xf16>, tensor<200x24xf16>) -> tensor<70x24xf16>
  %1 = kiln.reduce sum %x axes [1] {kiln.schedule = #rows} : (tensor<5x256xf32>) -> tensor<5x1xf32>
  return %0, %1 : tensor<70x24xf16>, tensor<5x1xf32>
}

// CHECK-LABEL: func.func @matmul(
// CHECK:         scf.for
// CHECK:           tile.dot {{.*}} : tensor<32x16xf16>, tensor<16x16xf16> -> tensor<32x16xf32>

// A tile has a row for each team, and a vector for each of its threads.
// CHECK-LABEL: func.func @reduce(
// CHECK-COUNT-2: tile.load {{.*}} : tensor<2x128xf32>
// CHECK:         tile.reduce <add> {{.*}} axis 1
}
