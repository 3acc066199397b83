"""Tests and times Kiln on a real GPU, with only the `kiln` binary, NumPy, ONNX and PyTorch."""
