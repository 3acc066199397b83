// RUN: kiln-opt %s --kiln-recognize | FileCheck %s --implicit-check-not=kiln.attention
// RUN: kiln-opt %s --kiln-recognize --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s --check-prefix=LOC

// LOC: kiln.attention {{.*}} loc(fused["flip", "scores", "scale", "softmax", "mix"])
// CHECK-LABEL: @scaled_scores(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 2.500000e-01 :
// CHECK-NEXT: return %[[Y]]
func.func @scaled_scores(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %root = kiln.constant dense<4.0> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32> loc("flip")
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32> loc("scores")
  %t = kiln.div %s, %root : (tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32> loc("scale")
  %p = kiln.softmax %t axis 3 : tensor<2x3x5x6xf32> loc("softmax")
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> loc("mix")
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @scaled_operands_and_nan_guard(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %arg3 scale 2.500000e-01 zero_rows nan :
// CHECK-NEXT: return %[[Y]]
func.func @scaled_operands_and_nan_guard(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}, %m: tensor<?x1x1x?xf32> {kiln.dims = ["b", "", "", "n"]}) -> tensor<?x3x?x4xf32> {
  %half = kiln.constant dense<0.5> : tensor<f32>
  %zero = kiln.constant dense<0.0> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<?x3x?x7xf32>) -> tensor<?x3x7x?xf32>
  %a = kiln.mul %half, %q : (tensor<f32>, tensor<?x3x?x7xf32>) -> tensor<?x3x?x7xf32>
  %b = kiln.mul %kt, %half : (tensor<?x3x7x?xf32>, tensor<f32>) -> tensor<?x3x7x?xf32>
  %s = kiln.matmul %a, %b : (tensor<?x3x?x7xf32>, tensor<?x3x7x?xf32>) -> tensor<?x3x?x?xf32>
  %t = kiln.add %m, %s : (tensor<?x1x1x?xf32>, tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xf32>
  %p = kiln.softmax %t axis 3 : tensor<?x3x?x?xf32>
  %bad = kiln.compare ne %p, %p : (tensor<?x3x?x?xf32>, tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xi1>
  %safe = kiln.select %bad, %zero, %p : (tensor<?x3x?x?xi1>, tensor<f32>, tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xf32>
  %y = kiln.matmul %safe, %v : (tensor<?x3x?x?xf32>, tensor<?x3x?x4xf32>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @scale_at_run_time(
// CHECK-NEXT: %[[Q:.*]] = kiln.div %arg0, %arg3
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %[[Q]], %arg1, %arg2 scale 1.0
// CHECK-NEXT: return %[[Y]]
func.func @scale_at_run_time(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %t: tensor<1xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %u = kiln.div %s, %t : (tensor<2x3x5x6xf32>, tensor<1xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %u axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @key_with_heads_inside(
// CHECK-NEXT: %[[K:.*]] = kiln.transpose %arg1 [0, 2, 1, 3]
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %[[K]], %arg2
// CHECK-NEXT: return %[[Y]]
func.func @key_with_heads_inside(%q: tensor<2x3x5x7xf32>, %k: tensor<2x6x3x7xf32>, %v: tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 2, 3, 1] : (tensor<2x6x3x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @key_transposed_between_reshapes(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 
// CHECK-NEXT: return %[[Y]]
func.func @key_transposed_between_reshapes(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %flat = kiln.reshape %k to [6, 6, 7] : tensor<2x3x6x7xf32> -> tensor<6x6x7xf32>
  %t = kiln.transpose %flat [0, 2, 1] : (tensor<6x6x7xf32>) -> tensor<6x7x6xf32>
  %kt = kiln.reshape %t to [2, 3, 7, 6] : tensor<6x7x6xf32> -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @masks_before_and_after_scale(
// CHECK: %[[A:.*]] = kiln.mul %arg3
// CHECK-NEXT: %[[M:.*]] = kiln.add %[[A]], %arg4
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %[[M]] scale 5.000000e-01 :
// CHECK-NEXT: return %[[Y]]
func.func @masks_before_and_after_scale(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %a: tensor<5x6xf32>, %b: tensor<2x1x1x6xf32>) -> tensor<2x3x5x4xf32> {
  %half = kiln.constant dense<0.5> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.add %s, %a : (tensor<2x3x5x6xf32>, tensor<5x6xf32>) -> tensor<2x3x5x6xf32>
  %u = kiln.mul %t, %half : (tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32>
  %w = kiln.add %u, %b : (tensor<2x3x5x6xf32>, tensor<2x1x1x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %w axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @select_infinity(
// CHECK: %[[M:.*]] = kiln.bitwise xor %arg3
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %[[M]]
// CHECK-NEXT: return %[[Y]]
func.func @select_infinity(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %hide: tensor<5x6xi1>) -> tensor<2x3x5x4xf32> {
  %fill = kiln.constant dense<0xFF800000> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.select %hide, %fill, %s : (tensor<5x6xi1>, tensor<f32>, tensor<2x3x5x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %t axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// A row without visible keys is the mean of the values.
// CHECK-LABEL: @select_lowest(
// CHECK: %[[A:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %arg3
// CHECK: %[[MEAN:.*]] = kiln.reduce mean %arg2 axes [2]
// CHECK-NEXT: kiln.select %{{.*}}, %[[A]], %[[MEAN]]
func.func @select_lowest(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %see: tensor<5x6xi1>) -> tensor<2x3x5x4xf32> {
  %fill = kiln.constant dense<-3.40282347e+38> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.select %see, %s, %fill : (tensor<5x6xi1>, tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %t axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @select_causal(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %arg3 scale 1.000000e+00 causal :
// CHECK-NEXT: return %[[Y]]
func.func @select_causal(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %m: tensor<5x6xf32>) -> tensor<2x3x5x4xf32> {
  %fill = kiln.constant dense<0xFF800000> : tensor<f32>
  %i = kiln.iota [5, 1] : tensor<5x1xi64>
  %j = kiln.iota [6] : tensor<6xi64>
  %see = kiln.compare ge %i, %j : (tensor<5x1xi64>, tensor<6xi64>) -> tensor<5x6xi1>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.select %see, %s, %fill : (tensor<5x6xi1>, tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32>
  %u = kiln.add %t, %m : (tensor<2x3x5x6xf32>, tensor<5x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %u axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @flat_heads(
// CHECK: %[[A:.*]] = kiln.attention {{.*}} mask %arg3 {{.*}} -> tensor<2x3x5x4xf32>
// CHECK-NEXT: %[[Y:.*]] = kiln.reshape %[[A]] to [6, 5, 4]
// CHECK-NEXT: return %[[Y]]
func.func @flat_heads(%q: tensor<6x5x7xf32>, %k: tensor<6x6x7xf32>, %v: tensor<6x6x4xf32>, %m: tensor<2x1x1x6xf32>) -> tensor<6x5x4xf32> {
  %kt = kiln.transpose %k [0, 2, 1] : (tensor<6x6x7xf32>) -> tensor<6x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<6x5x7xf32>, tensor<6x7x6xf32>) -> tensor<6x5x6xf32>
  %t = kiln.reshape %s to [2, 3, 5, 6] : tensor<6x5x6xf32> -> tensor<2x3x5x6xf32>
  %u = kiln.add %t, %m : (tensor<2x3x5x6xf32>, tensor<2x1x1x6xf32>) -> tensor<2x3x5x6xf32>
  %w = kiln.reshape %u to [6, 5, 6] : tensor<2x3x5x6xf32> -> tensor<6x5x6xf32>
  %p = kiln.softmax %w axis 2 : tensor<6x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<6x5x6xf32>, tensor<6x6x4xf32>) -> tensor<6x5x4xf32>
  return %y : tensor<6x5x4xf32>
}

// CHECK-LABEL: @matrices(
// CHECK: kiln.transpose %arg1 [1, 0]
// CHECK: kiln.attention {{.*}} (tensor<1x1x5x7xf32>, tensor<1x1x6x7xf32>, tensor<1x1x6x4xf32>)
func.func @matrices(%q: tensor<5x7xf32>, %kt: tensor<7x6xf32>, %v: tensor<6x4xf32>) -> tensor<5x4xf32> {
  %s = kiln.matmul %q, %kt : (tensor<5x7xf32>, tensor<7x6xf32>) -> tensor<5x6xf32>
  %p = kiln.softmax %s axis 1 : tensor<5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<5x6xf32>, tensor<6x4xf32>) -> tensor<5x4xf32>
  return %y : tensor<5x4xf32>
}

// CHECK-LABEL: @shared_query_and_key_head(
// CHECK-NEXT: %[[Q:.*]] = kiln.broadcast %arg0 to [2, 3, 5, 7]
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %[[Q]], %arg1, %arg2
// CHECK-NEXT: return %[[Y]]
func.func @shared_query_and_key_head(%q: tensor<1x3x5x7xf32>, %k: tensor<2x1x6x7xf32>, %v: tensor<2x1x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x1x6x7xf32>) -> tensor<2x1x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<1x3x5x7xf32>, tensor<2x1x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x1x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @softmax_in_f32(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 
// CHECK-NEXT: return %[[Y]]
func.func @softmax_in_f32(%q: tensor<2x3x5x7xf16>, %k: tensor<2x3x6x7xf16>, %v: tensor<2x3x6x4xf16>) -> tensor<2x3x5x4xf16> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf16>) -> tensor<2x3x7x6xf16>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf16>, tensor<2x3x7x6xf16>) -> tensor<2x3x5x6xf16>
  %wide = kiln.cast %s to f32 : (tensor<2x3x5x6xf16>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %wide axis 3 : tensor<2x3x5x6xf32>
  %narrow = kiln.cast %p to f16 : (tensor<2x3x5x6xf32>) -> tensor<2x3x5x6xf16>
  %y = kiln.matmul %narrow, %v : (tensor<2x3x5x6xf16>, tensor<2x3x6x4xf16>) -> tensor<2x3x5x4xf16>
  return %y : tensor<2x3x5x4xf16>
}

// CHECK-LABEL: @scores_are_returned(
// CHECK: kiln.softmax
func.func @scores_are_returned(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> (tensor<2x3x5x4xf32>, tensor<2x3x5x6xf32>) {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y, %s : tensor<2x3x5x4xf32>, tensor<2x3x5x6xf32>
}

// CHECK-LABEL: @probabilities_are_returned(
// CHECK: kiln.softmax
func.func @probabilities_are_returned(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> (tensor<2x3x5x4xf32>, tensor<2x3x5x6xf32>) {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y, %p : tensor<2x3x5x4xf32>, tensor<2x3x5x6xf32>
}

// CHECK-LABEL: @softmax_over_queries(
// CHECK: kiln.softmax
func.func @softmax_over_queries(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 2 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @probabilities_on_the_right(
// CHECK: kiln.softmax
func.func @probabilities_on_the_right(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x4x5xf32>) -> tensor<2x3x4x6xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %v, %p : (tensor<2x3x4x5xf32>, tensor<2x3x5x6xf32>) -> tensor<2x3x4x6xf32>
  return %y : tensor<2x3x4x6xf32>
}

// CHECK-LABEL: @guard_is_not_zero(
// CHECK: kiln.softmax
func.func @guard_is_not_zero(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %one = kiln.constant dense<1.0> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %s axis 3 : tensor<2x3x5x6xf32>
  %bad = kiln.compare ne %p, %p : (tensor<2x3x5x6xf32>, tensor<2x3x5x6xf32>) -> tensor<2x3x5x6xi1>
  %safe = kiln.select %bad, %one, %p : (tensor<2x3x5x6xi1>, tensor<f32>, tensor<2x3x5x6xf32>) -> tensor<2x3x5x6xf32>
  %y = kiln.matmul %safe, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @scale_per_key(
// CHECK: kiln.softmax
func.func @scale_per_key(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %w: tensor<6xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.mul %s, %w : (tensor<2x3x5x6xf32>, tensor<6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %t axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @mask_broadcasts_queries(
// CHECK: kiln.softmax
func.func @mask_broadcasts_queries(%q: tensor<2x3x1x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %m: tensor<5x6xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x1x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x1x6xf32>
  %t = kiln.add %s, %m : (tensor<2x3x1x6xf32>, tensor<5x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %t axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @reshape_mixes_rows(
// CHECK: kiln.softmax
func.func @reshape_mixes_rows(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32> {
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.reshape %s to [2, 3, 6, 5] : tensor<2x3x5x6xf32> -> tensor<2x3x6x5xf32>
  %u = kiln.reshape %t to [2, 3, 5, 6] : tensor<2x3x6x5xf32> -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %u axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @select_mild_score(
// CHECK: kiln.softmax
func.func @select_mild_score(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %see: tensor<5x6xi1>) -> tensor<2x3x5x4xf32> {
  %fill = kiln.constant dense<-100.0> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.select %see, %s, %fill : (tensor<5x6xi1>, tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %t axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// Later keys count in a row whose earlier ones the second mask hides.
// CHECK-LABEL: @select_lowest_then_add(
// CHECK: kiln.softmax
func.func @select_lowest_then_add(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %m: tensor<5x6xf32>) -> tensor<2x3x5x4xf32> {
  %fill = kiln.constant dense<-3.40282347e+38> : tensor<f32>
  %i = kiln.iota [5, 1] : tensor<5x1xi64>
  %j = kiln.iota [6] : tensor<6xi64>
  %see = kiln.compare ge %i, %j : (tensor<5x1xi64>, tensor<6xi64>) -> tensor<5x6xi1>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.select %see, %s, %fill : (tensor<5x6xi1>, tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32>
  %u = kiln.add %t, %m : (tensor<2x3x5x6xf32>, tensor<5x6xf32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %u axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @select_and_add(
// CHECK: kiln.softmax
func.func @select_and_add(%q: tensor<2x3x5x7xf32>, %k: tensor<2x3x6x7xf32>, %v: tensor<2x3x6x4xf32>, %see: tensor<5x6xi1>, %m: tensor<5x6xf32>) -> tensor<2x3x5x4xf32> {
  %fill = kiln.constant dense<0xFF800000> : tensor<f32>
  %kt = kiln.transpose %k [0, 1, 3, 2] : (tensor<2x3x6x7xf32>) -> tensor<2x3x7x6xf32>
  %s = kiln.matmul %q, %kt : (tensor<2x3x5x7xf32>, tensor<2x3x7x6xf32>) -> tensor<2x3x5x6xf32>
  %t = kiln.add %s, %m : (tensor<2x3x5x6xf32>, tensor<5x6xf32>) -> tensor<2x3x5x6xf32>
  %u = kiln.select %see, %t, %fill : (tensor<5x6xi1>, tensor<2x3x5x6xf32>, tensor<f32>) -> tensor<2x3x5x6xf32>
  %p = kiln.softmax %u axis 3 : tensor<2x3x5x6xf32>
  %y = kiln.matmul %p, %v : (tensor<2x3x5x6xf32>, tensor<2x3x6x4xf32>) -> tensor<2x3x5x4xf32>
  return %y : tensor<2x3x5x4xf32>
}
