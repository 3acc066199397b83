add_executable(kiln-opt kiln-opt.cpp)
target_link_libraries(kiln-opt PRIVATE KilnCompiler)
