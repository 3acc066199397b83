"""Rehearses the GPU benchmark at tiny sizes, on the stand-in driver."""

import json
import os
import subprocess
import sys

import pytest
from checkout import ROOT

DRIVER = ROOT / "build/test/Runtime/driver"


@pytest.mark.skipif(not DRIVER.exists(), reason="the stand-in driver needs cuda.h")
def test_results_and_tuning_records_reach_the_folder(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "--out", tmp_path]
    environment = os.environ | {"LD_LIBRARY_PATH": str(DRIVER)}
    steps = ["--steps", "benchmark", "tune", "--only", "w4-"]
    subprocess.run([*command, *steps], cwd=ROOT, env=environment, check=True)
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    engines = [result["engine"] for result in results if "error" in result]
    assert engines == ["Kiln", "cuBLAS, f16", "Kiln", "Kiln, tuned"]
    assert json.loads((tmp_path / "tuning.jsonl").read_text().splitlines()[0])["cpu"] == "sm_90a"
