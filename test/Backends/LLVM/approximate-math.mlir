// RUN: kiln-opt %s --kiln-approximate-math --split-input-file | FileCheck %s

module attributes {kiln.target = "avx2"} {
  // CHECK-LABEL: func @exp
  // CHECK-COUNT-7: math.fma {{.*}} : vector<8xf32>
  // CHECK-NOT:     math.
  func.func @exp(%x: vector<8xf32>) -> vector<8xf32> {
    %0 = math.exp %x : vector<8xf32>
    return %0 : vector<8xf32>
  }

  // CHECK-LABEL: func @erf
  // CHECK-NOT:     math.erf
  // CHECK:         arith.divf {{.*}} : f32
  // CHECK-NOT:     arith.divf
  func.func @erf(%x: f32) -> f32 {
    %0 = math.erf %x : f32
    return %0 : f32
  }

  // CHECK-LABEL: func @logarithms
  // CHECK-NOT:     math.log
  func.func @logarithms(%x: vector<8xf32>) -> vector<8xf32> {
    %0 = math.log %x : vector<8xf32>
    %1 = math.log1p %0 : vector<8xf32>
    return %1 : vector<8xf32>
  }

  // CHECK-LABEL: func @only_large_angles_need_libm
  // CHECK-NOT:     math.cos
  // CHECK:         %[[ANY:.*]] = vector.reduction <or>
  // CHECK-NEXT:    scf.if %[[ANY]]
  // CHECK-NEXT:      math.cos
  // CHECK-NEXT:      arith.select
  func.func @only_large_angles_need_libm(%x: vector<8xf32>) -> vector<8xf32> {
    %0 = math.cos %x : vector<8xf32>
    return %0 : vector<8xf32>
  }

  // CHECK-LABEL: func @double_precision
  // CHECK-NOT:     math.tanh
  // CHECK:         math.fma {{.*}} : vector<4xf64>
  // CHECK-NOT:     math.tanh
  func.func @double_precision(%x: vector<4xf64>) -> vector<4xf64> {
    %0 = math.tanh %x : vector<4xf64>
    return %0 : vector<4xf64>
  }

  // CHECK-LABEL: func @long_division_takes_a_lane_at_a_time
  // CHECK:         math.floor {{.*}} : vector<8xf32>
  // CHECK:         %[[ANY:.*]] = vector.reduction <or>
  // CHECK-NEXT:    scf.if %[[ANY]]
  // CHECK:           scf.for
  // CHECK:             scf.while {{.*}} : (f32, f32)
  func.func @long_division_takes_a_lane_at_a_time(%x: vector<8xf32>, %y: vector<8xf32>) -> vector<8xf32> {
    %0 = arith.remf %x, %y : vector<8xf32>
    return %0 : vector<8xf32>
  }
}

// -----

module attributes {kiln.target = "x86-64"} {
  // CHECK-LABEL: func @without_fma
  // CHECK-NOT:     math.
  // CHECK:         return
  func.func @without_fma(%x: vector<4xf32>) -> vector<4xf32> {
    %0 = math.exp %x : vector<4xf32>
    return %0 : vector<4xf32>
  }

  // CHECK-LABEL: func @the_others_need_fma
  // CHECK-NEXT:    math.atan
  func.func @the_others_need_fma(%x: vector<4xf32>) -> vector<4xf32> {
    %0 = math.atan %x : vector<4xf32>
    return %0 : vector<4xf32>
  }
}
