# pip builds without a preset, so this finds what the default one names. It runs before project().

set(llvm /usr/lib/llvm-22)
list(APPEND CMAKE_PREFIX_PATH ${llvm})
# pip puts Python's own compiler in CXX, but Kiln is written for clang.
find_program(CMAKE_C_COMPILER NAMES clang clang-22 HINTS ${llvm}/bin REQUIRED)
find_program(CMAKE_CXX_COMPILER NAMES clang++ clang++-22 HINTS ${llvm}/bin REQUIRED)
find_program(ccache ccache)
if(ccache)
  set(CMAKE_CXX_COMPILER_LAUNCHER env
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ccache)
endif()
set(CMAKE_C_FLAGS_RELEASE -O2)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
add_link_options(-fuse-ld=lld)
set(KILN_STATIC ON CACHE BOOL "")
