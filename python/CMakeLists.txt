# Assembles the package in build/python/kiln.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/kiln)

nanobind_add_module(_runtime NB_DOMAIN kiln NB_SUPPRESS_WARNINGS Generator.cpp Runtime.cpp)
target_link_libraries(_runtime PRIVATE KilnRuntime)
target_compile_definitions(_runtime PRIVATE KILN_VERSION="${PROJECT_VERSION}")

nanobind_add_module(_compiler NB_DOMAIN kiln NB_SUPPRESS_WARNINGS NOSTRIP Compiler.cpp)
target_link_libraries(_compiler PRIVATE KilnCompiler)

# Links, so that an edit to the Python source needs no build.
file(MAKE_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
foreach(file __init__.py _compile.py _compiler.pyi _errors.py _model.py _prune.py _runtime.pyi _specialise.py _torch backend.py llm nn.py py.typed)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kiln/${file}
       ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${file} SYMBOLIC)
endforeach()

# The metadata through which torch.compile finds its backend with no `import kiln`.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/kiln-${PROJECT_VERSION}.dist-info)
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml backend REGEX "^kiln = ")
string(REPLACE "\"" "" backend "${backend}")
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: kiln\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\n${backend}\n")
