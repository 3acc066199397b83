"""Times Kiln beside ONNX Runtime and PyTorch. Run it with `./dev bench`."""
