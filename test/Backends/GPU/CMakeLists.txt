add_executable(kiln-layout-test LayoutTest.cpp)
target_link_libraries(kiln-layout-test PRIVATE KilnBackendGPU)
