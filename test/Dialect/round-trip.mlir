// Every op survives its own syntax, the generic one and bytecode.
// RUN: kiln-opt %s | kiln-opt | FileCheck %s
// RUN: kiln-opt %s --mlir-print-op-generic | kiln-opt | FileCheck %s
// RUN: kiln-opt %s --emit-bytecode | kiln-opt | FileCheck %s

!m = tensor<?x4xf32>
!i = tensor<4xi32>
!p = tensor<4xf32>
!q = tensor<1x4x4x4xf32>
!w = tensor<6x2x3x2xf32>

module @kernels {
  func.func private @copy(!m) -> !m
}

// CHECK: {kiln.dims = ["n", ""], kiln.name = "x"}
func.func @ops(%x: !m {kiln.name = "x", kiln.dims = ["n", ""]}, %i: !i, %n: index, %q: !q, %w: !w, %p: !p, %ok: i1) {
  // CHECK-NEXT: kiln.constant dense<5.000000e-01> : tensor<f32>
  %c = kiln.constant dense<5.0e-1> : tensor<f32>
  // CHECK-NEXT: kiln.neg %arg0 : tensor<?x4xf32>
  %neg = kiln.neg %x : !m
  // CHECK-NEXT: kiln.abs %arg1 : tensor<4xi32>
  %abs = kiln.abs %i : !i
  // CHECK-NEXT: kiln.relu %arg0
  %relu = kiln.relu %x : !m
  // CHECK-NEXT: kiln.exp %arg0
  %exp = kiln.exp %x : !m
  // CHECK-NEXT: kiln.log %arg0
  %log = kiln.log %x : !m
  // CHECK-NEXT: kiln.sqrt %arg0
  %sqrt = kiln.sqrt %x : !m
  // CHECK-NEXT: kiln.erf %arg0
  %erf = kiln.erf %x : !m
  // CHECK-NEXT: kiln.tanh %arg0
  %tanh = kiln.tanh %x : !m
  // CHECK-NEXT: kiln.sigmoid %arg0
  %sigmoid = kiln.sigmoid %x : !m
  // CHECK-NEXT: kiln.gelu %arg0 {approximate}
  %gelu = kiln.gelu %x {approximate} : !m
  // CHECK-NEXT: kiln.math log1p %arg0
  %math = kiln.math log1p %x : !m
  // CHECK-NEXT: kiln.add %arg0, %0 : (tensor<?x4xf32>, tensor<f32>) -> tensor<?x4xf32>
  %add = kiln.add %x, %c : (!m, tensor<f32>) -> !m
  // CHECK-NEXT: kiln.sub %arg0, %arg0
  %sub = kiln.sub %x, %x : (!m, !m) -> !m
  // CHECK-NEXT: kiln.mul %arg0, %arg0
  %mul = kiln.mul %x, %x : (!m, !m) -> !m
  // CHECK-NEXT: kiln.div %arg1, %arg1
  %div = kiln.div %i, %i : (!i, !i) -> !i
  // CHECK-NEXT: kiln.rem %arg1, %arg1
  %rem = kiln.rem %i, %i : (!i, !i) -> !i
  // CHECK-NEXT: kiln.pow %arg0, %arg0
  %pow = kiln.pow %x, %x : (!m, !m) -> !m
  // CHECK-NEXT: kiln.max %arg0, %arg0
  %max = kiln.max %x, %x : (!m, !m) -> !m
  // CHECK-NEXT: kiln.min %arg0, %arg0
  %min = kiln.min %x, %x : (!m, !m) -> !m
  // CHECK-NEXT: kiln.bitwise shr %arg1, %arg1
  %shr = kiln.bitwise shr %i, %i : (!i, !i) -> !i
  // CHECK-NEXT: kiln.compare le %arg1, %arg1
  %le = kiln.compare le %i, %i : (!i, !i) -> tensor<4xi1>
  // CHECK-NEXT: kiln.select %{{.*}}, %arg0, %0
  %select = kiln.select %le, %x, %c : (tensor<4xi1>, !m, tensor<f32>) -> !m
  // CHECK-NEXT: kiln.cast %arg0 to ui8
  %cast = kiln.cast %x to ui8 : (!m) -> tensor<?x4xui8>
  // CHECK-NEXT: kiln.iota [1, %arg2] : tensor<1x?xi64>
  %iota = kiln.iota [1, %n] : tensor<1x?xi64>
  // CHECK-NEXT: kiln.sizes [%arg2, -3]
  %sizes = kiln.sizes [%n, -3] : tensor<2xi64>
  // CHECK-NEXT: kiln.reshape %arg0 to [%arg2, 2, 2]
  %reshape = kiln.reshape %x to [%n, 2, 2] : !m -> tensor<?x2x2xf32>
  // CHECK-NEXT: kiln.broadcast %0 to [%arg2, 4]
  %broadcast = kiln.broadcast %c to [%n, 4] : tensor<f32> -> !m
  // CHECK-NEXT: kiln.transpose %arg0 [1, 0]
  %transpose = kiln.transpose %x [1, 0] : (!m) -> tensor<4x?xf32>
  // CHECK-NEXT: kiln.slice %arg0 offsets [%arg2, 3] sizes [%arg2, 4] strides [1, -1]
  %slice = kiln.slice %x offsets [%n, 3] sizes [%n, 4] strides [1, -1] : !m -> !m
  // CHECK-NEXT: kiln.pad %arg0 low [1, 0] high [%arg2, 0] value(2.000000e+00 : f32)
  %pad = kiln.pad %x low [1, 0] high [%n, 0] value(2.0 : f32) : !m -> !m
  // CHECK-NEXT: kiln.concat %arg0, %arg0 axis 0
  %concat = kiln.concat %x, %x axis 0 : (!m, !m) -> !m
  // CHECK-NEXT: kiln.gather %arg0, %arg1 axis 1
  %gather = kiln.gather %x, %i axis 1 : (!m, !i) -> !m
  // CHECK-NEXT: kiln.matmul %arg0
  %matmul = kiln.matmul %x, %transpose : (!m, tensor<4x?xf32>) -> tensor<?x?xf32>
  // CHECK-NEXT: kiln.conv %arg3, %arg4 strides [2, 1] dilations [1, 2] pads [0, 1, 1, 1] groups 2 :
  %conv = kiln.conv %q, %w strides [2, 1] dilations [1, 2] pads [0, 1, 1, 1] groups 2 : (!q, !w) -> tensor<1x6x2x4xf32>
  // CHECK-NEXT: kiln.pool mean %arg3 window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] channels_last
  %pool = kiln.pool mean %q window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] channels_last : (!q) -> tensor<1x2x2x4xf32>
  // CHECK-NEXT: kiln.attention %arg3, %arg3, %arg3 mask %{{.*}} scale 5.000000e-01 causal zero_rows masked
  %attention = kiln.attention %q, %q, %q mask %le scale 0.5 causal zero_rows masked : (!q, !q, !q, tensor<4xi1>) -> !q
  // CHECK-NEXT: kiln.reduce prod %arg0 axes [0]
  %reduce = kiln.reduce prod %x axes [0] : (!m) -> tensor<1x4xf32>
  // CHECK-NEXT: kiln.softmax %arg0 axis 1
  %softmax = kiln.softmax %x axis 1 : !m
  // CHECK-NEXT: kiln.layer_norm %arg0 axes [1] epsilon 2.500000e-01
  %layer = kiln.layer_norm %x axes [1] epsilon 0.25 : !m
  // CHECK-NEXT: kiln.rms_norm %arg0 axes [0, 1] epsilon 2.500000e-01
  %rms = kiln.rms_norm %x axes [0, 1] epsilon 0.25 : !m
  // CHECK-NEXT: kiln.batch_norm %arg0 scale %arg5 bias %arg5 mean %arg5 variance %arg5 epsilon 2.500000e-01
  %batch = kiln.batch_norm %x scale %p bias %p mean %p variance %p epsilon 0.25 : (!m, !p, !p, !p, !p) -> !m
  // CHECK-NEXT: kiln.assert %arg6, "{0} is too long" [%arg2]
  kiln.assert %ok, "{0} is too long" [%n]
  // CHECK-NEXT: kiln.launch @kernels::@copy(%arg0) sizes(%arg2) tasks(%arg2) scratch(%arg2)
  %launch = kiln.launch @kernels::@copy(%x) sizes(%n) tasks(%n) scratch(%n) : (!m) -> !m
  return
}
