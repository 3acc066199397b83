configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_subdirectory(Runtime)
add_subdirectory(Emulator)
add_subdirectory(Codegen/GPU)
