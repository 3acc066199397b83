// DEFINE: %{add} = kiln-opt --kiln-fuse --kiln-to-linalg --kiln-gpu-add-variants --kiln-gpu-select-schedule --kiln-gpu-verify-schedule
// RUN: sed 's/TYPICAL/0/' %s | %{add} | FileCheck %s --check-prefix=UNKNOWN
// RUN: sed 's/TYPICAL/1/' %s | %{add} | FileCheck %s --check-prefix=ONE
// RUN: sed 's/TYPICAL/8192/' %s | %{add} | FileCheck %s --check-prefix=MANY

// UNKNOWN:  func.func @matmul_rows16({{.*}} task = [16,

// The general kernel does not follow so small a size.
// ONE:      func.func @matmul({{.*}} task = [128,
// ONE:      func.func @matmul_rows1({{.*}} task = [{{1|16}},

// MANY-NOT: arith.select
// MANY:     func.func @matmul({{.*}} task = [{{128|256}}, {{128|256}}],

!x = tensor<?x4096xf16>
module attributes {kiln.target = "sm_80"} {
func.func @main(%x: !x {kiln.typical = [TYPICAL, 0]}) -> !x {
  %w = kiln.constant dense<0.5> : tensor<4096x4096xf16>
  %y = kiln.matmul %x, %w : (!x, tensor<4096x4096xf16>) -> !x
  return %y : !x
}
}
