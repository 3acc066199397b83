"""Times Kiln beside ONNX Runtime and PyTorch. Run it with `./dev bench`."""

import os

# Compile times are cold ones, here and in every child process.
os.environ["KILN_CACHE_SIZE"] = "0"
