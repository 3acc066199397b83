# minizip's archive suits a shared library too, so no build of Kiln needs it at run time.
find_library(KILN_MINIZIP NAMES libminizip.a minizip REQUIRED)
find_package(ZLIB REQUIRED)

kiln_library(KilnSession
  RandomInputs.cpp
  Session.cpp
  Tensor.cpp
  TensorFiles.cpp
  Tolerance.cpp
  Zip.cpp
  LINK KilnCompiler ${KILN_MINIZIP} ${ZLIB_LIBRARIES}
)
