add_subdirectory(kiln)
add_subdirectory(kiln-opt)
