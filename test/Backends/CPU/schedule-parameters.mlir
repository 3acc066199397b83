// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-verify-schedule --verify-diagnostics

!x = tensor<9x9xf32>
module attributes {kiln.target = "avx2"} {
func.func @main(%0: !x) -> !x {
  // expected-error @below {{on a CPU, `contraction` has no parameter `stages`; use `tile`, `task`, `depth`}}
  %1 = kiln.matmul %0, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8], task = [2, 8], stages = 3>} : (!x, !x) -> !x
  // expected-error @below {{on a CPU, there is no strategy `gemv`; use `map`, `contraction`, `attention`, `winograd2`, `winograd4` or `strassen`}}
  %2 = kiln.matmul %1, %0 {kiln.schedule = #kiln.schedule<gemv, task = [1, 8], depth = 16>} : (!x, !x) -> !x
  // expected-error @below {{`instruction` must be `fma`, `dot2`, `dot4`, `popcount`, `amx`, `bfdot` or `amx_bf16`}}
  %3 = kiln.matmul %2, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8], task = [2, 8], instruction = mma>} : (!x, !x) -> !x
  // expected-error @below {{`task` must be [rows, columns], from 1 to 16777216}}
  %4 = kiln.matmul %3, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8]>} : (!x, !x) -> !x
  // expected-error @below {{`tile` must be [rows, columns]}}
  %5 = kiln.matmul %4, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [0, 8], task = [2, 8]>} : (!x, !x) -> !x
  // expected-error @below {{`unroll` must be from 1 to 64}}
  %6 = kiln.matmul %5, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8], task = [2, 8], unroll = 65>} : (!x, !x) -> !x
  // expected-error @below {{`depth` must be from 0 to}}
  %7 = kiln.matmul %6, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8], task = [2, 8], depth = false>} : (!x, !x) -> !x
  // expected-error @below {{`pack` must be `true` or `false`}}
  %8 = kiln.matmul %7, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8], task = [2, 8], pack = 1>} : (!x, !x) -> !x
  // expected-error @below {{`bits` must be 0, 1, 2, 4, 8 or 16}}
  %9 = kiln.matmul %8, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 8], task = [2, 8], bits = 3>} : (!x, !x) -> !x
  // expected-error @below {{kiln.schedule must be a #kiln.schedule}}
  %10 = kiln.matmul %9, %0 {kiln.schedule = "fast"} : (!x, !x) -> !x
  return %10 : !x
}
}
