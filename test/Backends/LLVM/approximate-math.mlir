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

  // CHECK-LABEL: func @double_precision_stays
  // CHECK-NEXT:    math.tanh
  func.func @double_precision_stays(%x: f64) -> f64 {
    %0 = math.tanh %x : f64
    return %0 : f64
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
}
