// RUN: kiln-opt %s --kiln-plan-memory | kiln-opt | FileCheck %s

module @kernels {
  func.func private @k()
}

// Both branches fill one slot. A check stays in its branch, although it needs only shapes.
// CHECK-LABEL: host.entry @branch
// CHECK-NOT:   host.assert
// CHECK:       scf.if {{.*}} -> (!host.buffer, index)
// CHECK:         host.assert
// CHECK:         %[[THEN:.*]] = host.slot 0
// CHECK-NEXT:    host.copy %input1 to %[[THEN]]
// CHECK:       } else {
// CHECK:         %[[ELSE:.*]] = host.slot 0
// CHECK-NEXT:    host.copy %input2 to %[[ELSE]]
// CHECK:       }
// CHECK-NEXT:  host.publish
func.func @branch(%c: tensor<i1>, %x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %holds = tensor.extract %c[] : tensor<i1>
  %z = scf.if %holds -> tensor<?xf32> {
    %n = tensor.dim %x, %zero : tensor<?xf32>
    %fits = arith.cmpi sgt, %n, %zero : index
    kiln.assert %fits, "empty"
    scf.yield %x : tensor<?xf32>
  } else {
    scf.yield %y : tensor<?xf32>
  }
  return %z : tensor<?xf32>
}

// What the loop reads from outside lives to its end, so three buffers cannot take turns in two places.
// CHECK-LABEL: host.entry @loop
// CHECK:       host.arena %c192
// CHECK:       scf.while
// CHECK:       } do {
// CHECK:         host.slot {{[0-9]}} bytes(%{{.*}}) keep
// CHECK-NEXT:    %[[END:.*]] = host.view
// CHECK-NEXT:    host.copy %{{.*}} to %[[END]] bytes(%c64)
// CHECK-NOT:     host.copy
// CHECK:         scf.yield
func.func @loop(%x: tensor<16xf32>, %first: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %zero = arith.constant 0 : index
  %limit = arith.constant 9 : index
  %a = kiln.launch @kernels::@k(%x) : (tensor<16xf32>) -> tensor<16xf32>
  %all = scf.while (%stack = %first) : (tensor<?x16xf32>) -> tensor<?x16xf32> {
    %n = tensor.dim %stack, %zero : tensor<?x16xf32>
    %short = arith.cmpi slt, %n, %limit : index
    scf.condition(%short) %stack : tensor<?x16xf32>
  } do {
  ^bb0(%stack: tensor<?x16xf32>):
    %b = kiln.launch @kernels::@k(%a) : (tensor<16xf32>) -> tensor<16xf32>
    %c = kiln.launch @kernels::@k(%b) : (tensor<16xf32>) -> tensor<16xf32>
    %more = kiln.append %stack, %c : (tensor<?x16xf32>, tensor<16xf32>) -> tensor<?x16xf32>
    scf.yield %more : tensor<?x16xf32>
  }
  return %all : tensor<?x16xf32>
}

// A stack that something else reads must stay where it is.
// CHECK-LABEL: host.entry @shared_stack
// CHECK-NOT:   keep
func.func @shared_stack(%c: tensor<i1>, %x: tensor<16xf32>, %first: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %holds = tensor.extract %c[] : tensor<i1>
  %all = scf.while (%stack = %first) : (tensor<?x16xf32>) -> tensor<?x16xf32> {
    scf.condition(%holds) %stack : tensor<?x16xf32>
  } do {
  ^bb0(%stack: tensor<?x16xf32>):
    %more = kiln.append %stack, %x : (tensor<?x16xf32>, tensor<16xf32>) -> tensor<?x16xf32>
    %b = kiln.launch @kernels::@k(%stack) : (tensor<?x16xf32>) -> tensor<16xf32>
    scf.yield %more : tensor<?x16xf32>
  }
  return %all : tensor<?x16xf32>
}
