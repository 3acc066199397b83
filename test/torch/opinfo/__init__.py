"""Runs the samples of PyTorch's own operator tests through both routes, beside eager."""
