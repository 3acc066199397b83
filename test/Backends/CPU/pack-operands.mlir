// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-pack-operands --cse | FileCheck %s

#packed = #kiln.schedule<contraction, tile = [1, 4], task = [1, 4], pack = true>
#in_place = #kiln.schedule<contraction, tile = [1, 4], task = [1, 4]>
!a = tensor<3x2xf32>
!b = tensor<2x5xf32>
!c = tensor<3x5xf32>
module attributes {kiln.target = "x86-64"} {

// CHECK-DAG:   #[[PANELS:.*]] = affine_map<(d0, d1, d2) -> (d1 floordiv 4, d2, d1 mod 4)>

// A constant is packed through its transpose, and its last panel is padded.
// CHECK-LABEL: func.func @constant
// CHECK:         %[[W:.*]] = kiln.constant dense<{{\[\[}}[1, 3, 5, 7], [2, 4, 6, 8]], {{\[}}[9, 0, 0, 0], [10, 0, 0, 0]]]>
// CHECK-NEXT:    kiln.launch {{.*}}, %[[W]])
func.func @constant(%a: tensor<3x2xi32>) -> tensor<3x5xi32> {
  %w = kiln.constant dense<[[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]]> : tensor<5x2xi32>
  %b = kiln.transpose %w [1, 0] : (tensor<5x2xi32>) -> tensor<2x5xi32>
  %0 = kiln.matmul %a, %b {kiln.schedule = #packed} : (tensor<3x2xi32>, tensor<2x5xi32>) -> tensor<3x5xi32>
  return %0 : tensor<3x5xi32>
}

// CHECK-LABEL: func.func @fed
// CHECK:         %[[P:.*]] = kiln.launch @kernels::@pack_matmul_1(%arg1, {{.*}} -> tensor<2x2x4xf32>
// CHECK-NEXT:    kiln.launch @kernels::@matmul_1(%arg0, %arg1, %[[P]])
func.func @fed(%a: !a, %b: !b) -> !c {
  %0 = kiln.matmul %a, %b {kiln.schedule = #packed} : (!a, !b) -> !c
  return %0 : !c
}

// CHECK-LABEL: func.func @not_asked_to
// CHECK-NEXT:    kiln.launch @kernels::@matmul_2(%arg0, %arg1) :
func.func @not_asked_to(%a: !a, %b: !b) -> !c {
  %0 = kiln.matmul %a, %b {kiln.schedule = #in_place} : (!a, !b) -> !c
  return %0 : !c
}

// CHECK-LABEL: func.func @matmul_1
// CHECK:         linalg.generic {{.*}} #[[PANELS]], {{.*}} ins(%arg0, %arg2
}
