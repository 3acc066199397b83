// RUN: kiln-opt %s --kiln-fold-constants --kiln-simplify --kiln-narrow-contractions | FileCheck %s

// CHECK-LABEL: @at_run_time
// CHECK: kiln.cast {{.*}} {composite.at_run_time}
func.func @at_run_time() -> tensor<2xi32> {
  %codes = kiln.constant dense<[1, 2]> : tensor<2xui8>
  %wide = kiln.cast %codes to i32 {composite.at_run_time} : (tensor<2xui8>) -> tensor<2xi32>
  return %wide : tensor<2xi32>
}

// Few rows take the weight as it is, and an unknown number dequantise it first.
// CHECK-LABEL: @weights
// CHECK-NOT: kiln.quantize %
// CHECK-DAG: kiln.quantized_matmul {{.*}} : (tensor<3x2xf32>, tensor<2x2xf8E4M3FN>)
// CHECK-DAG: %[[REAL:.*]] = kiln.dequantize
// CHECK-DAG: kiln.matmul %arg1, %[[REAL]]
func.func @weights(%few: tensor<3x2xf32>, %any: tensor<?x2xf32>) -> (tensor<3x2xf32>, tensor<?x2xf32>) {
  %real = kiln.constant dense<[[1.0, 2.1], [3.0, 1000.0]]> : tensor<2x2xf32>
  %scale = kiln.constant dense<0.5> : tensor<f32>
  %codes = kiln.quantize %real scale %scale to f8E4M3FN : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf8E4M3FN>
  %w = kiln.dequantize %codes scale %scale : (tensor<2x2xf8E4M3FN>, tensor<f32>) -> tensor<2x2xf32>
  %a = kiln.matmul %few, %w : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %b = kiln.matmul %any, %w : (tensor<?x2xf32>, tensor<2x2xf32>) -> tensor<?x2xf32>
  return %a, %b : tensor<3x2xf32>, tensor<?x2xf32>
}
