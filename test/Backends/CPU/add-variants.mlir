// DEFINE: %{add} = kiln-opt --kiln-fuse --kiln-to-linalg --kiln-add-variants --kiln-add-variants --kiln-select-schedule --kiln-verify-schedule
// RUN: sed 's/TYPICAL/0/' %s | %{add} | FileCheck %s --check-prefix=UNKNOWN
// RUN: sed 's/TYPICAL/2/' %s | %{add} | FileCheck %s --check-prefix=TWO
// RUN: sed 's/TYPICAL/40/' %s | %{add} | FileCheck %s --check-prefix=FORTY

// The variant has a lower tile on the same panels, and tasks for several threads.
// UNKNOWN:     %[[IS_FEW:.*]] = arith.cmpi sle, %{{.*}}, %c4
// UNKNOWN:     %[[FEW:.*]] = kiln.launch @kernels::@matmul_rows4(
// UNKNOWN:     %[[ANY:.*]] = kiln.launch @kernels::@matmul(
// UNKNOWN:     arith.select %[[IS_FEW]], %[[FEW]], %[[ANY]]
// UNKNOWN:     func.func @matmul({{.*}} tile = [{{[5-8]}}, [[WIDTH:[0-9]+]]],
// UNKNOWN:     func.func @matmul_rows4({{.*}} tile = [4, [[WIDTH]]], {{.*}} kiln.variant_of = "matmul"
// UNKNOWN-NOT: func.func @matmul_{{.*}}rows

// TWO:         func.func @matmul({{.*}} tile = [{{[5-8]}}, [[WIDTH:[0-9]+]]],
// TWO:         func.func @matmul_rows2({{.*}} tile = [2, [[WIDTH]]],
// TWO-NOT:     func.func @matmul_{{.*}}rows

// With so few tiles of rows, the columns are shared out too.
// FORTY-NOT:   arith.select
// FORTY:       func.func @matmul({{.*}} task = [{{[5-8]}}, {{[0-9]?[0-9]|[12][0-9][0-9]}}],

!x = tensor<?x256xf32>
module attributes {kiln.target = "avx512"} {
func.func @main(%x: !x {kiln.typical = [TYPICAL, 0]}) -> tensor<?x384xf32> {
  %w = kiln.constant dense<0.5> : tensor<256x384xf32>
  %y = kiln.matmul %x, %w : (!x, tensor<256x384xf32>) -> tensor<?x384xf32>
  return %y : tensor<?x384xf32>
}

// A hand-written schedule holds at every size.
func.func @given(%x: !x) -> tensor<?x256xf32> {
  %w = kiln.constant dense<0.5> : tensor<256x256xf32>
  %y = kiln.matmul %x, %w {kiln.schedule = #kiln.schedule<contraction, tile = [6, 64], task = [6, 256], pack = true>}
      : (!x, tensor<256x256xf32>) -> tensor<?x256xf32>
  return %y : tensor<?x256xf32>
}
}
