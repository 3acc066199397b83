"""Runs the models in ../shared/cases, each a kind of fault that other compilers have shipped."""

import runpy
from pathlib import Path

import pytest
from onnx_support import OPT_LEVELS, assert_matches_reference

SOURCE = Path(__file__).parents[3] / "shared/cases/onnx_cases.py"
if not SOURCE.exists():
    pytest.skip("the shared cases are not beside this checkout", allow_module_level=True)
CASES = runpy.run_path(str(SOURCE))["CASES"]


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
@pytest.mark.parametrize("name", CASES)
def test_case(name, opt_level):
    assert_matches_reference(*CASES[name](), opt_level)
