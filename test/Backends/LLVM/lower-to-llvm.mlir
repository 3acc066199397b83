// RUN: kiln-opt %s --kiln-lower-to-llvm | FileCheck %s
// RUN: kiln compile %s --emit asm -o - | FileCheck %s --check-prefix=ASM --implicit-check-not=__trunc

module attributes {kiln.stage = "host", kiln.target = "avx2"} {
module @kernels {
  // CHECK-LABEL: llvm.func @kiln_relu(
  // CHECK-SAME:    %[[BUFFERS:[^:]*]]: !llvm.ptr, %[[SIZES:[^:]*]]: !llvm.ptr, %[[SCRATCH:[^:]*]]: !llvm.ptr, %[[TASK:[^:]*]]: i64)
  // CHECK:         getelementptr inbounds %[[BUFFERS]][0]
  // CHECK:         getelementptr inbounds %[[SIZES]][0]
  // CHECK:         getelementptr inbounds %[[SIZES]][1]
  // CHECK:         getelementptr inbounds %[[BUFFERS]][1]
  // CHECK:         llvm.call @relu.body({{.*}}, %[[SCRATCH]], %[[TASK]])
  // CHECK:       llvm.func internal @relu.body(%{{[^:]*}}: !llvm.ptr {llvm.noalias}
  // CHECK:         llvm.getelementptr inbounds
  // A masked access may start outside its buffer.
  // CHECK:         llvm.getelementptr %
  // CHECK-NEXT:    llvm.intr.masked.store
  // ASM-LABEL:   kiln_relu:
  // ASM-NOT:       vcmp
  // ASM:           vmaxps
  // ASM-NOT:       vcmp
  // ASM:           ret
  func.func @relu(%x: memref<?x8xf32>, %n: index, %y: memref<8xf32>, %scratch: memref<?xi8>, %task: index) {
    %c0 = arith.constant 0 : index
    %zero = arith.constant dense<0.0> : vector<8xf32>
    %0 = vector.load %x[%task, %c0] : memref<?x8xf32>, vector<8xf32>
    %1 = arith.maximumf %0, %zero : vector<8xf32>
    %mask = vector.create_mask %n : vector<8xi1>
    vector.maskedstore %y[%task], %mask, %1 : memref<8xf32>, vector<8xi1>, vector<8xf32>
    return
  }

  // CHECK-LABEL: llvm.func internal @maximum.body
  // CHECK:         llvm.fcmp "ogt"
  // CHECK:         llvm.fcmp "uno"
  // CHECK:         llvm.or
  func.func @maximum(%x: memref<f32>, %y: memref<f32>, %scratch: memref<?xi8>, %task: index) {
    %0 = memref.load %x[] : memref<f32>
    %1 = memref.load %y[] : memref<f32>
    %2 = arith.maximumf %0, %1 : f32
    memref.store %2, %y[] : memref<f32>
    return
  }

  // CHECK-LABEL: llvm.func internal @quotient.body
  // CHECK:         llvm.fdiv {{.*}} : vector<8xf64>
  // CHECK-NOT:     llvm.sdiv
  // CHECK:         llvm.return
  func.func @quotient(%x: memref<8xi32>, %y: memref<8xi32>, %scratch: memref<?xi8>, %task: index) {
    %0 = vector.load %x[%task] : memref<8xi32>, vector<8xi32>
    %1 = vector.load %y[%task] : memref<8xi32>, vector<8xi32>
    %2 = arith.divsi %0, %1 : vector<8xi32>
    vector.store %2, %y[%task] : memref<8xi32>, vector<8xi32>
    return
  }

  // CHECK-LABEL: llvm.func internal @bfloat.body
  // CHECK:         llvm.load {{.*}} -> vector<8xi16>
  // CHECK:         llvm.fmul {{.*}} : vector<8xf32>
  // CHECK-NOT:     llvm.fptrunc
  // CHECK:         llvm.return
  func.func @bfloat(%y: memref<8xbf16>, %scratch: memref<?xi8>, %task: index) {
    %three = arith.constant dense<3.0> : vector<8xbf16>
    %0 = vector.load %y[%task] : memref<8xbf16>, vector<8xbf16>
    %1 = arith.mulf %0, %three : vector<8xbf16>
    vector.store %1, %y[%task] : memref<8xbf16>, vector<8xbf16>
    return
  }

  // A kernel may share its name with the libm function that it calls.
  // CHECK-LABEL: llvm.func internal @erf.body
  // CHECK:         llvm.call @erf(
  func.func @erf(%y: memref<f64>, %scratch: memref<?xi8>, %task: index) {
    %0 = memref.load %y[] : memref<f64>
    %1 = math.erf %0 : f64
    memref.store %1, %y[] : memref<f64>
    return
  }

  // CHECK-LABEL: llvm.func internal @lanes.body
  // CHECK:         llvm.intr.masked.gather
  // CHECK:         llvm.intr.masked.scatter
  // CHECK:         llvm.intr.prefetch
  // CHECK:         llvm.intr.vector.reduce.fadd
  // CHECK-NOT:     unrealized_conversion_cast
  func.func @lanes(%x: memref<64xf32>, %scratch: memref<?xi8>, %task: index) {
    %c0 = arith.constant 0 : index
    %zero = arith.constant dense<0.0> : vector<8xf32>
    %spare = memref.view %scratch[%c0][] : memref<?xi8> to memref<8xf32>
    %lanes = vector.step : vector<8xindex>
    %mask = vector.constant_mask [5] : vector<8xi1>
    %0 = vector.gather %x[%task][%lanes], %mask, %zero
        : memref<64xf32>, vector<8xindex>, vector<8xi1>, vector<8xf32> into vector<8xf32>
    vector.scatter %spare[%c0][%lanes], %mask, %0 : memref<8xf32>, vector<8xindex>, vector<8xi1>, vector<8xf32>
    memref.prefetch %x[%task], read, locality<3>, data : memref<64xf32>
    %1 = vector.reduction <add>, %0 : vector<8xf32> into f32
    %2 = vector.from_elements %1, %1 : vector<2xf32>
    vector.store %2, %x[%c0] : memref<64xf32>, vector<2xf32>
    return
  }
}
}
