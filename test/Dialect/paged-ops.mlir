// RUN: kiln-opt %s --split-input-file --verify-diagnostics | kiln-opt --split-input-file | FileCheck %s

!cache = tensor<?x2x12x16xf16>
!list = tensor<?xi32>

// CHECK-LABEL: func @round_trip
// CHECK: kiln.cache_write {{.*}} at {{.*}} -> tensor<?x2x12x16xf16>
// CHECK: kiln.paged_attention {{.*}} scale 5.000000e-01 window 7 softcap 3.000000e+01 : {{.*}} -> tensor<?x6x4xf32>
// CHECK: kiln.paged_attention {{.*}} parts %{{.*}} scale {{.*}} -> tensor<?x6x?x5xf32>
// CHECK: kiln.merge_attention {{.*}} -> tensor<?x6x4xf32>
func.func @round_trip(%old: !cache, %q: tensor<?x6x8xf32>, %k: tensor<?x2x8xf32>, %v: tensor<?x2x4xf32>,
                      %table: tensor<?x?xi32>, %at: !list, %n: index) {
  %new = kiln.cache_write %old, %k, %v at %table, %at, %at
      : (!cache, tensor<?x2x8xf32>, tensor<?x2x4xf32>, tensor<?x?xi32>, !list, !list) -> !cache
  %0 = kiln.paged_attention %q, %new at %table, %at, %at scale 0.5 window 7 softcap 30.0
      : (tensor<?x6x8xf32>, !cache, tensor<?x?xi32>, !list, !list) -> tensor<?x6x4xf32>
  %1 = kiln.paged_attention %q, %new at %table, %at, %at parts %n scale 0.5
      : (tensor<?x6x8xf32>, !cache, tensor<?x?xi32>, !list, !list, index) -> tensor<?x6x?x5xf32>
  %2 = kiln.merge_attention %1 : (tensor<?x6x?x5xf32>) -> tensor<?x6x4xf32>
  return
}

// -----

!cache = tensor<9x2x16x16xf32>
!list = tensor<1xi32>

func.func @features(%old: !cache, %k: tensor<1x2x4xf32>, %table: tensor<1x1xi32>, %at: !list) {
  // expected-error @+1 {{keys of [1, 2, 4] and values of [1, 2, 4] do not fit a cache of [9, 2, 16, 16]}}
  %new = kiln.cache_write %old, %k, %k at %table, %at, %at
      : (!cache, tensor<1x2x4xf32>, tensor<1x2x4xf32>, tensor<1x1xi32>, !list, !list) -> !cache
  return
}

// -----

!list = tensor<1xi32>

func.func @block(%cache: tensor<9x2x16x10xf32>, %q: tensor<1x2x8xf32>, %table: tensor<1x1xi32>, %at: !list) {
  // expected-error @+1 {{a block must hold a multiple of 16 tokens, not 10}}
  %0 = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0
      : (tensor<1x2x8xf32>, tensor<9x2x16x10xf32>, tensor<1x1xi32>, !list, !list) -> tensor<1x2x8xf32>
  return
}

// -----

!list = tensor<1xi32>

func.func @groups(%cache: tensor<9x2x16x16xf32>, %q: tensor<1x3x8xf32>, %table: tensor<1x1xi32>, %at: !list) {
  // expected-error @+1 {{queries of [1, 3, 8] do not fit a cache of [9, 2, 16, 16]}}
  %0 = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0
      : (tensor<1x3x8xf32>, tensor<9x2x16x16xf32>, tensor<1x1xi32>, !list, !list) -> tensor<1x3x8xf32>
  return
}

// -----

!list = tensor<2xi32>

func.func @tokens(%cache: tensor<9x2x16x16xf32>, %q: tensor<1x2x8xf32>, %table: tensor<1x1xi32>, %at: !list) {
  // expected-error @+1 {{there are 2 indices for 1 tokens}}
  %0 = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0
      : (tensor<1x2x8xf32>, tensor<9x2x16x16xf32>, tensor<1x1xi32>, !list, !list) -> tensor<1x2x8xf32>
  return
}
