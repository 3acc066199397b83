// RUN: kiln-opt %s --split-input-file --verify-diagnostics

func.func @other_elements(%b: memref<8x8xf32>) {
  // expected-error @+1 {{sees 'f16' in a buffer of 'f32'}}
  %0 = tile.view %b offset 0 axes [8 : 1] : memref<8x8xf32> -> !tile.view<f16>
  return
}

// -----

func.func @negative_size(%b: memref<8x8xf32>) {
  // expected-error @+1 {{has a negative size}}
  %0 = tile.view %b offset 0 axes [-1 : 1] : memref<8x8xf32> -> !tile.view<f32>
  return
}

// -----

func.func @long_extent(%b: memref<8x8xf32>) {
  %view = tile.view %b offset 0 axes [8 : 8], [8 : 1] : memref<8x8xf32> -> !tile.view<f32>
  // expected-error @+1 {{has an extent of 5}}
  %0 = tile.load %view[0, 0] extent [5, 8] : tensor<4x8xf32>
  return
}

// -----

func.func @more_axes(%b: memref<8x8xf32>) {
  %view = tile.view %b offset 0 axes [8 : 8], [8 : 1] : memref<8x8xf32> -> !tile.view<f32>
  // expected-error @+1 {{has a tile with more axes than its view}}
  %0 = tile.load %view[0, 0] : tensor<2x4x8xf32>
  return
}

// -----

func.func @unknown_view(%view: !tile.view<f32>) {
  // expected-error @+1 {{must take its view from a tile.view}}
  %0 = tile.load %view[0, 0] : tensor<4x8xf32>
  return
}

// -----

func.func @iota_axis() {
  // expected-error @+1 {{has no axis 2}}
  %0 = tile.iota axis 2 : tensor<4x8xindex>
  return
}

// -----

func.func @stretch(%t: tensor<4x8xf32>) {
  // expected-error @+1 {{can only stretch axes of size 1}}
  %0 = tile.broadcast %t : tensor<4x8xf32> to tensor<8x8xf32>
  return
}

// -----

func.func @transpose(%t: tensor<4x8xf32>) {
  // expected-error @+1 {{must take [M, N] to [N, M]}}
  %0 = tile.transpose %t : tensor<4x8xf32> to tensor<4x8xf32>
  return
}

// -----

func.func @dot_shapes(%t: tensor<4x8xf32>) {
  // expected-error @+1 {{must take [M, K] and [K, N] to [M, N]}}
  %0 = tile.dot %t, %t, %t : tensor<4x8xf32>, tensor<4x8xf32> -> tensor<4x8xf32>
  return
}

// -----

func.func @dot_narrows(%t: tensor<4x4xf32>, %sums: tensor<4x4xf16>) {
  // expected-error @+1 {{cannot add products of 'f32' to 'f16'}}
  %0 = tile.dot %t, %t, %sums : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf16>
  return
}

// -----

func.func @reduce_drops_axis(%t: tensor<4x8xf32>) {
  // expected-error @+1 {{must keep its axis, with size 1}}
  %0 = tile.reduce <add> %t axis 1 : tensor<4x8xf32> to tensor<4xf32>
  return
}

// -----

func.func @reduce_kind(%t: tensor<4x8xf32>) {
  // expected-error @+1 {{cannot combine 'f32' in this way}}
  %0 = tile.reduce <xor> %t axis 1 : tensor<4x8xf32> to tensor<4x1xf32>
  return
}

// -----

func.func @where_stores(%b: memref<8x8xf32>, %t: tensor<4x8xf32>, %c: tensor<4x8xi1>) {
  %view = tile.view %b offset 0 axes [8 : 8], [8 : 1] : memref<8x8xf32> -> !tile.view<f32>
  // expected-error @+1 {{can only hold ops that work on each element alone}}
  %0 = tile.where %c : tensor<4x8xi1> -> tensor<4x8xf32> {
    tile.store %t, %view[0, 0] : tensor<4x8xf32>
    tile.yield %t : tensor<4x8xf32>
  } else {
    tile.yield %t : tensor<4x8xf32>
  }
  return
}

// -----

func.func @scan_axis(%t: tensor<4x8xf32>) {
  // expected-error @+1 {{must keep its axis, with size 1}}
  %0:2 = tile.scan <add> %t : tensor<4x8xf32> to tensor<1x8xf32>
  return
}

// -----

func.func @scatter_elements(%b: memref<8xf16>, %t: tensor<8xf32>, %at: tensor<8xindex>) {
  // expected-error @+1 {{sees 'f32' in a buffer of 'f16'}}
  tile.scatter %t, %b[%at] : memref<8xf16>, tensor<8xf32>
  return
}

// -----

func.func @atomic_kind(%b: memref<8xf32>, %t: tensor<8xf32>, %at: tensor<8xindex>) {
  // expected-error @+1 {{cannot combine 'f32' in this way}}
  %0 = tile.atomic addi %t, %b[%at] : memref<8xf32>, tensor<8xf32>
  return
}

// -----

func.func @atomic_expects(%b: memref<8xi32>, %t: tensor<8xi32>, %at: tensor<8xindex>) {
  // expected-error @+1 {{can only expect integers, for an assign}}
  %0 = tile.atomic addi %t, %b[%at] expected %t : memref<8xi32>, tensor<8xi32>
  return
}

// -----

func.func @reinterpret_static(%b: memref<8xf32>) {
  // expected-error @+1 {{needs dense buffers of a dynamic size}}
  %0 = tile.reinterpret %b : memref<8xf32> to memref<?xi32>
  return
}

// -----

func.func @arrange_counts(%t: tensor<8x8xf32>) {
  // expected-error @+1 {{needs pairs of powers of two}}
  %0 = tile.arrange %t elements [1, 3] lanes [8, 4] warps [1, 1] : tensor<8x8xf32>
  return
}
