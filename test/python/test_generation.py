"""The generation loop, on language models that are written in MLIR and so need no PyTorch."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mlir_support import compile_text

import kiln

VOCABULARY, CONTEXT, FEATURES, BLOCK, END = 50, 200, 16, 16, 49

rng = np.random.default_rng(0)
EMBEDDINGS = rng.standard_normal((VOCABULARY, FEATURES), np.float32)
PLACES = rng.standard_normal((CONTEXT, FEATURES), np.float32)
HEAD = rng.standard_normal((FEATURES, VOCABULARY), np.float32)
PROMPTS = [rng.integers(0, VOCABULARY, length).tolist() for length in (1, 70, 16, 5, 33, 17, 2)]


def constant(array):
    shape = "x".join(map(str, array.shape))
    return f'kiln.constant dense<"0x{array.tobytes().hex()}"> : tensor<{shape}xf32>'


def save_model(path, vocabulary, body, state="", **options):
    """`body` defines %logits, and with a `state` type turns %old into %new."""
    kept = f'{state} {{kiln.name = "cache", kiln.state}}'
    lists = ("tokens", "positions", "sequences", "sampled")
    arguments = [f'%{name}: tensor<?xi32> {{kiln.name = "{name}"}}' for name in lists]
    arguments += ['%table: tensor<?x?xi32> {kiln.name = "table"}', *[f"%old: {kept}"] * bool(state)]
    logits = f"tensor<?x{vocabulary}xf32>"
    text = f"""
    module attributes {{kiln.properties = {{llm.context_length = "{CONTEXT}",
                        llm.block_tokens = "{BLOCK}", llm.end_tokens = "{END}"}}}} {{
      func.func @main({", ".join(arguments)}) -> ({logits} {f", {kept}" * bool(state)}) {{
        {body}
        return {f"%logits, %new : {logits}, {state}" if state else f"%logits : {logits}"}
      }}
    }}"""
    compile_text(text, **options).save(path)
    return path


def save_attention_model(path, **options):
    cache, rows = f"tensor<?x2x{FEATURES}x{BLOCK}xf32>", f"tensor<?x{FEATURES}xf32>"
    heads, places = "tensor<?x2x8xf32>", "tensor<?x?xi32>, tensor<?xi32>, tensor<?xi32>"
    body = f"""
      %embeddings = {constant(EMBEDDINGS)}
      %places = {constant(PLACES)}
      %head = {constant(HEAD)}
      %c0 = arith.constant 0 : index
      %n = tensor.dim %tokens, %c0 : tensor<?xi32>
      %e = kiln.gather %embeddings, %tokens axis 0 : (tensor<50x16xf32>, tensor<?xi32>) -> {rows}
      %p = kiln.gather %places, %positions axis 0 : (tensor<200x16xf32>, tensor<?xi32>) -> {rows}
      %x = kiln.add %e, %p : ({rows}, {rows}) -> {rows}
      %q = kiln.reshape %p to [%n, 2, 8] : {rows} -> {heads}
      %k = kiln.reshape %e to [%n, 2, 8] : {rows} -> {heads}
      %v = kiln.reshape %x to [%n, 2, 8] : {rows} -> {heads}
      %new = kiln.cache_write %old, %k, %v at %table, %sequences, %positions
          : ({cache}, {heads}, {heads}, {places}) -> {cache}
      %a = kiln.paged_attention %q, %new at %table, %sequences, %positions scale 1.0
          : ({heads}, {cache}, {places}) -> {heads}
      %y = kiln.reshape %a to [%n, 16] : {heads} -> {rows}
      %last = kiln.gather %y, %sampled axis 0 : ({rows}, tensor<?xi32>) -> {rows}
      %logits = kiln.matmul %last, %head : ({rows}, tensor<16x50xf32>) -> tensor<?x50xf32>"""
    return save_model(path, VOCABULARY, body, cache, **options)


def get_logits(tokens):
    keys, places = np.float64(EMBEDDINGS[tokens]), PLACES[: len(tokens)]
    weights = np.exp((places[-1] * keys).reshape(-1, 2, 8).sum(2, keepdims=True))
    return ((keys + places).reshape(-1, 2, 8) * weights / weights.sum(0)).sum(0).ravel() @ HEAD


def continue_greedily(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(get_logits(tokens).argmax()))
    return tokens[len(prompt) :]


EXPECTED = [continue_greedily(prompt, 40) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return save_attention_model(tmp_path_factory.mktemp("generation") / "model.kiln")


@pytest.fixture
def model(artifact):
    return kiln.llm.load(artifact)


def load_fixed(path, *rows):
    """A model whose logits are row `i` after token `i`, and after any later one the last."""
    size = len(rows[0])
    table = np.float32([*rows, *[rows[-1]] * (size - len(rows))][:8])
    body = f"""
      %rows = {constant(table)}
      %last = kiln.gather %tokens, %sampled axis 0 : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
      %logits = kiln.gather %rows, %last axis 0
          : (tensor<{len(table)}x{size}xf32>, tensor<?xi32>) -> tensor<?x{size}xf32>"""
    return kiln.llm.load(save_model(path / "fixed.kiln", size, body))


@pytest.mark.parametrize(
    "limits",
    [{}, {"step_tokens": 1}, {"step_tokens": 9}, {"max_sequences": 2}, {"cache_tokens": 112}],
    ids=str,
)
def test_a_ragged_batch_gives_what_each_prompt_does_alone(artifact, limits):
    model = kiln.llm.load(artifact, **limits)
    assert model.generate_ids(PROMPTS, 40, ignore_eos=True) == EXPECTED
    assert [model.generate_ids([p], 40, ignore_eos=True)[0] for p in PROMPTS] == EXPECTED
    assert (model.status.blocks_in_use, model.status.sequences) == (0, 0)


def test_on_the_emulator(tmp_path):
    path = save_attention_model(tmp_path / "gpu.kiln", target="sm_80", device="emulator")
    model = kiln.llm.load(path, device="emulator", cache_tokens=128)
    assert model.generate_ids(PROMPTS, 8, ignore_eos=True) == [new[:8] for new in EXPECTED]


def test_sequences_join_and_leave_between_steps(model):
    first = model.stream_ids(PROMPTS[1], 40, ignore_eos=True)
    tokens = [next(first) for _ in range(3)]
    assert model.status.blocks_in_use == math.ceil(72 / BLOCK)
    second, third = (model.stream_ids(PROMPTS[i], 40, ignore_eos=True) for i in (2, 3))
    assert next(third) == EXPECTED[3][0]
    third.close()
    assert model.status.sequences == 2
    assert list(second) == EXPECTED[2]
    assert model.status.sequences == 0
    assert tokens + list(first) == EXPECTED[1]


def test_sequences_wait_for_a_full_cache(artifact):
    model = kiln.llm.load(artifact, cache_tokens=4 * BLOCK)
    first, dropped, last = (model.stream_ids(PROMPTS[i], 40, ignore_eos=True) for i in (2, 3, 5))
    assert (model.status.blocks, model.status.waiting) == (4, 2)
    del dropped
    assert list(last) == EXPECTED[5]
    assert list(first) == EXPECTED[2]
    with pytest.raises(kiln.Error, match="room for 109 tokens, but the cache holds 64"):
        model.generate_ids([PROMPTS[1]], 40)


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda p: model.generate_ids([p], 40, ignore_eos=True)[0], PROMPTS * 3)
    assert list(results) == EXPECTED * 3


def test_what_ends_a_sequence(model):
    stop = EXPECTED[1][9]
    (tokens,) = model.generate_ids([PROMPTS[1]], 40, stop_tokens=[stop], ignore_eos=True)
    assert tokens == EXPECTED[1][: EXPECTED[1].index(stop) + 1]
    prompt, new = next((p, new) for p, new in zip(PROMPTS, EXPECTED, strict=True) if END in new)
    assert model.generate_ids([prompt], 40) == [new[: new.index(END) + 1]]
    for length in (CONTEXT - 2, CONTEXT):
        expected = continue_greedily([3] * length, CONTEXT + 1 - length)
        assert model.generate_ids([[3] * length], 40, ignore_eos=True) == [expected]


def test_score(model):
    tokens = (PROMPTS[1] * 3)[:CONTEXT]
    rows = [get_logits(tokens[:end]) for end in range(1, len(tokens))]
    expected = [row[t] - np.log(np.exp(row).sum()) for row, t in zip(rows, tokens[1:], strict=True)]
    np.testing.assert_allclose(model.score(tokens), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 8, 0, 4, 2, 5]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 4, 25]),
        ({"temperature": 1, "top_k": 2}, [0, 8, 0, 0, 0, 5]),
        ({"temperature": 1, "top_p": 0.7}, [0, 8, 0, 4, 0, 5]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 8, 0, 0, 0, 5]),
        ({"temperature": 9, "top_p": 1e-9}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_sampling_follows_the_distribution(tmp_path, options, weights):
    model = load_fixed(tmp_path, [0, *np.log([8]), -np.inf, *np.log([4, 2, 5])])
    counts = Counter(np.ravel(model.generate_ids([[0]] * 50, 200, seed=1, **options)))
    shares = np.array([counts[token] for token in range(6)]) / 10_000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.02)
    assert list(shares > 0) == [weight > 0 for weight in weights]


def test_a_seed_fixes_each_sequence_whatever_runs_beside_it(model):
    def sample(prompts, seed):
        return model.generate_ids(prompts, 30, temperature=2, seed=seed, ignore_eos=True)

    together = sample([[1], [1], PROMPTS[1]], 5)
    assert together[0] != together[1]
    assert sample([[1]], 6) == [together[1]]
    assert sample([[1]], None) != sample([[1]], None)


def test_the_first_greatest_logit_wins_and_a_nan_ends_only_its_sequence(tmp_path):
    ties, broken = np.zeros((2, 5003))
    ties[[2050, 4000, 5002]] = 1
    broken[5001] = np.nan
    model = load_fixed(tmp_path, ties, broken)
    healthy = model.stream_ids([0], 1)
    with pytest.raises(kiln.Error, match="not finite"):
        model.generate_ids([[1]], 1)
    assert list(healthy) == [2050]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "the prompt is empty"),
        ([[50]], {}, "token 50 is out of range: the vocabulary has 50 tokens"),
        ([[-1]], {}, "token -1 is out of range"),
        ([[2**70]], {}, "is out of range: the vocabulary has 50 tokens"),
        ([[1] * 201], {}, "the prompt has 201 tokens, but the context length is 200"),
        ([1, 2], {}, "a prompt must be a list of integers"),
        ([[1.5]], {}, "a prompt must be a list of integers"),
        ("text", {}, "prompts must be a list of lists"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens must be a positive integer"),
        ([[1]], {"temperature": math.nan}, "temperature must be"),
        ([[1]], {"top_k": -1}, "top_k must be"),
        ([[1]], {"top_p": 1.5}, "top_p must be"),
        ([[1]], {"stop_tokens": [99]}, "stop token 99 is out of range"),
        ([[1]], {"beams": 2}, "there is no option 'beams'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_leave_nothing_behind(model, prompts, options, message):
    with pytest.raises(kiln.Error, match=message):
        model.generate_ids(prompts, **options)
    assert model.status.sequences == 0


def test_bad_models(model, artifact, tmp_path):
    with pytest.raises(kiln.Error, match="compiled without a tokenizer"):
        model.generate("Hello")
    with pytest.raises(kiln.Error, match="cache_tokens must be a positive integer"):
        kiln.llm.load(artifact, cache_tokens=0)
    compile_text("func.func @f(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }").save(
        tmp_path / "other.kiln"
    )
    with pytest.raises(kiln.Error, match=r"other\.kiln: error: this is not a language model"):
        kiln.llm.load(tmp_path / "other.kiln")


def test_only_blocks_that_are_used_take_memory(artifact):
    def get_resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = get_resident()
    model = kiln.llm.load(artifact, cache_tokens=4_000_000)  # Half a gigabyte.
    for _ in range(200):
        model.generate_ids([[1] * 190] * 4, 10)
    assert get_resident() - before < 10e6
