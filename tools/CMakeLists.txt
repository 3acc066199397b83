add_subdirectory(kiln-opt)
