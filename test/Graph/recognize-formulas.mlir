// RUN: kiln-opt %s --kiln-recognize | FileCheck %s --implicit-check-not=kiln.gelu --implicit-check-not=_norm --implicit-check-not=kiln.softmax
// RUN: kiln-opt %s --kiln-recognize --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s --check-prefix=LOC

// LOC: kiln.gelu {{.*}} loc(fused["scale", "erf", "shift", "gate", "halve"])
// CHECK-LABEL: @erf_form(
// CHECK-NEXT: %[[Y:.*]] = kiln.gelu %arg0 :
// CHECK-NEXT: return %[[Y]]
func.func @erf_form(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %root = kiln.constant dense<1.41421354> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %a = kiln.div %x, %root : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32> loc("scale")
  %e = kiln.erf %a : tensor<?x7xf32> loc("erf")
  %s = kiln.add %e, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32> loc("shift")
  %p = kiln.mul %x, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32> loc("gate")
  %y = kiln.mul %p, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32> loc("halve")
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @erf_form_distributed(
// CHECK-NEXT: %[[X:.*]] = kiln.mul %arg0, %arg0
// CHECK-NEXT: %[[Y:.*]] = kiln.gelu %[[X]] :
// CHECK-NEXT: return %[[Y]]
func.func @erf_form_distributed(%z: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %k = kiln.constant dense<0.707106769> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %x = kiln.mul %z, %z : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %a = kiln.mul %k, %x : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %e = kiln.erf %a : tensor<?x7xf32>
  %h = kiln.mul %x, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %p = kiln.mul %e, %h : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.add %h, %p : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @erf_form_f16(
// CHECK-NEXT: %[[Y:.*]] = kiln.gelu %arg0 :
// CHECK-NEXT: return %[[Y]]
func.func @erf_form_f16(%x: tensor<7xf16>) -> tensor<7xf16> {
  %root = kiln.constant dense<1.414> : tensor<f16>
  %one = kiln.constant dense<1.0> : tensor<f16>
  %half = kiln.constant dense<0.5> : tensor<f16>
  %a = kiln.div %x, %root : (tensor<7xf16>, tensor<f16>) -> tensor<7xf16>
  %e = kiln.erf %a : tensor<7xf16>
  %s = kiln.add %e, %one : (tensor<7xf16>, tensor<f16>) -> tensor<7xf16>
  %p = kiln.mul %x, %s : (tensor<7xf16>, tensor<7xf16>) -> tensor<7xf16>
  %y = kiln.mul %p, %half : (tensor<7xf16>, tensor<f16>) -> tensor<7xf16>
  return %y : tensor<7xf16>
}

// CHECK-LABEL: @tanh_form(
// CHECK-NEXT: %[[Y:.*]] = kiln.gelu %arg0 {approximate}
// CHECK-NEXT: return %[[Y]]
func.func @tanh_form(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %three = kiln.constant dense<3.0> : tensor<f32>
  %cubic = kiln.constant dense<0.044715> : tensor<f32>
  %slope = kiln.constant dense<0.7978845608> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %h = kiln.mul %half, %x : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %cube = kiln.pow %x, %three : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %a = kiln.mul %cubic, %cube : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %b = kiln.add %x, %a : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %u = kiln.mul %slope, %b : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %t = kiln.tanh %u : tensor<?x7xf32>
  %s = kiln.add %one, %t : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %h, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @tanh_form_factored(
// CHECK-NEXT: %[[Y:.*]] = kiln.gelu %arg0 {approximate}
// CHECK-NEXT: return %[[Y]]
func.func @tanh_form_factored(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %cubic = kiln.constant dense<0.044715> : tensor<f32>
  %slope = kiln.constant dense<0.7978845608> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %a = kiln.mul %x, %cubic : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %b = kiln.mul %a, %x : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %f = kiln.add %one, %b : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %g = kiln.mul %x, %slope : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %u = kiln.mul %g, %f : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %t = kiln.tanh %u : tensor<?x7xf32>
  %s = kiln.add %t, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %cdf = kiln.mul %s, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %y = kiln.mul %x, %cdf : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @rough_root(
// CHECK: kiln.erf
func.func @rough_root(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %root = kiln.constant dense<1.4142> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %a = kiln.div %x, %root : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %e = kiln.erf %a : tensor<?x7xf32>
  %s = kiln.add %e, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %p = kiln.mul %x, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %p, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @rough_cubic(
// CHECK: kiln.tanh
func.func @rough_cubic(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %three = kiln.constant dense<3.0> : tensor<f32>
  %cubic = kiln.constant dense<0.0447> : tensor<f32>
  %slope = kiln.constant dense<0.7978845608> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %h = kiln.mul %half, %x : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %cube = kiln.pow %x, %three : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %a = kiln.mul %cubic, %cube : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %b = kiln.add %x, %a : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %u = kiln.mul %slope, %b : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %t = kiln.tanh %u : tensor<?x7xf32>
  %s = kiln.add %one, %t : (tensor<f32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %h, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @not_a_half(
// CHECK: kiln.erf
func.func @not_a_half(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %root = kiln.constant dense<1.41421354> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.50001> : tensor<f32>
  %a = kiln.div %x, %root : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %e = kiln.erf %a : tensor<?x7xf32>
  %s = kiln.add %e, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %p = kiln.mul %x, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %p, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @gate_of_another_tensor(
// CHECK: kiln.erf
func.func @gate_of_another_tensor(%x: tensor<?x7xf32>, %z: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %root = kiln.constant dense<1.41421354> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %a = kiln.div %x, %root : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %e = kiln.erf %a : tensor<?x7xf32>
  %s = kiln.add %e, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %p = kiln.mul %z, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %p, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @erf_is_returned(
// CHECK: kiln.erf
func.func @erf_is_returned(%x: tensor<?x7xf32>) -> (tensor<?x7xf32>, tensor<?x7xf32>) {
  %root = kiln.constant dense<1.41421354> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<f32>
  %a = kiln.div %x, %root : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %e = kiln.erf %a : tensor<?x7xf32>
  %s = kiln.add %e, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %p = kiln.mul %x, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %p, %half : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  return %y, %e : tensor<?x7xf32>, tensor<?x7xf32>
}

// CHECK-LABEL: @constant_broadcasts(
// CHECK: kiln.erf
func.func @constant_broadcasts(%x: tensor<?x7xf32>) -> tensor<2x?x7xf32> {
  %root = kiln.constant dense<1.41421354> : tensor<f32>
  %one = kiln.constant dense<1.0> : tensor<f32>
  %half = kiln.constant dense<0.5> : tensor<2x1x7xf32>
  %a = kiln.div %x, %root : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %e = kiln.erf %a : tensor<?x7xf32>
  %s = kiln.add %e, %one : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %p = kiln.mul %x, %s : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %y = kiln.mul %p, %half : (tensor<?x7xf32>, tensor<2x1x7xf32>) -> tensor<2x?x7xf32>
  return %y : tensor<2x?x7xf32>
}

// CHECK-LABEL: @centered(
// CHECK-NEXT: %[[Y:.*]] = kiln.layer_norm %arg0 axes [1] epsilon 2.500000e-01
// CHECK-NEXT: return %[[Y]]
func.func @centered(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %two = kiln.constant dense<2.0> : tensor<f32>
  %eps = kiln.constant dense<0.25> : tensor<f32>
  %m = kiln.reduce mean %x axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  %sq = kiln.pow %d, %two : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %var = kiln.reduce mean %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %s = kiln.add %var, %eps : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %r = kiln.sqrt %s : tensor<?x1xf32>
  %y = kiln.div %d, %r : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @scaled_sum(
// CHECK-NEXT: %[[Y:.*]] = kiln.rms_norm %arg0 axes [1] epsilon 2.500000e-01
// CHECK-NEXT: return %[[Y]]
func.func @scaled_sum(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %n = kiln.constant dense<0.142857149> : tensor<f32>
  %eps = kiln.constant dense<0.25> : tensor<f32>
  %power = kiln.constant dense<-0.5> : tensor<f32>
  %sq = kiln.mul %x, %x : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %sum = kiln.reduce sum %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %m = kiln.mul %n, %sum : (tensor<f32>, tensor<?x1xf32>) -> tensor<?x1xf32>
  %s = kiln.add %eps, %m : (tensor<f32>, tensor<?x1xf32>) -> tensor<?x1xf32>
  %r = kiln.pow %s, %power : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %y = kiln.mul %r, %x : (tensor<?x1xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @weight_inside_product(
// CHECK-NEXT: %[[N:.*]] = kiln.rms_norm %arg0 axes [0, 1] epsilon 0.0
// CHECK-NEXT: %[[Y:.*]] = kiln.mul %[[N]], %arg1
// CHECK-NEXT: return %[[Y]]
func.func @weight_inside_product(%x: tensor<?x7xf32>, %w: tensor<7xf32>) -> tensor<?x7xf32> {
  %one = kiln.constant dense<1.0> : tensor<f32>
  %sq = kiln.mul %x, %x : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %m = kiln.reduce mean %sq axes [0, 1] : (tensor<?x7xf32>) -> tensor<1x1xf32>
  %r = kiln.sqrt %m : tensor<1x1xf32>
  %inv = kiln.div %one, %r : (tensor<f32>, tensor<1x1xf32>) -> tensor<1x1xf32>
  %g = kiln.mul %w, %inv : (tensor<7xf32>, tensor<1x1xf32>) -> tensor<1x7xf32>
  %y = kiln.mul %g, %x : (tensor<1x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @centered_on_another_axis(
// CHECK: %[[D:.*]] = kiln.sub
// CHECK-NEXT: %[[Y:.*]] = kiln.rms_norm %[[D]] axes [1]
// CHECK-NEXT: return %[[Y]]
func.func @centered_on_another_axis(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %two = kiln.constant dense<2.0> : tensor<f32>
  %eps = kiln.constant dense<0.25> : tensor<f32>
  %m = kiln.reduce mean %x axes [0] : (tensor<?x7xf32>) -> tensor<1x7xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<1x7xf32>) -> tensor<?x7xf32>
  %sq = kiln.pow %d, %two : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %var = kiln.reduce mean %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %s = kiln.add %var, %eps : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %r = kiln.sqrt %s : tensor<?x1xf32>
  %y = kiln.div %d, %r : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @unbiased(
// CHECK: kiln.pow
func.func @unbiased(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %n = kiln.constant dense<0.166666672> : tensor<f32>
  %eps = kiln.constant dense<0.25> : tensor<f32>
  %power = kiln.constant dense<-0.5> : tensor<f32>
  %sq = kiln.mul %x, %x : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %sum = kiln.reduce sum %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %m = kiln.mul %n, %sum : (tensor<f32>, tensor<?x1xf32>) -> tensor<?x1xf32>
  %s = kiln.add %eps, %m : (tensor<f32>, tensor<?x1xf32>) -> tensor<?x1xf32>
  %r = kiln.pow %s, %power : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %y = kiln.mul %r, %x : (tensor<?x1xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @variance_is_returned(
// CHECK: kiln.sqrt
func.func @variance_is_returned(%x: tensor<?x7xf32>) -> (tensor<?x7xf32>, tensor<?x1xf32>) {
  %two = kiln.constant dense<2.0> : tensor<f32>
  %eps = kiln.constant dense<0.25> : tensor<f32>
  %m = kiln.reduce mean %x axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  %sq = kiln.pow %d, %two : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %var = kiln.reduce mean %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %s = kiln.add %var, %eps : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %r = kiln.sqrt %s : tensor<?x1xf32>
  %y = kiln.div %d, %r : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y, %var : tensor<?x7xf32>, tensor<?x1xf32>
}

// CHECK-LABEL: @divides_uncentered(
// CHECK: kiln.sqrt
func.func @divides_uncentered(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %two = kiln.constant dense<2.0> : tensor<f32>
  %eps = kiln.constant dense<0.25> : tensor<f32>
  %m = kiln.reduce mean %x axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  %sq = kiln.pow %d, %two : (tensor<?x7xf32>, tensor<f32>) -> tensor<?x7xf32>
  %var = kiln.reduce mean %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %s = kiln.add %var, %eps : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %r = kiln.sqrt %s : tensor<?x1xf32>
  %y = kiln.div %x, %r : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @difference_of_means(
// CHECK: kiln.sqrt
func.func @difference_of_means(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %m = kiln.reduce mean %x axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  %sq = kiln.mul %x, %x : (tensor<?x7xf32>, tensor<?x7xf32>) -> tensor<?x7xf32>
  %msq = kiln.reduce mean %sq axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %sqm = kiln.mul %m, %m : (tensor<?x1xf32>, tensor<?x1xf32>) -> tensor<?x1xf32>
  %var = kiln.sub %msq, %sqm : (tensor<?x1xf32>, tensor<?x1xf32>) -> tensor<?x1xf32>
  %r = kiln.sqrt %var : tensor<?x1xf32>
  %y = kiln.div %d, %r : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @shifted_exponentials(
// CHECK-NEXT: %[[Y:.*]] = kiln.softmax %arg0 axis 0
// CHECK-NEXT: return %[[Y]]
func.func @shifted_exponentials(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %m = kiln.reduce max %x axes [0] : (tensor<?x7xf32>) -> tensor<1x7xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<1x7xf32>) -> tensor<?x7xf32>
  %e = kiln.exp %d : tensor<?x7xf32>
  %s = kiln.reduce sum %e axes [0] : (tensor<?x7xf32>) -> tensor<1x7xf32>
  %y = kiln.div %e, %s : (tensor<?x7xf32>, tensor<1x7xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @sum_on_another_axis(
// CHECK: kiln.exp
func.func @sum_on_another_axis(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %m = kiln.reduce max %x axes [0] : (tensor<?x7xf32>) -> tensor<1x7xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<1x7xf32>) -> tensor<?x7xf32>
  %e = kiln.exp %d : tensor<?x7xf32>
  %s = kiln.reduce sum %e axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %y = kiln.div %e, %s : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: @exponentials_are_returned(
// CHECK: kiln.exp
func.func @exponentials_are_returned(%x: tensor<?x7xf32>) -> (tensor<?x7xf32>, tensor<?x7xf32>) {
  %m = kiln.reduce max %x axes [0] : (tensor<?x7xf32>) -> tensor<1x7xf32>
  %d = kiln.sub %x, %m : (tensor<?x7xf32>, tensor<1x7xf32>) -> tensor<?x7xf32>
  %e = kiln.exp %d : tensor<?x7xf32>
  %s = kiln.reduce sum %e axes [0] : (tensor<?x7xf32>) -> tensor<1x7xf32>
  %y = kiln.div %e, %s : (tensor<?x7xf32>, tensor<1x7xf32>) -> tensor<?x7xf32>
  return %y, %e : tensor<?x7xf32>, tensor<?x7xf32>
}

// CHECK-LABEL: @no_maximum(
// CHECK: kiln.exp
func.func @no_maximum(%x: tensor<?x7xf32>) -> tensor<?x7xf32> {
  %e = kiln.exp %x : tensor<?x7xf32>
  %s = kiln.reduce sum %e axes [1] : (tensor<?x7xf32>) -> tensor<?x1xf32>
  %y = kiln.div %e, %s : (tensor<?x7xf32>, tensor<?x1xf32>) -> tensor<?x7xf32>
  return %y : tensor<?x7xf32>
}
