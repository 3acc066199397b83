// RUN: sed 's/OPTIONS/kiln.quantize = "w8"/' %s | kiln-opt --kiln-quantize | FileCheck %s --check-prefixes=CHECK,W8
// RUN: sed 's/OPTIONS/kiln.quantize = "w4"/' %s | kiln-opt --kiln-quantize | FileCheck %s --check-prefixes=CHECK,W4
// RUN: sed 's/OPTIONS/kiln.quantize = "fp8"/' %s | kiln-opt --kiln-quantize | FileCheck %s --check-prefixes=CHECK,FP8
// RUN: sed 's/OPTIONS/kiln.quantize = "int8", kiln.observe/' %s | kiln-opt --kiln-quantize | FileCheck %s --check-prefix=OBSERVE
// RUN: sed 's/OPTIONS/kiln.quantize = "int8", kiln.ranges = array<f32: -5.0, 250.0, 0.0>/' %s | kiln-opt --kiln-quantize | FileCheck %s --check-prefix=STATIC
// RUN: sed 's/OPTIONS/kiln.quantize = "w4", kiln.layer_schemes = ["float"]/' %s | kiln-opt --kiln-quantize | FileCheck %s --check-prefix=SPARED
// RUN: sed 's/OPTIONS/kiln.quantize = "w3"/' %s | not kiln-opt --kiln-quantize 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// CHECK: kiln.layers = [{bytes = {{.*}}, float_bytes = 24 {{.*}}name = "dense"
// W8: kiln.constant dense<{{\[\[}}127, 0], [-32, 0], [16, 0]]> : tensor<3x2xi8>
// W8: kiln.dequantize
// W4: kiln.constant dense<{{\[\[}}-8, 0], [2, 0], [-1, 0]]> : tensor<3x2xi8>
// W4: kiln.constant dense<{{\[\[}}-1.0{{.*}}> : tensor<1x2xf16>
// W4: kiln.dequantize_groups {{.*}} size 32 {kiln.activations = "i8_groups"}
// FP8: kiln.constant dense<{{\[\[}}4.48{{.*}}[-1.12{{.*}}[5.6{{.*}}> : tensor<3x2xf8E4M3FN>
// CHECK: %[[Y:.*]] = kiln.matmul %arg0
// A product of two activations has no weight.
// CHECK-NEXT: kiln.matmul %[[Y]], %arg1

// OBSERVE: -> (tensor<?x2xf32>, tensor<?x3xf32> {kiln.name = "kiln.observed.0"})
// OBSERVE-NOT: quantize

// STATIC-DAG: %[[SCALE:.*]] = kiln.constant dense<1.0{{0*}}e+00> : tensor<f32>
// STATIC-DAG: %[[ZERO:.*]] = kiln.constant dense<5> : tensor<ui8>
// STATIC: kiln.quantize %arg0 scale %[[SCALE]] zero %[[ZERO]] to ui8

// SPARED: scheme = "float"
// SPARED-NOT: dequantize

// UNKNOWN: unknown scheme "w3"
module attributes {kiln.target = "sm_89", OPTIONS} {
  func.func @main(%x: tensor<?x3xf32>, %m: tensor<2x2xf32>) -> tensor<?x2xf32> {
    %w = kiln.constant dense<[[8.0, 0.0], [-2.0, 0.0], [1.0, 0.0]]> : tensor<3x2xf32>
    %0 = kiln.matmul %x, %w : (tensor<?x3xf32>, tensor<3x2xf32>) -> tensor<?x2xf32> loc("dense")
    %1 = kiln.matmul %0, %m : (tensor<?x2xf32>, tensor<2x2xf32>) -> tensor<?x2xf32>
    return %1 : tensor<?x2xf32>
  }
}
