"""The sweep of single ONNX operators, which `./dev bench operators` runs."""
