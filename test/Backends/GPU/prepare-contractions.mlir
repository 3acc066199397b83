// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-gpu-prepare-contractions --kiln-gpu-verify-schedule --mlir-print-local-scope | FileCheck %s

#sliced = #kiln.schedule<contraction, tile = [16, 16], task = [16, 16], depth = 16, stages = 2, slices = 3, pack = true>
#whole = #kiln.schedule<contraction, tile = [16, 16], task = [16, 16], depth = 16, stages = 2>
!a = tensor<?x96xf32>
!b = tensor<96x20xf32>
!c = tensor<?x20xf32>
module attributes {kiln.target = "sm_80"} {

// The weights are packed as [slice][panel][depth][lane].
// CHECK-LABEL: func.func @sliced
// CHECK:         %[[W:.*]] = kiln.constant {{.*}} : tensor<3x2x32x16xf32>
// CHECK:         %[[P:.*]] = kiln.launch @kernels::@[[FIRST:slices_[a-z_]*]]({{.*}}, %[[W]]) sizes({{.*}} -> tensor<3x?x20xf32>
// CHECK-NEXT:    kiln.launch @kernels::@[[SECOND:[a-z_]*]]({{.*}}, %[[P]])
func.func @sliced(%a: !a) -> !c {
  %b = kiln.constant dense<2.0> : !b
  %0 = kiln.matmul %a, %b {kiln.schedule = #sliced} : (!a, !b) -> !c
  %1 = kiln.relu %0 : !c
  return %1 : !c
}

// CHECK-LABEL: func.func @whole
// CHECK:         kiln.launch @kernels::@{{[a-z_]*}}(%arg0, %arg1)
// CHECK-NOT:     kiln.launch
func.func @whole(%a: !a, %b: !b) -> !c {
  %0 = kiln.matmul %a, %b {kiln.schedule = #whole} : (!a, !b) -> !c
  return %0 : !c
}

// CHECK:       func.func {{.*}}@[[FIRST]]({{.*}} pack = true, stages = 2>
// CHECK:         affine_map<(d0, d1, d2, d3) -> (d0, d3 * 32 + d2)>
// CHECK-NOT:     arith.maximumf
// CHECK:       func.func {{.*}}@[[SECOND]]({{.*}}#kiln.schedule<map,
// CHECK:         iterator_types = ["reduction", "parallel", "parallel"]
// CHECK-NOT:     arith.mulf
// CHECK:         arith.maximumf
}
