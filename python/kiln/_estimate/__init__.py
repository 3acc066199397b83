"""Predicts a model's time and memory from the compiler's counts, without running it."""
