"""Runs each libFuzzer target on its quick seeds, so that none of them rots between real runs."""

import subprocess

import pytest
import toys
from fuzz_seeds import SEEDS, write_seeds


@pytest.mark.parametrize("reader", SEEDS)
def test_seeds_pass(tmp_path, reader):
    write_seeds(reader, tmp_path, thorough=False)
    seeds = list(tmp_path.iterdir())
    fuzzer = toys.ROOT / f"build/bin/kiln-fuzz-{reader}"
    result = subprocess.run([fuzzer, *seeds], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Executed ") == len(seeds) > 2
