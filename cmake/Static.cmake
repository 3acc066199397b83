# Links LLVM and libarchive from their archives, for the wheel, the GPU kit and tools that need only
# the C library. That one stays shared, since kernels and the CUDA driver are loaded with dlopen.

find_package(ZLIB REQUIRED)
find_library(KILN_ZSTD libzstd.a REQUIRED)

# The installed static targets still depend on the shared libLLVM, so the archives are named as
# files. lld takes from them only what is used, in any order.
file(GLOB KILN_MLIR_LIBRARIES ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)
list(APPEND KILN_MLIR_LIBRARIES ZLIB::ZLIB ${KILN_ZSTD})
set(KILN_LLD_LIBRARIES ${LLVM_LIBRARY_DIR}/liblldELF.a ${LLVM_LIBRARY_DIR}/liblldCommon.a)

set(KILN_MLIR_LINK_OPTIONS -s LINKER:--gc-sections,--as-needed)
# Debian has no archive of Polly. Only lld's link-time optimisation calls it, which Kiln never uses.
list(APPEND KILN_MLIR_LINK_OPTIONS LINKER:--defsym=_Z18getPollyPluginInfov=0)

# lld also registers every back end for that purpose, which would double the size. So the others
# are left out, and their functions become one that is harmless to repeat.
set(unused_targets ${LLVM_TARGETS_TO_BUILD})
list(REMOVE_ITEM unused_targets AArch64 NVPTX X86)
foreach(target IN LISTS unused_targets)
  list(FILTER KILN_MLIR_LIBRARIES EXCLUDE REGEX "/libLLVM${target}(Asm[A-Za-z]+|CodeGen|Desc|Info)\\.a$")
  foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
    list(APPEND KILN_MLIR_LINK_OPTIONS
      LINKER:--defsym=LLVMInitialize${target}${part}=LLVMInitializeX86TargetInfo)
  endforeach()
endforeach()

find_library(KILN_ARCHIVE libarchive.a REQUIRED)
find_library(KILN_LZMA liblzma.a REQUIRED)
# Debian's archive of bzip2 cannot go into a shared library.
if(KILN_STATIC AND NOT SKBUILD)
  find_library(KILN_BZIP2 libbz2.a REQUIRED)
else()
  find_library(KILN_BZIP2 bz2 REQUIRED)
endif()
set(KILN_ARCHIVE_LIBRARIES ${KILN_ARCHIVE} ${KILN_BZIP2} ${KILN_LZMA} ${KILN_ZSTD} ZLIB::ZLIB)
# libarchive calls Nettle only once it has a passphrase, which Kiln never gives.
foreach(function aes128_encrypt aes128_set_encrypt_key aes192_encrypt aes192_set_encrypt_key
    aes256_encrypt aes256_set_encrypt_key hmac_sha1_digest hmac_sha1_set_key hmac_sha1_update
    pbkdf2_hmac_sha1)
  list(APPEND KILN_MLIR_LINK_OPTIONS LINKER:--defsym=nettle_${function}=0)
endforeach()
