add_subdirectory(Dialect)
add_subdirectory(Graph)
add_subdirectory(Runtime)
