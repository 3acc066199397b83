"""Kiln outside its own tree: as a library that holds a model, and once installed."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from toys import kiln_cli

import kiln

ROOT = Path(__file__).parents[2]
LLVM = Path("/usr/lib/llvm-22/bin")
DIGITS = ROOT / "examples/digits/digits.onnx"


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def save_scaling(path, factor, name="x", dim="n"):
    """y = x @ (factor * I), with enough weights that their alignment matters."""
    weights = numpy_helper.from_array(factor * np.eye(64, dtype=np.float32), "w")
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [dim, 64]) for n in [name, "y"])
    graph = helper.make_graph([helper.make_node("MatMul", [name, "w"], ["y"])], "g", [x], [y])
    graph.initializer.append(weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


BOTH = """
#include "twice.h"
#include "thrice.h"
#include <stdio.h>

static float x[4000][64], y[4000][64];

#define RUN(name, NAME) {                                                   \\
    name##_model *model;                                                    \\
    name##_context *context;                                                \\
    name##_context_options options = {sizeof options, 2, 0};                \\
    int64_t dims[] = {4000, 64};                                            \\
    name##_tensor input = {NULL, NAME##_F32, 2, dims, x};                   \\
    name##_buffer output = {y, sizeof y};                                   \\
    if (name##_load(NULL, &model) || name##_model_verify_weights(model) ||  \\
        name##_context_create(model, &options, &context) ||                 \\
        name##_context_set_inputs(context, 0, &input, 1) ||                 \\
        name##_context_run(context, &output, 1))                            \\
      return puts(name##_last_error()), 1;                                  \\
    printf("%g\\n", y[3999][5]);                                             \\
    name##_context_destroy(context);                                        \\
    name##_model_destroy(model);                                            \\
  }

int main(void) {
  x[3999][5] = 7;
  RUN(twice, TWICE)
  RUN(thrice, THRICE)
  return 0;
}
"""


@pytest.mark.parametrize("language", ["c", "c++"])
def test_two_libraries_link_into_one_program(language):
    save_scaling("2.onnx", 2, name='x */ "\\\n#error escaped', dim="n??/")
    save_scaling("3.onnx", 3)
    kiln_cli("compile", "2.onnx", "--emit", "shared", "-o", "libtwice.so")
    kiln_cli("compile", "3.onnx", "--emit", "shared", "-o", "libother.so", "--name", "thrice")
    Path("both.c").write_text(BOTH)
    flags = ["-Wall", "-Werror", "-trigraphs", "-L.", "-ltwice", "-lother", "-Wl,-rpath,$ORIGIN"]
    run(LLVM / "clang", "-x", language, "both.c", "-o", "both", *flags)
    assert run("./both").split() == ["14", "21"]


WALK = """
!t = tensor<f32>
func.func @main(%old: !t {kiln.name = "place", kiln.state = dense<10.0> : !t})
    -> (!t, !t {kiln.name = "place", kiln.state}) {
  %key = composite.random_key : () -> tensor<ui64>
  %step = composite.random_uniform %key : (tensor<ui64>) -> !t
  %new = kiln.add %old, %step : (!t, !t) -> !t
  return %new, %new : !t, !t
}"""

WALKER = r"""
#include "walk.h"
#include <stdio.h>

static int step(walk_context *context) {
  float place;
  walk_buffer output = {&place, sizeof place};
  return walk_context_set_inputs(context, 0, NULL, 0) || walk_context_run(context, &output, 1) ||
         printf("%.9g\n", place) < 0;
}

int main(void) {
  walk_model *model;
  walk_context *context;
  return walk_load(NULL, &model) || walk_model_get_seed(model) != 3 ||
         walk_context_create(model, NULL, &context) || step(context) || step(context) ||
         walk_context_reset_state(context, 0) || walk_model_set_seed(model, 4) || step(context);
}
"""


def test_a_library_has_its_state_and_seed():
    Path("walk.mlir").write_text(WALK)
    Path("walker.c").write_text(WALKER)
    kiln_cli("compile", "walk.mlir", "--seed=3", "--emit", "shared", "-o", "libwalk.so")
    run(LLVM / "clang", "walker.c", "-o", "walker", "-L.", "-lwalk", "-Wl,-rpath,$ORIGIN")
    first, second = (kiln.compile("walk.mlir", seed=seed) for seed in (3, 4))
    places = np.float32(run("./walker").split())
    np.testing.assert_array_equal(places, [first(), first(), second()])
    assert 10 < places[0] < places[1] < 12


def test_both_kinds_of_library_have_the_emulator():
    save_scaling("gpu.onnx", 2)
    kiln_cli("compile", "gpu.onnx", "--target", "sm_80", "-o", "gpu.kiln")
    kiln_cli("compile", "gpu.onnx", "--target", "sm_80", "--emit", "shared", "-o", "libgpu.so")
    own, shared = ctypes.CDLL("./libgpu.so"), ctypes.CDLL(ROOT / "build/lib/libkiln_runtime.so")
    model = ctypes.c_void_p()
    assert own.gpu_load(b"emulator", ctypes.byref(model)) == 0
    own.gpu_model_destroy(model)
    assert shared.kiln_model_load_file_on(b"gpu.kiln", b"emulator", ctypes.byref(model)) == 0
    shared.kiln_model_destroy(model)


def test_a_library_needs_only_the_system_and_exports_only_its_own_names():
    kiln_cli("compile", DIGITS, "--emit", "shared", "-o", "libdigits.so")
    needed = run(LLVM / "llvm-readobj", "--needed-libs", "libdigits.so").split("[")[1].split()[:-1]
    system = ("libc.", "libm.", "libdl.", "libpthread.", "libstdc++.", "libgcc_s.", "ld-linux")
    assert needed and all(name.startswith(system) for name in needed)
    names = run(LLVM / "llvm-nm", "-Dj", "--defined-only", "libdigits.so").split()
    assert {"digits_load", "digits_context_run", "digits_generator_step"} <= set(names)
    assert all(name.startswith("digits_") for name in names)
    assert 'input  "image": f32[' in Path("digits.h").read_text()


@pytest.mark.parametrize("name", ["kiln", "2x", "a-b", "../up", "a\nb"])
def test_a_name_must_be_an_identifier(name):
    kiln_cli("compile", DIGITS, "--emit", "shared", "-o", "lib.so", "--name", name, status=2)


def test_a_library_for_another_architecture_is_refused():
    target = "neon" if os.uname().machine == "x86_64" else "avx2"
    arguments = ["--emit", "shared", "-o", "libx.so", "--target", target]
    assert "such a machine" in kiln_cli("compile", DIGITS, *arguments, status=1).stderr
    assert not list(Path().iterdir())


def test_the_runtime_is_under_a_megabyte():
    assert (ROOT / "build/lib/libkiln_runtime.so").stat().st_size < 1_000_000


def build_example(name, prefix, *targets):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld"]
    compilers = {"CC": str(LLVM / "clang"), "CXX": str(LLVM / "clang++")}
    run("cmake", "-GNinja", "-S", ROOT / "examples" / name, "-B", name, *options, **compilers)
    return run("ninja", "-C", name, *targets)


def test_the_examples_build_against_an_installed_kiln(tmp_path):
    prefix = tmp_path / "prefix"
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    build_example("embed", prefix)
    assert "conv" in run("embed/compile", DIGITS, "digits.kiln")

    image = np.random.default_rng(0).random((1, 1, 28, 28), np.float32)
    image.tofile("image.bin")
    (scores,) = onnxruntime.InferenceSession(DIGITS).run(None, {"image": image})
    folder = next(prefix.rglob("kiln-runtime.pc")).parent
    flags = run("pkg-config", "--cflags", "--libs", "kiln-runtime", PKG_CONFIG_PATH=str(folder))
    run(LLVM / "clang", ROOT / "examples/embed/classify.c", "-o", "classify", *flags.split())
    for program in ["embed/classify", "./classify"]:
        words = run(program, "digits.kiln", "image.bin", LD_LIBRARY_PATH=str(folder.parent)).split()
        assert words[1] == f"{scores.argmax()},"
        assert float(words[3]) == pytest.approx(scores.max(), rel=1e-4)

    assert "Passed: 1" in build_example("plugin", prefix, "check")

    build_example("target", prefix)
    plugins = ["--target-plugin=target/libToyTarget.so", "--driver-plugin=target/libToyDriver.so"]
    run(prefix / "bin/kiln", "check", DIGITS, "--target", "toy", *plugins)
