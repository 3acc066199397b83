// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @short_is_one_matmul
// CHECK: kiln.matmul {{.*}} {kiln.full_precision} : (tensor<?x20xf32>, tensor<20x22xf32>)
// CHECK-NOT: kiln.matmul
// CHECK-NOT: kiln.gather
// CHECK: kiln.cast {{.*}} to f16
func.func @short_is_one_matmul(%x: tensor<?x20xf16>) -> tensor<?x11x2xf16> {
  %n = arith.constant 20 : index
  %y = composite.dft %n, %x {onesided = true} : (index, tensor<?x20xf16>) -> tensor<?x11x2xf16>
  return %y : tensor<?x11x2xf16>
}

// -----

// A real signal keeps 13 of the first stage's 25 frequencies.
// CHECK-LABEL: @two_stages
// CHECK: kiln.matmul {{.*}} (tensor<1x26x25xf32>, tensor<8x1x25x16xf32>)
// CHECK: kiln.matmul {{.*}} (tensor<104x32xf32>, tensor<32x32xf32>)
// CHECK-NOT: kiln.matmul
// CHECK: kiln.gather
func.func @two_stages(%x: tensor<8x400xf32>) -> tensor<8x201x2xf32> {
  %n = arith.constant 400 : index
  %y = composite.dft %n, %x {onesided = true} : (index, tensor<8x400xf32>) -> tensor<8x201x2xf32>
  return %y : tensor<8x201x2xf32>
}

// -----

// CHECK-LABEL: @large_prime_is_padded
// CHECK-NOT: scf.
// CHECK: kiln.pad {{.*}} -> tensor<2048xf64>
// CHECK-NOT: scf.
// CHECK: return
func.func @large_prime_is_padded(%re: tensor<1009xf64>, %im: tensor<1009xf64>) -> tensor<1009x2xf64> {
  %n = arith.constant 1009 : index
  %y = composite.dft %n, %re, %im {inverse = true, norm = 1.0}
      : (index, tensor<1009xf64>, tensor<1009xf64>) -> tensor<1009x2xf64>
  return %y : tensor<1009x2xf64>
}

// -----

// CHECK-LABEL: @too_long_for_tables
// CHECK-NOT: scf.if
// CHECK: scf.while
// CHECK-NOT: scf.while
// CHECK: return
func.func @too_long_for_tables(%x: tensor<8388608xf32>) -> tensor<8388608x2xf32> {
  %n = arith.constant 8388608 : index
  %y = composite.dft %n, %x : (index, tensor<8388608xf32>) -> tensor<8388608x2xf32>
  return %y : tensor<8388608x2xf32>
}

// -----

// CHECK-LABEL: @any_length
// CHECK: kiln.assert {{.*}} must be positive
// CHECK: scf.if
// CHECK: scf.while
// CHECK: else
// CHECK-COUNT-3: scf.while
func.func @any_length(%re: tensor<?xf32>, %im: tensor<?xf32>, %n: index) -> tensor<?xf32> {
  %y = composite.inverse_real_dft %n, %re, %im : (index, tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// CHECK-LABEL: @frames_and_back
// CHECK: kiln.math cos
// CHECK: kiln.gather {{.*}} -> tensor<?x5x80xf32>
// CHECK: kiln.gather {{.*}} -> tensor<?x3x160xf32>
// CHECK: kiln.reduce sum
func.func @frames_and_back(%x: tensor<?xf32>) -> tensor<?xf32> {
  %length = arith.constant 400 : index
  %step = arith.constant 160 : index
  %window = composite.cosine_window %length {coefficients = [0.5, -0.5], periodic = true} : (index) -> tensor<400xf32>
  %frames = composite.frames %length, %step, %x, %window
      : (index, index, tensor<?xf32>, tensor<400xf32>) -> tensor<?x400xf32>
  %y = composite.overlap_add %step, %frames : (index, tensor<?x400xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

func.func @bad_operands(%x: tensor<4xf32>, %y: tensor<5xf32>, %scalar: tensor<f32>) {
  %zero = arith.constant 0 : index
  %five = arith.constant 5 : index
  // expected-error @+1 {{dft: a transform's length must be positive, not 0}}
  %0 = composite.dft %zero, %x : (index, tensor<4xf32>) -> tensor<0x2xf32>
  // expected-error @+1 {{the real and imaginary parts have the sizes 4 and 5}}
  %1 = composite.dft %five, %x, %y : (index, tensor<4xf32>, tensor<5xf32>) -> tensor<5x2xf32>
  // expected-error @+1 {{a one-sided transform needs a real signal}}
  %2 = composite.dft %five, %x, %x {onesided = true} : (index, tensor<4xf32>, tensor<4xf32>) -> tensor<3x2xf32>
  // expected-error @+1 {{the signal needs at least one dimension}}
  %3 = composite.inverse_real_dft %five, %scalar : (index, tensor<f32>) -> tensor<5xf32>
  // expected-error @+1 {{a frame has 5 samples, but the signal has only 4}}
  %4 = composite.frames %five, %five, %x : (index, index, tensor<4xf32>) -> tensor<0x5xf32>
  // expected-error @+1 {{the frames need at least two dimensions}}
  %5 = composite.overlap_add %five, %x : (index, tensor<4xf32>) -> tensor<4xf32>
  return
}
