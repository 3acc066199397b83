// RUN: kiln-opt %s --split-input-file --verify-diagnostics | kiln-opt --split-input-file | FileCheck %s
// RUN: kiln-opt %s --split-input-file --verify-diagnostics --kiln-to-linalg | FileCheck %s --check-prefix=LINALG

// CHECK-LABEL: @conversions
// CHECK: kiln.quantize %{{.*}} scale %{{.*}} zero %{{.*}} to ui8
// CHECK: kiln.dequantize %{{.*}} scale %{{[^ ]*}} :
// CHECK: kiln.dequantize_groups %{{.*}} axis 0 size 32
// LINALG: affine_map<(d0, d1) -> (d0 floordiv 32, d1)>
// LINALG-LABEL: @conversions
// LINALG: arith.divf
// LINALG: arith.trunci %{{.*}} : i32 to i8
// LINALG: arith.extui
func.func @conversions(%x: tensor<100x64xf32>, %s: tensor<64xf32>, %z: tensor<ui8>, %g: tensor<4x64xf16>)
    -> (tensor<100x64xf32>, tensor<100x64xf16>) {
  %q = kiln.quantize %x scale %s zero %z to ui8
      : (tensor<100x64xf32>, tensor<64xf32>, tensor<ui8>) -> tensor<100x64xui8>
  %a = kiln.dequantize %q scale %s : (tensor<100x64xui8>, tensor<64xf32>) -> tensor<100x64xf32>
  %b = kiln.dequantize_groups %q scale %g axis 0 size 32
      : (tensor<100x64xui8>, tensor<4x64xf16>) -> tensor<100x64xf16>
  return %a, %b : tensor<100x64xf32>, tensor<100x64xf16>
}

// -----

// CHECK-LABEL: @contractions
// CHECK: kiln.quantized_conv {{.*}} border 128 channels_last
// CHECK: kiln.grouped_matmul %{{.*}}, %{{.*}} scale
// LINALG-LABEL: @contractions
// LINALG: arith.constant -128 : i8
// LINALG: arith.extui
// LINALG: arith.extsi
// LINALG: arith.muli %{{.*}} : i32
// LINALG: ["parallel", "parallel", "reduction", "reduction"]
func.func @contractions(%x: tensor<1x9x9x4xui8>, %w: tensor<8x4x3x3xi8>, %a: tensor<?x3x32xf32>,
                        %b: tensor<3x32x5xi8>, %s: tensor<3x1x5xf16>) -> (tensor<1x9x9x8xi32>, tensor<?x5xf32>) {
  %y = kiln.quantized_conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] border 128 channels_last
      : (tensor<1x9x9x4xui8>, tensor<8x4x3x3xi8>) -> tensor<1x9x9x8xi32>
  %z = kiln.grouped_matmul %a, %b scale %s
      : (tensor<?x3x32xf32>, tensor<3x32x5xi8>, tensor<3x1x5xf16>) -> tensor<?x5xf32>
  return %y, %z : tensor<1x9x9x8xi32>, tensor<?x5xf32>
}

// -----

func.func @too_few_groups(%q: tensor<100x64xi8>, %s: tensor<3x64xf32>) {
  // expected-error @+1 {{a scale or zero point has size 3 where 4 is needed}}
  %w = kiln.dequantize_groups %q scale %s axis 0 size 32
      : (tensor<100x64xi8>, tensor<3x64xf32>) -> tensor<100x64xf32>
  return
}

// -----

func.func @zero_of_another_type(%x: tensor<4xf32>, %z: tensor<ui8>) {
  // expected-error @+1 {{the zero point must hold i8}}
  %q = kiln.quantize %x scale %x zero %z to i8 : (tensor<4xf32>, tensor<4xf32>, tensor<ui8>) -> tensor<4xi8>
  return
}

// -----

func.func @border_out_of_range(%x: tensor<1x1x4xi8>) {
  // expected-error @+1 {{i8 cannot be padded with 128}}
  %y = kiln.quantized_conv %x, %x strides [1] dilations [1] pads [0, 0] border 128
      : (tensor<1x1x4xi8>, tensor<1x1x4xi8>) -> tensor<1x1x1xi32>
  return
}
