# What `cmake --install` gives: the tools, Kiln::Runtime with its pkg-config file, Kiln::Compiler,
# and for plug-ins Kiln::Headers and Kiln::Driver.

include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Kiln)

install(TARGETS kiln kiln-opt COMPONENT Tools)

set_target_properties(kiln_runtime PROPERTIES EXPORT_NAME Runtime)
install(TARGETS kiln_runtime EXPORT KilnRuntime COMPONENT Runtime INCLUDES DESTINATION include)
install(EXPORT KilnRuntime NAMESPACE Kiln:: DESTINATION ${package} COMPONENT Runtime)
install(FILES include/kiln/Runtime/kiln.h include/kiln/Runtime/generate.h
  DESTINATION include/kiln/Runtime COMPONENT Runtime)
file(RELATIVE_PATH to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/kiln-runtime.pc.in kiln-runtime.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kiln-runtime.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT Runtime)

configure_file(cmake/KilnConfig.cmake.in KilnConfig.cmake @ONLY)
write_basic_package_version_file(KilnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/KilnConfig.cmake ${PROJECT_BINARY_DIR}/KilnConfigVersion.cmake
  DESTINATION ${package} COMPONENT Runtime)

get_property(libraries GLOBAL PROPERTY KILN_LIBRARIES)
set_target_properties(KilnCompiler PROPERTIES EXPORT_NAME Compiler)
set_target_properties(KilnMLIR PROPERTIES EXPORT_NAME Headers)
set_target_properties(KilnDriver PROPERTIES EXPORT_NAME Driver)
install(TARGETS ${libraries} KilnMLIR KilnRuntime KilnEmulator KilnDriver
  EXPORT KilnCompiler COMPONENT Compiler INCLUDES DESTINATION include)
install(EXPORT KilnCompiler NAMESPACE Kiln:: DESTINATION ${package} COMPONENT Compiler)
install(DIRECTORY include/ ${PROJECT_BINARY_DIR}/include/ DESTINATION include COMPONENT Compiler
  FILES_MATCHING PATTERN *.h PATTERN *.h.inc PATTERN *.td PATTERN *.pb.h EXCLUDE)
