// RUN: kiln-opt %s --split-input-file --verify-diagnostics | kiln-opt --split-input-file | FileCheck %s

// CHECK-LABEL: func @round_trip
// CHECK: kiln.scatter {{.*}} axis 1 combine max :
// CHECK: kiln.scatter {{.*}} axis 1 :
// CHECK: kiln.scan prod {{.*}} axis 0 :
// CHECK: kiln.argsort {{.*}} axis 1 first [%{{.*}}] descending :
// CHECK: kiln.append
// CHECK: kiln.append
func.func @round_trip(%x: tensor<?x9xf32>, %at: tensor<2x3xi32>, %u: tensor<?x2x3xf32>, %k: index,
                      %stack: tensor<0x1x1xf32>) {
  %0 = kiln.scatter %x, %at, %u axis 1 combine max
      : (tensor<?x9xf32>, tensor<2x3xi32>, tensor<?x2x3xf32>) -> tensor<?x9xf32>
  %1 = kiln.scatter %x, %at, %u axis 1 : (tensor<?x9xf32>, tensor<2x3xi32>, tensor<?x2x3xf32>) -> tensor<?x9xf32>
  %2 = kiln.scan prod %x axis 0 : tensor<?x9xf32>
  %3 = kiln.argsort %x axis 1 first [%k] descending : tensor<?x9xf32> -> tensor<?x?xi64>
  %4 = kiln.append %stack, %x : (tensor<0x1x1xf32>, tensor<?x9xf32>) -> tensor<1x?x9xf32>
  %5 = kiln.append %x, %x : (tensor<?x9xf32>, tensor<?x9xf32>) -> tensor<?x9xf32>
  return
}

// -----

func.func @updates(%x: tensor<4x9xf32>, %at: tensor<2xi64>, %u: tensor<2x8xf32>) {
  // expected-error @+1 {{updates have size 8 where 9 is needed}}
  %0 = kiln.scatter %x, %at, %u axis 0 : (tensor<4x9xf32>, tensor<2xi64>, tensor<2x8xf32>) -> tensor<4x9xf32>
  return
}

// -----

func.func @mean(%x: tensor<4xf32>) {
  // expected-error @+1 {{not by mean}}
  %0 = kiln.scan mean %x axis 0 : tensor<4xf32>
  return
}

// -----

func.func @too_many(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot take the first 5 of 4 elements}}
  %0 = kiln.argsort %x axis 0 first [5] : tensor<4xf32> -> tensor<5xi64>
  return
}
