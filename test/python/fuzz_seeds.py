"""Writes the files that a libFuzzer target starts from: `fuzz_seeds.py TARGET FOLDER`."""

import io
import struct
import sys
import tempfile
import warnings
from itertools import chain, product
from pathlib import Path

import numpy as np
import onnx
import test_control_flow as control_flow
import test_onnx_operators as operators
import test_quantized_files as quantized
import toys
from onnx.backend.test.loader import load_model_tests
from onnx_support import Fed, floats, parse, single_node
from random_graphs.steps import generate
from test_generation import save_attention_model

import kiln

LARGEST_SEED = 16384


def random_models(count):
    return (generate(seed).finish() for seed in range(count))


def with_constant_inputs(case):
    """Most operands that are sizes or axes are constants in real models."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for declared, value in list(zip(model.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if isinstance(value, np.ndarray | np.generic) and value.size <= 16:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
    return model


def with_dynamic_inputs(model):
    for declared in model.graph.input[:1]:
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            dim.dim_param = f"d{axis}"
    return model


def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for case in cases:
        yield case.model
        yield with_constant_inputs(case)
        yield with_dynamic_inputs(with_constant_inputs(case))


def operator_tests():
    """What the node tests leave out: old opsets and ONNX Runtime's own operators."""
    cases = [*operators.OLD_OPSETS, *operators.WINDOWS, *operators.INDEXING, *operators.PRODUCTS]
    cases = [case.values for case in [*cases, *operators.FUSED]]
    for op, *rest in (case.values for case in quantized.OPERATORS):
        cases.append((f"com.microsoft.{op}", *rest))
    packed = [Fed(floats(2, 32)), np.ones((3, 2, 8), np.uint8), floats(6)]
    cases.append(("com.microsoft.MatMulNBits", packed, {"K": 32, "N": 3, "block_size": 16}))
    for (op, operands, attributes), dynamic in product(cases, [False, True]):
        yield single_node(op, operands, dynamic=dynamic, **attributes)[0]
    yield parse(control_flow.GROWING)


def onnx_seeds(thorough):
    models = [random_models(300), node_tests()] if thorough else [random_models(10)]
    return (model.SerializeToString() for model in chain(operator_tests(), *models))


def artifact_seeds(thorough):
    """Whole files, and their metadata alone."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [save_attention_model(Path(folder, "language.kiln"))]
        sources = [parse(control_flow.GROWING), *random_models(40 if thorough else 0)]
        builds = [(source, "native") for source in sources]
        builds.append((toys.ROOT / "examples/matmul.mlir", "sm_90a,native"))
        for number, (source, target) in enumerate(builds):
            paths.append(Path(folder, f"{number}.kiln"))
            kiln.compile(source, target=target, device="cpu").save(paths[-1])
        for file in map(Path.read_bytes, paths):
            (metadata_bytes,) = struct.unpack_from("<Q", file, 24)
            yield file
            yield file[56 : 56 + metadata_bytes]


def tensors_seeds(thorough):
    arrays = [toys.extremes(dtype) for dtype in toys.DTYPES]
    matrix = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for array in [*arrays, matrix, matrix.T, matrix.astype(">f8"), matrix[:0], matrix[0, 0, 0]]:
        for save in np.save, np.savez, np.savez_compressed:
            file = io.BytesIO()
            save(file, array)
            yield file.getvalue()
    for array in [*arrays, matrix]:
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        yield onnx.numpy_helper.from_array(array, "raw").SerializeToString()
        yield onnx.helper.make_tensor("listed", element, array.shape, array).SerializeToString()


SEEDS = {"artifact": artifact_seeds, "onnx": onnx_seeds, "tensors": tensors_seeds}


def write_seeds(target, folder, thorough):
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target](thorough)):
        if len(seed) <= LARGEST_SEED:
            (folder / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    write_seeds(sys.argv[1], Path(sys.argv[2]), thorough=True)
