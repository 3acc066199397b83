// The context switch, for x86-64 and AArch64, and the memory of stacks.

#include "Fiber.h"

#include "kiln/Runtime/Support.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#if defined(__x86_64__)
// Six registers, the return address, and the one that `start` would return to.
constexpr size_t savedWords = 8, returnWord = 6;
asm(R"(
  .pushsection .text
  .globl kilnSwitchFiber
  .hidden kilnSwitchFiber
  .type kilnSwitchFiber, @function
kilnSwitchFiber:
  .irp r, rbx, rbp, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbp, rbx
  pop %\r
  .endr
  mov %rdx, %rdi
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr size_t savedWords = 20, returnWord = 11;
asm(R"(
  .pushsection .text
  .macro kiln_registers op
  \op x19, x20, [sp, 0]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  .p2align 2
  .globl kilnSwitchFiber
  .hidden kilnSwitchFiber
  .type kilnSwitchFiber, %function
kilnSwitchFiber:
  sub sp, sp, 160
  kiln_registers stp
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  kiln_registers ldp
  add sp, sp, 160
  mov x0, x2
  ret
  .popsection
)");
#endif

namespace kiln::emulator {

void *makeFiber(char *top, void (*start)(void *)) {
  uintptr_t *saved = reinterpret_cast<uintptr_t *>(top) - savedWords;
  std::fill_n(saved, savedWords, 0);
  saved[returnWord] = reinterpret_cast<uintptr_t>(start);
  return saved;
}

Stacks::~Stacks() {
  if (start)
    munmap(start, capacity);
}

kiln_status Stacks::reserve(size_t bytes) {
  if (bytes <= capacity)
    return KILN_OK;
  void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED)
    return runtime::fail(KILN_OUT_OF_MEMORY, "the emulator cannot reserve ",
                         bytes, " bytes for the stacks of a block");
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  if (start)
    munmap(start, capacity);
  start = static_cast<char *>(pages);
  capacity = bytes;
  return KILN_OK;
}

} // namespace kiln::emulator
