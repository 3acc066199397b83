add_executable(kiln-opt kiln-opt.cpp)
target_link_libraries(kiln-opt PRIVATE KilnCompiler)
# A plug-in finds Kiln's code here.
if(NOT KILN_STATIC)
  set_target_properties(kiln-opt PROPERTIES ENABLE_EXPORTS ON)
endif()
