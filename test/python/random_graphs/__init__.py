"""Seeded random ONNX graphs, and the check that every way of running one agrees."""
