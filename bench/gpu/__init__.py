"""Tests and times Kiln on a real GPU, from a checkout or from what `./dev gpu-kit` packs."""
