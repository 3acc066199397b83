// The runtime as one object file, and its C headers, for Library.cpp.

  .section .rodata
  .globl kilnRuntimeObject, kilnRuntimeObjectBytes, kilnRuntimeHeaders
  .hidden kilnRuntimeObject, kilnRuntimeObjectBytes, kilnRuntimeHeaders

  .balign 8
kilnRuntimeObjectBytes:
  .quad kilnRuntimeHeaders - kilnRuntimeObject
kilnRuntimeObject:
  .incbin "Runtime.o"
kilnRuntimeHeaders:
  .incbin "kiln/Runtime/kiln.h"
  .incbin "kiln/Runtime/generate.h"
  .byte 0

  .section .note.GNU-stack, "", %progbits
