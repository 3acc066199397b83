"""The benchmark of kernels in Python."""
