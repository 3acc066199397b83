// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-verify-schedule --verify-diagnostics

!x = tensor<9x9xf32>
module attributes {kiln.target = "avx2"} {
func.func @main(%0: !x) -> !x {
  // expected-error @below {{the tile's 12 columns are not a multiple of the 8 lanes of a vector on avx2}}
  %1 = kiln.matmul %0, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [2, 12], task = [2, 12]>} : (!x, !x) -> !x
  // expected-error @below {{the tile needs 17 vector registers, but avx2 has 16}}
  %2 = kiln.matmul %1, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [7, 16], task = [7, 16]>} : (!x, !x) -> !x
  // expected-error @below {{a task's rows are not a multiple of the tile's}}
  %3 = kiln.matmul %2, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [6, 16], task = [7, 16]>} : (!x, !x) -> !x
  // expected-error @below {{a task's columns are not a multiple of the tile's}}
  %4 = kiln.matmul %3, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [6, 16], task = [6, 24]>} : (!x, !x) -> !x
  // expected-error @below {{the kernel is no attention}}
  %5 = kiln.matmul %4, %0 {kiln.schedule = #kiln.schedule<attention, tile = [6, 16], task = [1, 16], depth = 6>} : (!x, !x) -> !x
  // expected-error @below {{Winograd needs a dense 3x3 convolution}}
  %6 = kiln.matmul %5, %0 {kiln.schedule = #kiln.schedule<winograd4, tile = [6, 16], task = [6, 16], pack = true>} : (!x, !x) -> !x
  // expected-error @below {{a map's tile is one row}}
  %7 = kiln.matmul %6, %0 {kiln.schedule = #kiln.schedule<map, tile = [2, 8], task = [2, 8]>} : (!x, !x) -> !x
  // expected-error @below {{`stage` needs a static depth whose last loop is a multiple of `unroll`}}
  %8 = kiln.matmul %7, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [1, 8], task = [1, 8], unroll = 2, stage = true>} : (!x, !x) -> !x
  %legal = kiln.matmul %8, %0 {kiln.schedule = #kiln.schedule<contraction, tile = [4, 24], task = [8, 24]>} : (!x, !x) -> !x
  // expected-error @below {{the kernel is no sum of products of two operands}}
  %y = kiln.softmax %legal axis 1 {kiln.schedule = #kiln.schedule<contraction, tile = [1, 8], task = [1, 8]>} : !x
  return %y : !x
}
}
