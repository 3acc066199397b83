"""Times published text-to-speech models beside ONNX Runtime: `./dev python -m bench.speech`."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import kiln
from bench.workloads import Arrays

PIPER, KOKORO = "rhasspy/piper-voices", "onnx-community/Kokoro-82M-v1.0-ONNX"
MODELS = {
    "piper-medium": (PIPER, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "piper-high": (PIPER, "en/en_GB/cori/high/en_GB-cori-high.onnx"),
    "kokoro": (KOKORO, "onnx/model.onnx"),
    "kokoro-int8": (KOKORO, "onnx/model_quantized.onnx"),
}
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def make_inputs(name: str, phonemes: str = PHONEMES) -> Arrays:
    """Piper's noise is set to zero, and Kokoro has the neutral style."""
    repository, file = MODELS[name]
    if repository == PIPER:
        table = json.loads(Path(hf_hub_download(PIPER, f"{file}.json")).read_bytes())
        ids = [table["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{phonemes}$")]
        scales = np.array([0, 1, 0], np.float32)
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
    table = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    ids = [table["model"]["vocab"][symbol] for symbol in f"${phonemes}$"]
    style, speed = np.zeros((1, 256), np.float32), np.ones(1, np.float32)
    return {"input_ids": np.array([ids]), "style": style, "speed": speed}


def open_session(path: str, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads would otherwise spin on through Kiln's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(name: str, threads: int, rounds: int) -> str:
    path, inputs = hf_hub_download(*MODELS[name]), make_inputs(name)
    ours = partial(kiln.compile(path, threads=threads).run, inputs)
    theirs = partial(open_session(path, threads).run, None, inputs)
    _, *times = [(time_call(ours), time_call(theirs)) for _ in range(1 + rounds)]
    seconds = statistics.median(own for own, _ in times)
    ratio = statistics.median(peer / own for own, peer in times)
    return f"{name}, {threads} threads: {seconds * 1000:.0f} ms, {ratio:.2f}x ONNX Runtime"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for model in arguments.models:
        for count in arguments.threads:
            print(compare(model, count, arguments.rounds), flush=True)
