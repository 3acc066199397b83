// RUN: kiln-opt %s --kiln-verify-kernels --verify-diagnostics

module { module @kernels {
  func.func @stack(%scratch: memref<?xi8>, %task: index) {
    %0 = memref.alloca() : memref<8xf32>
    return
  }

  func.func @heap(%scratch: memref<?xi8>, %task: index) {
    // expected-error @+1 {{kernel 'heap' uses the heap}}
    %0 = memref.alloc() : memref<8xf32>
    return
  }

  func.func @copy(%x: memref<8xf32>, %y: memref<8xf32>, %scratch: memref<?xi8>, %task: index) {
    // expected-error @+1 {{kernel 'copy' makes a copy}}
    memref.copy %x, %y : memref<8xf32> to memref<8xf32>
    return
  }

  func.func @caller(%scratch: memref<?xi8>, %task: index) {
    // expected-error @+1 {{kernel 'caller' calls a function}}
    call @stack(%scratch, %task) : (memref<?xi8>, index) -> ()
    return
  }

  // expected-error @+1 {{kernel 'strided' must take dense buffers and sizes}}
  func.func @strided(%x: memref<8xf32, strided<[2]>>, %scratch: memref<?xi8>, %task: index) {
    return
  }
} }
