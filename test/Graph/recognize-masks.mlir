// RUN: kiln-opt %s --kiln-recognize | FileCheck %s

// CHECK-LABEL: @constant_triangle(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 1.000000e+00 causal {added_mask = {{.*}} : f64} :
// CHECK-NEXT: return %[[Y]]
func.func @constant_triangle(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<[[0.0, 0xFF800000, 0xFF800000], [0.0, 0.0, 0xFF800000]]> : tensor<2x3xf32>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xf32>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @finite_triangle(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 1.000000e+00 causal {added_mask = {{.*}} : f64} :
// CHECK-NEXT: return %[[Y]]
func.func @finite_triangle(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<[[0.0, -3.40282347e+38, -3.40282347e+38], [0.0, 0.0, -3.40282347e+38]]> : tensor<2x3xf32>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xf32>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @triangle_and_padding(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %arg3 scale 1.000000e+00 causal {added_mask = {{.*}} : f64} :
// CHECK-NEXT: return %[[Y]]
func.func @triangle_and_padding(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>, %pad: tensor<3xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<[[0.0, 0xFF800000, 0xFF800000], [0.0, 0.0, 0xFF800000]]> : tensor<2x3xf32>
  %both = kiln.add %pad, %m : (tensor<3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %y = kiln.attention %q, %k, %v mask %both scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xf32>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @positions(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 1.000000e+00 causal {added_mask = {{.*}} : f64} :
// CHECK-NEXT: return %[[Y]]
func.func @positions(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}) -> tensor<?x3x?x4xf32> {
  %zero = kiln.constant dense<0.0> : tensor<f32>
  %fill = kiln.constant dense<0xFF800000> : tensor<f32>
  %axis2 = arith.constant 2 : index
  %n = tensor.dim %q, %axis2 : tensor<?x3x?x7xf32>
  %i = kiln.iota [%n, 1] : tensor<?x1xi64>
  %j = kiln.iota [%n] : tensor<?xi64>
  %later = kiln.compare gt %j, %i : (tensor<?xi64>, tensor<?x1xi64>) -> tensor<?x?xi1>
  %m = kiln.select %later, %fill, %zero : (tensor<?x?xi1>, tensor<f32>, tensor<f32>) -> tensor<?x?xf32>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<?x3x?x7xf32>, tensor<?x3x?x7xf32>, tensor<?x3x?x4xf32>, tensor<?x?xf32>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @positions_and_padding(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 mask %arg3 scale 1.000000e+00 causal :
// CHECK-NEXT: return %[[Y]]
func.func @positions_and_padding(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}, %pad: tensor<?xi1> {kiln.dims = ["n"]}) -> tensor<?x3x?x4xf32> {
  %axis2 = arith.constant 2 : index
  %n = tensor.dim %q, %axis2 : tensor<?x3x?x7xf32>
  %i = kiln.iota [%n, 1] : tensor<?x1xi64>
  %j = kiln.iota [%n] : tensor<?xi64>
  %see = kiln.compare le %j, %i : (tensor<?xi64>, tensor<?x1xi64>) -> tensor<?x?xi1>
  %m = kiln.bitwise and %see, %pad : (tensor<?x?xi1>, tensor<?xi1>) -> tensor<?x?xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<?x3x?x7xf32>, tensor<?x3x?x7xf32>, tensor<?x3x?x4xf32>, tensor<?x?xi1>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @corner_of_table(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 1.000000e+00 causal :
// CHECK-NEXT: return %[[Y]]
func.func @corner_of_table(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}) -> tensor<?x3x?x4xf32> {
  %table = kiln.constant dense<[[true, false, false], [true, true, false], [true, true, true]]> : tensor<3x3xi1>
  %axis2 = arith.constant 2 : index
  %n = tensor.dim %q, %axis2 : tensor<?x3x?x7xf32>
  %m = kiln.slice %table offsets [0, 0] sizes [%n, %n] strides [1, 1] : tensor<3x3xi1> -> tensor<?x?xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<?x3x?x7xf32>, tensor<?x3x?x7xf32>, tensor<?x3x?x4xf32>, tensor<?x?xi1>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @zeros(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 1.000000e+00 :
// CHECK-NEXT: return %[[Y]]
func.func @zeros(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<0.0> : tensor<2x3xf32>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xf32>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @all_visible(
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %arg1, %arg2 scale 1.000000e+00 :
// CHECK-NEXT: return %[[Y]]
func.func @all_visible(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}) -> tensor<?x3x?x4xf32> {
  %yes = kiln.constant dense<true> : tensor<i1>
  %axis2 = arith.constant 2 : index
  %n = tensor.dim %q, %axis2 : tensor<?x3x?x7xf32>
  %m = kiln.broadcast %yes to [%n, %n] : tensor<i1> -> tensor<?x?xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<?x3x?x7xf32>, tensor<?x3x?x7xf32>, tensor<?x3x?x4xf32>, tensor<?x?xi1>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @mild_triangle(
// CHECK: kiln.attention %arg0, %arg1, %arg2 mask %{{.*}} scale 1.000000e+00 :
func.func @mild_triangle(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<[[0.0, -100.0, -100.0], [0.0, 0.0, -100.0]]> : tensor<2x3xf32>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xf32>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @finite_triangle_and_padding(
// CHECK: kiln.attention %arg0, %arg1, %arg2 mask %{{.*}} scale 1.000000e+00 :
func.func @finite_triangle_and_padding(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>, %pad: tensor<3xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<[[0.0, -3.40282347e+38, -3.40282347e+38], [0.0, 0.0, -3.40282347e+38]]> : tensor<2x3xf32>
  %both = kiln.add %pad, %m : (tensor<3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %y = kiln.attention %q, %k, %v mask %both scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xf32>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @triangle_from_the_last_key(
// CHECK: kiln.attention %arg0, %arg1, %arg2 mask %{{.*}} scale 1.000000e+00 :
func.func @triangle_from_the_last_key(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %table = kiln.constant dense<[[true, false, false], [true, true, false], [true, true, true]]> : tensor<3x3xi1>
  %m = kiln.slice %table offsets [1, 0] sizes [2, 3] strides [1, 1] : tensor<3x3xi1> -> tensor<2x3xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<2x3xi1>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @first_key_only(
// CHECK: kiln.attention %arg0, %arg1, %arg2 mask %{{.*}} scale 1.000000e+00 :
func.func @first_key_only(%q: tensor<1x2x2x7xf32>, %k: tensor<1x2x3x7xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x2x4xf32> {
  %m = kiln.constant dense<[[true, false, false]]> : tensor<1x3xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<1x2x2x7xf32>, tensor<1x2x3x7xf32>, tensor<1x2x3x4xf32>, tensor<1x3xi1>) -> tensor<1x2x2x4xf32>
  return %y : tensor<1x2x2x4xf32>
}

// CHECK-LABEL: @diagonal_is_hidden(
// CHECK: kiln.attention %arg0, %arg1, %arg2 mask %{{.*}} scale 1.000000e+00 :
func.func @diagonal_is_hidden(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}) -> tensor<?x3x?x4xf32> {
  %axis2 = arith.constant 2 : index
  %n = tensor.dim %q, %axis2 : tensor<?x3x?x7xf32>
  %i = kiln.iota [%n, 1] : tensor<?x1xi64>
  %j = kiln.iota [%n] : tensor<?xi64>
  %m = kiln.compare lt %j, %i : (tensor<?xi64>, tensor<?x1xi64>) -> tensor<?x?xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<?x3x?x7xf32>, tensor<?x3x?x7xf32>, tensor<?x3x?x4xf32>, tensor<?x?xi1>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @earlier_keys_are_hidden(
// CHECK: kiln.attention %arg0, %arg1, %arg2 mask %{{.*}} scale 1.000000e+00 :
func.func @earlier_keys_are_hidden(%q: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %k: tensor<?x3x?x7xf32> {kiln.dims = ["b", "", "n", ""]}, %v: tensor<?x3x?x4xf32> {kiln.dims = ["b", "", "n", ""]}) -> tensor<?x3x?x4xf32> {
  %axis2 = arith.constant 2 : index
  %n = tensor.dim %q, %axis2 : tensor<?x3x?x7xf32>
  %i = kiln.iota [%n, 1] : tensor<?x1xi64>
  %j = kiln.iota [%n] : tensor<?xi64>
  %m = kiln.compare ge %j, %i : (tensor<?xi64>, tensor<?x1xi64>) -> tensor<?x?xi1>
  %y = kiln.attention %q, %k, %v mask %m scale 1.0 : (tensor<?x3x?x7xf32>, tensor<?x3x?x7xf32>, tensor<?x3x?x4xf32>, tensor<?x?xi1>) -> tensor<?x3x?x4xf32>
  return %y : tensor<?x3x?x4xf32>
}

// CHECK-LABEL: @repeated_heads(
// CHECK-NEXT: %[[K:.*]] = kiln.reshape %arg1 to [2, 2, 3, 7]
// CHECK-NEXT: %[[V:.*]] = kiln.reshape %arg2 to [2, 2, 3, 7]
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %[[K]], %[[V]]
// CHECK-NEXT: return %[[Y]]
func.func @repeated_heads(%q: tensor<2x6x5x7xf32>, %k: tensor<2x2x1x3x7xf32>, %v: tensor<2x2x1x3x7xf32>) -> tensor<2x6x5x7xf32> {
  %kb = kiln.broadcast %k to [2, 2, 3, 3, 7] : tensor<2x2x1x3x7xf32> -> tensor<2x2x3x3x7xf32>
  %vb = kiln.broadcast %v to [2, 2, 3, 3, 7] : tensor<2x2x1x3x7xf32> -> tensor<2x2x3x3x7xf32>
  %kr = kiln.reshape %kb to [2, 6, 3, 7] : tensor<2x2x3x3x7xf32> -> tensor<2x6x3x7xf32>
  %vr = kiln.reshape %vb to [2, 6, 3, 7] : tensor<2x2x3x3x7xf32> -> tensor<2x6x3x7xf32>
  %y = kiln.attention %q, %kr, %vr scale 1.0 : (tensor<2x6x5x7xf32>, tensor<2x6x3x7xf32>, tensor<2x6x3x7xf32>) -> tensor<2x6x5x7xf32>
  return %y : tensor<2x6x5x7xf32>
}

// Heads 0, 1, 0, 1, 0, 1 are not runs.
// CHECK-LABEL: @tiled_heads(
// CHECK: kiln.attention {{.*}} (tensor<2x6x5x7xf32>, tensor<2x6x3x7xf32>, tensor<2x6x3x7xf32>)
func.func @tiled_heads(%q: tensor<2x6x5x7xf32>, %k: tensor<2x1x2x3x7xf32>, %v: tensor<2x1x2x3x7xf32>) -> tensor<2x6x5x7xf32> {
  %kb = kiln.broadcast %k to [2, 3, 2, 3, 7] : tensor<2x1x2x3x7xf32> -> tensor<2x3x2x3x7xf32>
  %vb = kiln.broadcast %v to [2, 3, 2, 3, 7] : tensor<2x1x2x3x7xf32> -> tensor<2x3x2x3x7xf32>
  %kr = kiln.reshape %kb to [2, 6, 3, 7] : tensor<2x3x2x3x7xf32> -> tensor<2x6x3x7xf32>
  %vr = kiln.reshape %vb to [2, 6, 3, 7] : tensor<2x3x2x3x7xf32> -> tensor<2x6x3x7xf32>
  %y = kiln.attention %q, %kr, %vr scale 1.0 : (tensor<2x6x5x7xf32>, tensor<2x6x3x7xf32>, tensor<2x6x3x7xf32>) -> tensor<2x6x5x7xf32>
  return %y : tensor<2x6x5x7xf32>
}

// CHECK-LABEL: @only_key_is_repeated(
// CHECK: %[[K:.*]] = kiln.broadcast %arg1
// CHECK-NEXT: %[[Y:.*]] = kiln.attention %arg0, %[[K]], %arg2
// CHECK-NEXT: return %[[Y]]
func.func @only_key_is_repeated(%q: tensor<2x6x5x7xf32>, %k: tensor<2x1x3x7xf32>, %v: tensor<2x6x3x7xf32>) -> tensor<2x6x5x7xf32> {
  %kb = kiln.broadcast %k to [2, 6, 3, 7] : tensor<2x1x3x7xf32> -> tensor<2x6x3x7xf32>
  %y = kiln.attention %q, %kb, %v scale 1.0 : (tensor<2x6x5x7xf32>, tensor<2x6x3x7xf32>, tensor<2x6x3x7xf32>) -> tensor<2x6x5x7xf32>
  return %y : tensor<2x6x5x7xf32>
}
