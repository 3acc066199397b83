// RUN: kiln-opt %s --kiln-gpu-expand-math | FileCheck %s --implicit-check-not=math.sin \
// RUN:   --implicit-check-not=math.powf --implicit-check-not=arith.remf

// Each lane has a branch of its own for large angles.
// CHECK-LABEL: @lanes
// CHECK-COUNT-2: scf.if
// CHECK:         vector.from_elements
func.func @lanes(%x: vector<2xf32>) -> vector<2xf32> {
  %y = math.sin %x : vector<2xf32>
  return %y : vector<2xf32>
}

// CHECK-LABEL: @halves
// CHECK:         arith.extf {{.*}} f16 to f32
// CHECK:         scf.while
// CHECK:         math.fma {{.*}} f64
// CHECK:         arith.truncf {{.*}} f32 to f16
func.func @halves(%x: f16, %y: f16) -> f16 {
  %0 = arith.remf %x, %y : f16
  %1 = math.powf %0, %y : f16
  return %1 : f16
}

// CHECK-LABEL: @instructions
// CHECK-NEXT:    math.sqrt
// CHECK-NEXT:    math.floor
func.func @instructions(%x: f64) -> f64 {
  %0 = math.sqrt %x : f64
  %1 = math.floor %0 : f64
  return %1 : f64
}
