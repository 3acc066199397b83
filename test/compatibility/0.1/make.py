"""Wrote this folder's binary files and tuning record, once, with the release's `kiln`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx

# Legal on the target, and never the cost model's choice.
SCHEDULE = "#kiln.schedule<contraction, tile = [1, 8], task = [7, 16], unroll = 3>"


def kiln(command):
    subprocess.run(["kiln", *command.split()], check=True)


x = np.cos(np.arange(7 * 12)).reshape(7, 12).astype(np.float32)
w = np.sin(np.arange(12 * 20)).reshape(12, 20)
y = np.maximum(x @ w, 0).astype(np.float32)
np.savez("inputs.npz", x=x, count=np.int64(3))
np.savez("expected.npz", y=y, first=y[:, :3])

product = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    product (float[batch, 12] x) => (float[batch, 20] y) { y = MatMul(x, w) }""")
product.graph.initializer.append(onnx.numpy_helper.from_array(w.astype(np.float32), "w"))
onnx.save(product, "product.onnx")

kiln("compile model.mlir -o model.kiln --tuning none --target x86-64,avx2,neon")
kiln("compile model.mlir -o gpu.kiln --tuning none --target sm_80")
kiln("compile language.mlir -o language.kiln --tuning none --target x86-64,neon")

kiln("tune model.mlir --tuning tuning.jsonl --target x86-64 --input inputs.npz --budget 0.001")
records = map(json.loads, Path("tuning.jsonl").read_text().splitlines())
(record,) = (record for record in records if "matmul" in record["kernel"])
Path("tuning.jsonl").write_text(json.dumps(record | {"schedule": SCHEDULE}) + "\n")
Path("tuning.jsonl.lock").unlink()
