// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

func.func private @scale(%x: tensor<?xf32>, %by: tensor<f32> {kiln.name = "by"}) -> tensor<?xf32>
    attributes {defines = "scale"} {
  %y = kiln.mul %x, %by : (tensor<?xf32>, tensor<f32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK-LABEL: @elementwise_at_any_rank
// CHECK: kiln.cast {{.*}} to f32
// CHECK: kiln.mul {{.*}} -> tensor<?x3x5xf32>
func.func @elementwise_at_any_rank(%x: tensor<?x3x5xf32>, %by: tensor<i64>) -> tensor<?x3x5xf32> {
  %y = composite.call "scale"(%x, %by) {names = ["x", "by"], keywords = 1, numbers = ["by"]}
      : (tensor<?x3x5xf32>, tensor<i64>) -> tensor<?x3x5xf32>
  return %y : tensor<?x3x5xf32>
}

// -----

func.func private @halves(%x: tensor<?x8xf16>) -> tensor<?x8xf16> attributes {defines = "flip"} {
  return %x : tensor<?x8xf16>
}
func.func private @floats(%x: tensor<?x8xf32>) -> tensor<8x?xf32> attributes {defines = "flip"} {
  %y = kiln.transpose %x [1, 0] : (tensor<?x8xf32>) -> tensor<8x?xf32>
  return %y : tensor<8x?xf32>
}

// CHECK-LABEL: @first_that_fits
// CHECK: kiln.assert {{.*}} "an argument has size {0} where its function takes {1}"
// CHECK: kiln.transpose
// CHECK: kiln.reshape {{.*}} to [8, 3]
func.func @first_that_fits(%x: tensor<3x?xf32>) -> tensor<8x3xf32> {
  %y = composite.call "flip"(%x) : (tensor<3x?xf32>) -> tensor<8x3xf32>
  return %y : tensor<8x3xf32>
}

// -----

func.func private @same(%x: tensor<4xf32>) -> tensor<4xf32> attributes {defines = "same"} {
  return %x : tensor<4xf32>
}

func.func @bad_calls(%x: tensor<4xf32>, %long: tensor<5xf32>) {
  // expected-error @+1 {{nothing defines 'other'}}
  %0 = composite.call "other"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  // expected-error @+1 {{@same takes tensor<4xf32> for 'input0', which is tensor<5xf32>}}
  %1 = composite.call "same"(%long) : (tensor<5xf32>) -> tensor<5xf32>
  // expected-error @+1 {{the function gives 1 results, not 2}}
  %2:2 = composite.call "same"(%x) : (tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>)
  // expected-error @+1 {{the result is tensor<4xf32>, not tensor<4xf16>}}
  %3 = composite.call "same"(%x) : (tensor<4xf32>) -> tensor<4xf16>
  // expected-error @+1 {{names and keywords must suit the number of inputs}}
  %4 = composite.call "same"(%x) {keywords = 2} : (tensor<4xf32>) -> tensor<4xf32>
  return
}
