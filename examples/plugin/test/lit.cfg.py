import os

import lit.formats

given = lit_config.params
config.name = "ApproximateGelu"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_exec_root = given["output"]
config.environment["PATH"] = os.pathsep.join([given["tools"], os.environ["PATH"]])
config.substitutions += [("%kiln-opt", given["opt"]), ("%plugin", given["plugin"])]
