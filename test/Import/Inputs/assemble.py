"""Writes the model that a file spells in ONNX's text syntax: assemble.py TEXT MODEL."""

import sys
from pathlib import Path

import onnx

onnx.save(onnx.parser.parse_model(Path(sys.argv[1]).read_text()), sys.argv[2])
