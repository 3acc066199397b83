// RUN: kiln-opt %s --kiln-plan-memory | kiln-opt | FileCheck %s

// The pass takes the types of a launch from the launch, so one kernel will do.
module @kernels {
  func.func private @k()
}

// Two buffers take turns, each padded to 64 bytes; the last kernel writes the output.
// CHECK-LABEL: host.entry @chain
// CHECK-DAG:   %[[ZERO:.*]] = arith.constant 0 : index
// CHECK-DAG:   %[[SECOND:.*]] = arith.constant 128 : index
// CHECK-DAG:   %[[TOTAL:.*]] = arith.constant 256 : index
// CHECK:       %arena = host.arena %[[TOTAL]]
// CHECK-NEXT:  %[[A:.*]] = host.view %arena[%[[ZERO]]]
// CHECK-NEXT:  host.launch "k"(%input0, %[[A]])
// CHECK-NEXT:  %[[B:.*]] = host.view %arena[%[[SECOND]]]
// CHECK-NEXT:  host.launch "k"(%[[A]], %[[B]])
// CHECK-NEXT:  %[[C:.*]] = host.view %arena[%[[ZERO]]]
// CHECK-NEXT:  host.launch "k"(%[[B]], %[[C]])
// CHECK-NEXT:  host.launch "k"(%[[C]], %output0)
// CHECK-NEXT:  }
func.func @chain(%x: tensor<18xf32>) -> tensor<3x6xf32> {
  %a = kiln.launch @kernels::@k(%x) : (tensor<18xf32>) -> tensor<18xf32>
  %b = kiln.launch @kernels::@k(%a) : (tensor<18xf32>) -> tensor<18xf32>
  %c = kiln.launch @kernels::@k(%b) : (tensor<18xf32>) -> tensor<18xf32>
  %d = kiln.launch @kernels::@k(%c) : (tensor<18xf32>) -> tensor<18xf32>
  %y = kiln.reshape %d to [3, 6] : tensor<18xf32> -> tensor<3x6xf32>
  return %y : tensor<3x6xf32>
}

// A use through a reshape keeps the buffer, so nothing is reused.
// CHECK-LABEL: host.entry @residual
// CHECK:       host.arena %c192
func.func @residual(%x: tensor<16xf32>) -> tensor<16xf32> {
  %a = kiln.launch @kernels::@k(%x) : (tensor<16xf32>) -> tensor<16xf32>
  %r = kiln.reshape %a to [4, 4] : tensor<16xf32> -> tensor<4x4xf32>
  %b = kiln.launch @kernels::@k(%a) : (tensor<16xf32>) -> tensor<16xf32>
  %c = kiln.launch @kernels::@k(%b) : (tensor<16xf32>) -> tensor<16xf32>
  %y = kiln.launch @kernels::@k(%c, %r) : (tensor<16xf32>, tensor<4x4xf32>) -> tensor<16xf32>
  return %y : tensor<16xf32>
}

// %a and %c are both free when %e needs room, and %c was used last.
// CHECK-LABEL: host.entry @warm
// CHECK:       host.view %arena[%c0]
// CHECK-NEXT:  host.view %arena[%c64]
// CHECK-NEXT:  host.view %arena[%c128]
// CHECK-NEXT:  host.launch
// CHECK-NEXT:  host.launch
// CHECK-NEXT:  host.view %arena[%c128]
!t = tensor<16xf32>
func.func @warm() -> (!t, !t) {
  %a, %b, %c = kiln.launch @kernels::@k() : () -> (!t, !t, !t)
  %d = kiln.launch @kernels::@k(%c) : (!t) -> !t
  %e = kiln.launch @kernels::@k(%d) : (!t) -> !t
  %f = kiln.launch @kernels::@k(%b, %e) : (!t, !t) -> !t
  return %d, %f : !t, !t
}

// CHECK-LABEL: host.entry @dynamic
// CHECK:       %x, %seq = host.input "x" ["seq", ""] : tensor<?x16xf32>
// CHECK:       %[[WIDE:.*]] = host.bytes %c64, %seq
// CHECK:       %[[EMPTY:.*]] = arith.cmpi eq, %[[WIDE]], %c0
// CHECK:       %[[TASKS:.*]] = arith.select %[[EMPTY]], %c0, %seq
// CHECK:       host.assert %{{.*}}, "{0} is too long" [%seq]
// CHECK:       %[[NARROW:.*]] = host.bytes %c1, %seq
// CHECK:       %y = host.output 0 "y" sizes(%seq)
// CHECK:       %[[PADDED:.*]] = arith.addi %[[NARROW]], %c63
// CHECK:       %[[ALIGNED:.*]] = arith.andi %[[PADDED]], %c-64
// CHECK:       %[[TOTAL:.*]] = arith.addi %[[WIDE]], %[[ALIGNED]]
// CHECK:       host.arena %[[TOTAL]]
// CHECK:       host.launch "k"(%x, %{{.*}}) sizes(%seq, %c64, %seq) tasks(%[[TASKS]]) scratch(%c64) schedule "{rows = 6 : i64}"
// CHECK:       host.view %arena[%[[WIDE]]]
func.func @dynamic(%x: tensor<?x16xf32> {kiln.name = "x", kiln.dims = ["seq", ""]},
                   %mask: tensor<?xi1> {kiln.name = "mask", kiln.dims = ["seq"]})
    -> (tensor<?xi1> {kiln.name = "y"}) {
  %c0 = arith.constant 0 : index
  %c64 = arith.constant 64 : index
  %seq = tensor.dim %mask, %c0 : tensor<?xi1>
  %a = kiln.launch @kernels::@k(%x, %c64) sizes(%seq) tasks(%seq) scratch(%c64) {kiln.schedule = {rows = 6}}
      : (tensor<?x16xf32>, index) -> tensor<?x16xf32>
  %n = tensor.dim %a, %c0 : tensor<?x16xf32>
  %fits = arith.cmpi sle, %n, %c64 : index
  kiln.assert %fits, "{0} is too long" [%n]
  %b = kiln.launch @kernels::@k(%a) sizes(%n) : (tensor<?x16xf32>) -> tensor<?xi1>
  %y = kiln.launch @kernels::@k(%b, %mask) sizes(%n) : (tensor<?xi1>, tensor<?xi1>) -> tensor<?xi1>
  return %y : tensor<?xi1>
}

// CHECK-LABEL: host.entry @copies
// CHECK:       host.arena %c0
// CHECK-NEXT:  %[[W:.*]] = host.weight dense<1.0
// CHECK-NEXT:  host.launch "k"(%input0, %output2)
// CHECK-NEXT:  host.copy %input0 to %output0 bytes(%c64)
// CHECK-NEXT:  host.copy %[[W]] to %output1
// CHECK-NEXT:  host.copy %output2 to %output3
// CHECK-NEXT:  }
func.func @copies(%x: !t) -> (!t, !t, !t, !t) {
  %w = kiln.constant dense<1.0> : !t
  %y = kiln.launch @kernels::@k(%x) : (!t) -> !t
  return %x, %w, %y, %y : !t, !t, !t, !t
}

// CHECK-LABEL: host.entry @from_data
// CHECK:       host.arena %c0
// CHECK:       %[[LOADED:.*]] = host.load %input0[%c5] : i32
// CHECK:       %[[N:.*]] = arith.index_cast %[[LOADED]]
// CHECK:       host.slot 0
// CHECK:       host.slot 1
// CHECK:       %[[C:.*]] = host.slot 0
// CHECK-NOT:   host.copy
// CHECK:       host.publish 0 "output0" %[[C]] sizes(%[[N]])
func.func @from_data(%sizes: tensor<2x3xi32>) -> tensor<?xf32> {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %loaded = tensor.extract %sizes[%c1, %c2] : tensor<2x3xi32>
  %n = arith.index_cast %loaded : i32 to index
  %a = kiln.launch @kernels::@k() sizes(%n) : () -> tensor<?xf32>
  %b = kiln.launch @kernels::@k(%a) sizes(%n) : (tensor<?xf32>) -> tensor<?xf32>
  %c = kiln.launch @kernels::@k(%b) sizes(%n) : (tensor<?xf32>) -> tensor<?xf32>
  return %c : tensor<?xf32>
}

// CHECK-LABEL: host.entry @unproven
// CHECK:       host.assert %{{.*}}, "index {0} is out of range{{.*}}" [%c1, %size]
// CHECK:       host.assert %{{.*}}, "a size is {0} where {1} is needed" [%size, %c4]
// CHECK:       host.arena
func.func @unproven(%x: tensor<?xi64>) -> tensor<4xi64> {
  %c1 = arith.constant 1 : index
  %element = tensor.extract %x[%c1] : tensor<?xi64>
  %y = tensor.cast %x : tensor<?xi64> to tensor<4xi64>
  return %y : tensor<4xi64>
}
