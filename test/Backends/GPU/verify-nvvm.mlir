// RUN: kiln-opt %s --kiln-verify-nvvm --verify-diagnostics

module attributes {kiln.target = "sm_89"} { module @kernels {
  llvm.func @kiln_legal() attributes {kiln.threads = 1024, kiln.shared_bytes = 101376} {
    llvm.return
  }

  // expected-error @below {{needs the external symbol '__nv_expf'}}
  llvm.func @__nv_expf(f32) -> f32

  llvm.func @kiln_sine(%x: f32) {
    // expected-error @below {{kernel 'sine' uses llvm.intr.sin, which cannot run on a GPU}}
    %0 = llvm.intr.sin(%x) : (f32) -> f32
    llvm.return
  }

  llvm.func @kiln_leftover() {
    // expected-error @below {{kernel 'leftover' uses gpu.barrier}}
    gpu.barrier
    llvm.return
  }

  // expected-error @below {{needs 101377 bytes of shared memory, but sm_89 has 101376}}
  llvm.func @kiln_greedy() attributes {kiln.shared_bytes = 101377} {
    llvm.return
  }

  // expected-error @below {{has blocks of 2048 threads}}
  llvm.func @kiln_crowded() attributes {kiln.threads = 2048} {
    llvm.return
  }

  // expected-error @below {{needs a name of letters, digits and underscores}}
  llvm.func @kiln_a.b() {
    llvm.return
  }

  // expected-error @below {{func.func was left unlowered}}
  func.func private @forgotten()
} }
