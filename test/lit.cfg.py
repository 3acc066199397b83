"""Configures lit, which provides `config`, to run the .mlir and .test files under test/."""
# ruff: noqa: F821

import os

import lit.formats

config.name = "Kiln"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs", "python", "models"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(config.kiln_binary_dir, "test")
config.environment["PATH"] = os.pathsep.join(
    [os.path.join(config.kiln_binary_dir, "bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
config.substitutions.append(("%python", config.python))
config.environment["KILN_VERIFY"] = "1"
