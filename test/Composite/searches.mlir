// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// Five elements take three probes.
// CHECK-LABEL: @known_length
// CHECK-NOT: scf.while
// CHECK-COUNT-3: kiln.gather
// CHECK-NOT: kiln.gather
func.func @known_length(%edges: tensor<5xf32>, %x: tensor<4x?xf32>) -> tensor<4x?xi64> {
  %y = composite.search_sorted %edges, %x : (tensor<5xf32>, tensor<4x?xf32>) -> tensor<4x?xi64>
  return %y : tensor<4x?xi64>
}

// -----

// CHECK-LABEL: @any_length
// CHECK: kiln.assert {{.*}} "there are {0} sorted rows, but {1} of values"
// CHECK: scf.while
// CHECK: kiln.gather
// CHECK: kiln.compare lt
func.func @any_length(%rows: tensor<?x?xi32>, %x: tensor<4x3xi32>) -> tensor<4x3xi64> {
  %y = composite.search_sorted %rows, %x {right = true}
      : (tensor<?x?xi32>, tensor<4x3xi32>) -> tensor<4x3xi64>
  return %y : tensor<4x3xi64>
}

// -----

func.func @other_ranks(%rows: tensor<2x5xf32>, %x: tensor<3xf32>) -> tensor<3xi64> {
  // expected-error @+1 {{the sorted tensor must be a list, or have the values' rank}}
  %y = composite.search_sorted %rows, %x : (tensor<2x5xf32>, tensor<3xf32>) -> tensor<3xi64>
  return %y : tensor<3xi64>
}

// -----

// Each column is one sort.
// CHECK-LABEL: @distinct_rows
// CHECK: scf.while
// CHECK: kiln.argsort
// CHECK: kiln.scan sum
func.func @distinct_rows(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y:4 = composite.unique %x {axis = 0}
      : (tensor<?x3xf32>) -> (tensor<?x3xf32>, tensor<?xi64>, tensor<?xi64>, tensor<?xi64>)
  return %y#0 : tensor<?x3xf32>
}

// -----

// CHECK-LABEL: @neighbours
// CHECK-NOT: scf.while
// CHECK: return
func.func @neighbours(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y:4 = composite.unique %x {axis = 0, consecutive = true}
      : (tensor<?x3xf32>) -> (tensor<?x3xf32>, tensor<?xi64>, tensor<?xi64>, tensor<?xi64>)
  return %y#0 : tensor<?x3xf32>
}

// -----

func.func @bad_axis(%x: tensor<4xf32>) -> tensor<?xf32> {
  // expected-error @+1 {{unique: the axis is out of range}}
  %y:4 = composite.unique %x {axis = 1}
      : (tensor<4xf32>) -> (tensor<?xf32>, tensor<?xi64>, tensor<4xi64>, tensor<?xi64>)
  return %y#0 : tensor<?xf32>
}
