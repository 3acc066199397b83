"""Piper's and Kokoro's published files, against ONNX Runtime: `./dev test --models -k speech`."""

import shutil
import wave

import numpy as np
import onnx
import pytest
import scipy.signal
import transformers
from huggingface_hub import hf_hub_download
from numpy.linalg import norm

import kiln
from bench.speech import MODELS, PHONEMES, make_inputs, open_session
from examples import speak

TEXT = "/encoder/bert_encoder/Add_output_0"
DURATIONS, ROUNDED = "/encoder/predictor/ReduceSum_output_0", "/encoder/Round_output_0"
PITCH, ENERGY = "/encoder/F0_proj/Conv_output_0", "/encoder/N_proj/Conv_output_0"
SOURCE = "/decoder/decoder/generator/STFT_output_0"
STYLE = np.random.default_rng(0).normal(0, 0.15, (1, 256)).astype(np.float32)


@pytest.mark.parametrize("name", ["piper-medium", "piper-high"])
def test_piper_without_noise(name):
    path = hf_hub_download(*MODELS[name])
    model, reference = kiln.compile(path), open_session(path)
    for length in (1, 7, len(PHONEMES)):
        inputs = make_inputs(name, PHONEMES[:length])
        [expected] = reference.run(None, inputs)
        np.testing.assert_allclose(model(**inputs), expected, rtol=0, atol=1e-3, strict=True)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whisper_understands_the_example(tmp_path):
    text = "The quick brown fox jumps over the lazy dog. Then, it goes home."
    speak.main(text, tmp_path / "speech.wav", speak.VOICE, seed=0)
    with wave.open(str(tmp_path / "speech.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
        samples = scipy.signal.resample_poly(samples, 16000, sound.getframerate())
    heard = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")(samples)
    assert list(filter(str.isalpha, heard["text"].lower())) == list(
        filter(str.isalpha, text.lower())
    )


def expose(folder, name, outputs, given):
    """A copy of the model that returns the tensors `outputs`, and takes those of `given`."""
    model = onnx.load(hf_hub_download(*MODELS[name]))
    for node in model.graph.node:
        if node.output[0] in given:
            node.output[0] += "_unused"
    for tensor, value in given.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor, 1, value.shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in outputs if x != "waveform")
    onnx.save(model, path := str(folder / f"{name}.onnx"))
    return path


def make_phrase(start=0):
    return make_inputs("kokoro", PHONEMES[start : start + 22]) | {"style": STYLE}


def run_kokoro(folder, outputs, given):
    """Kiln's and ONNX Runtime's values of `outputs`, with other tensors replaced by `given`."""
    path, inputs = expose(folder, "kokoro", outputs, given), make_phrase() | given
    expected = dict(zip(outputs, open_session(path).run(outputs, inputs), strict=True))
    return kiln.compile(path).run(inputs), expected


def get_decibels(waveform):
    magnitudes = abs(scipy.signal.stft(waveform.ravel(), nperseg=1024, noverlap=768)[2])
    return 20 * np.log10(magnitudes + 1e-4).ravel()


@pytest.fixture(scope="module")
def kokoro(tmp_path_factory):
    outputs = ["waveform", TEXT, DURATIONS, ROUNDED, PITCH, ENERGY, SOURCE]
    return run_kokoro(tmp_path_factory.mktemp("kokoro"), outputs, {})


def test_kokoro_before_the_oscillator(kokoro):
    actual, expected = kokoro
    for tensor in (TEXT, DURATIONS, PITCH, ENERGY):
        assert norm(actual[tensor] - expected[tensor]) < 1e-4 * norm(expected[tensor])


def test_kokoro_after_the_oscillator(kokoro, tmp_path):
    """The phases of the source's nearly empty bins are rounding noise, so both get the same."""
    actual, expected = run_kokoro(tmp_path, ["waveform"], {SOURCE: kokoro[1][SOURCE]})
    assert norm(actual["waveform"] - expected["waveform"]) < 1e-3 * norm(expected["waveform"])


def test_the_spectrogram_of_kokoro(kokoro):
    assert np.corrcoef(*(get_decibels(outputs["waveform"]) for outputs in kokoro))[0, 1] > 0.9


def test_quantised_kokoro_is_as_near_to_f32_as_under_onnx_runtime(tmp_path):
    """Both get the durations of f32, as one frame more would shift all that follows.

    In one phrase either engine's error may be twice the other's, so those of several add up.
    """
    tensors, phrases = ["waveform", TEXT, PITCH, ENERGY], [make_phrase(n) for n in range(30)]
    exact = open_session(expose(tmp_path, "kokoro", [ROUNDED, *tensors], {}))
    truths = [exact.run([ROUNDED, *tensors], phrase) for phrase in phrases]
    path = expose(tmp_path, "kokoro-int8", tensors, {ROUNDED: truths[0][0]})
    model, reference = kiln.compile(path), open_session(path)
    errors = {tensor: [] for tensor in tensors}
    for phrase, (durations, *truth) in zip(phrases, truths, strict=True):
        inputs = phrase | {ROUNDED: durations}
        actual, expected = model.run(inputs), reference.run(tensors, inputs)
        for tensor, theirs, right in zip(tensors, expected, truth, strict=True):
            view = get_decibels if tensor == "waveform" else np.ravel
            errors[tensor].append([norm(view(x) - view(right)) for x in (actual[tensor], theirs)])
    for tensor, pairs in errors.items():
        ours, theirs = norm(pairs, axis=0)
        assert ours < 1.25 * theirs, tensor
