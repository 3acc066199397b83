"""Configures lit, which provides `config`, to run the .mlir and .test files under test/."""

import os
from pathlib import Path

import lit.formats

build = Path(config.kiln_binary_dir)

config.name = "Kiln"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs", "compatibility", "python", "models", "torch"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(build / "test")
config.environment["PATH"] = os.pathsep.join(
    [str(build / "bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
config.environment["KILN_VERIFY"] = "1"
# For the sanitize preset: LLVM's own library hands out memory that its headers have poisoned.
config.environment["ASAN_OPTIONS"] = "allow_user_poisoning=0"
config.environment["KILN_CACHE_DIR"] = str(build / "test/cache")
config.substitutions.append(("%python", config.python))
config.substitutions.append(("%lib", str(build / "lib")))
