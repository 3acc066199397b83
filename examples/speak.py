"""Speaks a text in one of Piper's voices, and writes a WAV file. Needs the espeak-ng command."""

import argparse
import json
import re
import shutil
import subprocess
import unicodedata
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import kiln

VOICE = "en_US-ljspeech-medium"
PAUSE_SECONDS = 0.2


def find_voice(voice: str) -> tuple[str, dict[str, Any]]:
    """The model's path and its settings. A name such as `VOICE` is downloaded."""
    if parts := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice):
        locale, language, speaker, quality = parts.groups()
        file = f"{language}/{locale}/{speaker}/{quality}/{voice}.onnx"
        hf_hub_download("rhasspy/piper-voices", f"{file}.json")
        voice = hf_hub_download("rhasspy/piper-voices", file)
    return voice, json.loads(Path(f"{voice}.json").read_bytes())


def pronounce(text: str, language: str) -> Iterator[str]:
    """The phonemes of each sentence, with the punctuation that espeak-ng would drop."""
    command = ["espeak-ng", "-q", "--ipa", "-v", language]
    for sentence in re.split(r"(?<=[.!?])\s+", text.strip()):
        spoken = []
        for clause in re.split(r"(?<=[,;:])\s+", sentence):
            words = subprocess.check_output(command, input=clause, encoding="utf-8").split()
            spoken.append(" ".join(words) + (clause[-1] if clause.endswith((*",;:.!?",)) else ""))
        yield unicodedata.normalize("NFD", " ".join(spoken))


def speak(model: kiln.Model, settings: dict[str, Any], phonemes: str) -> np.ndarray[Any, Any]:
    table, inference = settings["phoneme_id_map"], settings["inference"]
    known = [phoneme for phoneme in phonemes if phoneme in table]
    ids = [id for symbol in "_".join(["^", *known, "$"]) for id in table[symbol]]
    scales = [inference[name] for name in ("noise_scale", "length_scale", "noise_w")]
    speaker = {"sid": [0]} if settings["num_speakers"] > 1 else {}
    return np.ravel(model(input=[ids], input_lengths=[len(ids)], scales=scales, **speaker))


def main(text: str, output: Path, voice: str, seed: int | None) -> None:
    path, settings = find_voice(voice)
    model = kiln.compile(path, seed=seed)
    rate = settings["audio"]["sample_rate"]
    pieces = []
    for phonemes in pronounce(text, settings["espeak"]["voice"]):
        pieces += [speak(model, settings, phonemes), np.zeros(int(rate * PAUSE_SECONDS))]
    samples = np.concatenate(pieces)
    with output.open("wb") as file, wave.open(file) as sound:
        sound.setparams((1, 2, rate, len(samples), "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    print(f"{output}: {len(samples) / rate:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog='example: ./dev python examples/speak.py "Hello there."'
    )
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--voice", default=VOICE, help="a name on the hub, or an .onnx file")
    parser.add_argument("--seed", type=int, help="the same one gives the same delivery")
    arguments = parser.parse_args()
    if not shutil.which("espeak-ng"):
        parser.error("espeak-ng is not installed; on Debian, run apt install espeak-ng")
    main(**vars(arguments))
