"""`kiln.llm` against `transformers`, for tiny random models of many families."""

import copy
import json
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import kiln
from examples import chat
from kiln.llm.__main__ import main
from kiln.llm._text import Tokenizer

SIZES = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    # Large enough for attention to depend on its scores, and so on the positions.
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 12}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {},
    "mistral": {**GROUPED, "sliding_window": 9},
    "qwen3": GROUPED,
    "gemma2": {**GROUPED, "sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gpt_neox": {},
    "phi3": {"num_key_value_heads": 1},
}
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
{% generation %}{{ message.role }}: {{ message.content | tojson }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


def make(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES.get(family, {}) | settings
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def generate(module, prompt, count):
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    new = module.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return new[0, len(prompt) :].tolist()


def score(module, tokens):
    scores = module(tokens[None]).logits[0, :-1].log_softmax(-1)
    return scores.gather(1, tokens[1:, None]).flatten()


def check_family(module, model, count=24):
    prompts = [torch.randint(3, 300, [length]).tolist() for length in (1, 45, 7, 32)]
    expected = [generate(module, prompt, count) for prompt in prompts]
    assert model.generate_ids(prompts, count) == expected
    assert [model.generate_ids([prompt], count)[0] for prompt in prompts] == expected

    tokens = torch.tensor(prompts[1])
    assert model.score(tokens) == pytest.approx(score(module, tokens).tolist(), abs=2e-4)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_greedy_tokens_equal_those_of_transformers(family):
    module = make(family)
    check_family(module, kiln.llm.compile(module))


def test_on_the_emulator():
    module = make("mistral", num_hidden_layers=1)
    model = kiln.llm.compile(module, target="sm_80", device="emulator", cache_tokens=256)
    check_family(module, model, count=6)


@pytest.mark.parametrize(("scheme", "bound"), [("w8", 0.1), ("w4", 1.0)])
def test_a_quantised_model_scores_nearly_the_same(scheme, bound):
    module = make("llama", num_hidden_layers=1)
    model = kiln.llm.compile(module, quantize=scheme)
    assert any(f"bits = {scheme[1]}" in kernel.schedule for kernel in model.kernels)
    tokens = torch.randint(3, 300, [100])
    errors = torch.tensor(model.score(tokens)) - score(module, tokens)
    assert 0 < errors.abs().mean() < bound


def test_a_module_is_left_as_it_was():
    module = make("llama", num_hidden_layers=1).to(torch.bfloat16).train()
    model = kiln.llm.compile(module, cache_dtype="f16", context_length=40)
    assert (module.dtype, module.training) == (torch.bfloat16, True)
    assert module.config._attn_implementation == "eager"
    assert model.status.context_length == 40
    assert model.generate_ids([[5, 6, 7]], 8) == [generate(module.float().eval(), [5, 6, 7], 8)]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"is_causal": False}, "neither causal nor a sliding window"),
        ("bloom", {}, "does not use the attention interface"),
        ("gpt_oss", {**GROUPED, "num_local_experts": 4}, "has sinks"),
        ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention"]}, "one at a time"),
    ],
)
def test_what_paged_attention_cannot_express_is_refused(family, settings, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.llm.compile(make(family, **settings))


@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_an_encoder_decoder_model_is_refused(family, tmp_path):
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()}
    tokens = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, d_model=8, **tokens, **sizes)
    whole = transformers.AutoModel.from_config(copy.deepcopy(config))
    whole.save_pretrained(tmp_path)
    for source in (tmp_path, whole, transformers.AutoModelForCausalLM.from_config(config)):
        with pytest.raises(kiln.Error, match="an encoder-decoder model"):
            kiln.llm.compile(source, context_length=32)


def test_bad_sources_and_options(tmp_path):
    with pytest.raises(kiln.Error, match="give a causal language model"):
        kiln.llm.compile(torch.nn.Linear(2, 2))
    with pytest.raises(kiln.Error, match="transformers cannot load it"):
        kiln.llm.compile(tmp_path)
    make("llama").model.save_pretrained(tmp_path)
    with pytest.raises(kiln.Error, match=r"lack 'lm_head\.weight'"):
        kiln.llm.compile(tmp_path)
    with pytest.raises(kiln.Error, match="is 129, but the model's own is 128"):
        kiln.llm.compile(make("llama"), context_length=129)
    with pytest.raises(kiln.Error, match="no option 'shapes'"):
        kiln.llm.compile(make("llama"), shapes={})


# Text


def save_llama(folder, **settings):
    """Its tokens are mostly single bytes."""
    backend = tokenizers.ByteLevelBPETokenizer()
    words = [f"the quick brown fox jumps over {number} lazy dogs" for number in range(99)]
    backend.train_from_iterator(words, 300, 1, False, ["<pad>", "<s>", "</s>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    make("llama", **settings).save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Llama and its artifact."""
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder)
    assert main([str(folder), "--save", str(folder / "model.kiln")]) == 0
    return folder


def reply(folder, messages, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(generate(make("llama"), prompt, count), skip_special_tokens=True)


def test_a_saved_llama(folder):
    check_family(make("llama"), kiln.llm.load(folder / "model.kiln"))


def test_chat_and_streaming(folder):
    model = kiln.llm.load(folder / "model.kiln")
    messages = [{"role": "system", "content": "é <b>"}, {"role": "user", "content": "Hi"}]
    assert model.generate(messages, 60) == reply(folder, messages, 60)
    pieces = list(model.generate("Hi", 60, stream=True))
    assert len(pieces) > 10
    assert "".join(pieces) == reply(folder, messages[1:], 60)

    tokenizer = model.tokenizer
    assert list(tokenizer.decode_stream(tokenizer.encode("a€ü", chat=False))) == ["a", "€", "ü"]
    (tokens,) = model.generate_ids([tokenizer.encode("fox", chat=False)], 60)
    end = next(i for i, token in enumerate(tokens) if i and tokenizer.decode([token]).isalpha())
    stops = [tokenizer.decode([tokens[end]])]
    assert model.generate("fox", chat=False, stop_tokens=stops) == tokenizer.decode(tokens[:end])

    for prompt, options, message in [
        ("", {}, "the prompt is empty"),
        ([1, 2], {}, "use generate_ids"),
        ([{"role": "tool", "content": ""}], {}, "refuses the messages: no tools"),
        ("Hi", {"stop_tokens": [""]}, "a text in stop_tokens is empty"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            model.generate(prompt, **options)


def test_a_stop_word_ends_the_sequence(folder, capsys):
    model = kiln.llm.load(folder / "model.kiln")
    whole = model.generate("fox", 60, chat=False)
    word = next(word for i in range(5, 50) if (word := whole[i : i + 2]).isascii())
    expected = whole[: whole.index(word)]
    assert model.generate("fox", 60, chat=False, stop_tokens=[word]) == expected
    assert model.status.sequences == 0
    assert main([str(folder / "model.kiln"), "--prompt=fox", "--no-chat", f"--stop={word}"]) == 0
    assert capsys.readouterr().out == expected + "\n"


def make_tokenizer(kind):
    """Each kind has its own way to mark a space."""
    text = ["one two three", "two three one", "three one two"]
    if kind == "bytes":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(text, 300, 1, False, ["<end>"])
    elif kind == "pieces":
        backend = tokenizers.SentencePieceBPETokenizer()
        backend.train_from_iterator(text, 300, 1, ["<unk>", "<end>"], show_progress=False)
    else:
        backend = tokenizers.BertWordPieceTokenizer()
        backend.train_from_iterator(text, 300, 1, special_tokens=["<end>"], show_progress=False)
    return Tokenizer({"llm.tokenizer": backend.to_str()}.get)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "words"])
@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ([], " two three one"),
        (["three"], " two "),
        ([" three", "one"], " two"),
        (["o thr"], " tw"),
        (["one more", "two four"], " two three one"),
    ],
)
def test_a_reply_continues_its_prompt_up_to_a_stop(kind, stops, expected):
    tokenizer = make_tokenizer(kind)
    first, *reply = tokenizer.encode("one two three one")
    for prompt in ([first], [first, *tokenizer.read_stops(["<end>"]).tokens]):
        tokens = (token for token in reply)
        pieces = tokenizer.decode_reply(tokens, prompt, tokenizer.read_stops(stops))
        assert "".join(pieces) == expected
        assert tokenizer.decode(reply, after=prompt) == " two three one"


def test_a_stop_is_a_text_and_not_the_spelling_of_a_byte():
    tokenizer = make_tokenizer("bytes")
    assert tokenizer.read_stops(["<end>"]).tokens == tokenizer.encode("<end>")
    tokens = (token for token in tokenizer.encode("garçon one§ two"))
    pieces = tokenizer.decode_reply(tokens, [], tokenizer.read_stops(["§", "Ġone"]))
    assert "".join(pieces) == "garçon one"


def test_the_command_line_runs_an_artifact_without_pytorch_or_llvm(folder):
    arguments = [str(folder / "model.kiln"), "--prompt", "Hi", "--max-new-tokens", "20"]
    script = f"""
import runpy, sys
sys.path[:] = {json.dumps(sys.path)}
sys.modules.update(dict.fromkeys(["torch", "transformers", "kiln._compiler"]))
runpy.run_module("kiln.llm", run_name="__main__")"""
    command = [sys.executable, "-X", "utf8", "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stdout.decode() == reply(folder, [{"role": "user", "content": "Hi"}], 20) + "\n"
    assert b"tokens/s" in result.stderr


def test_the_command_line_keeps_the_source_and_knows_an_artifact_by_its_bytes(folder, tmp_path):
    weights = (folder / "model.safetensors").read_bytes()
    assert main([str(folder), "--save", str(folder / "model.safetensors")]) == 1
    assert (folder / "model.safetensors").read_bytes() == weights
    kiln.llm.load(folder / "model.kiln", mmap=True).save(tmp_path / "model")
    assert main([str(tmp_path / "model"), "--prompt", "Hi", "--max-new-tokens", "2"]) == 0


def test_the_command_line_reports_errors(folder, capsys):
    assert main([str(folder / "model.kiln"), "--prompt", "z" * 200]) == 1
    assert "the context length is 128" in capsys.readouterr().err


@pytest.mark.parametrize("is_terminal", [False, True])
def test_compiling_shows_progress_on_a_terminal_alone(tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert main([str(tmp_path), "--prompt", "Hi"]) == 1
    *progress, message = capsys.readouterr().err.split("\x1b[K")
    assert progress[:1] == (["\rtracing and compiling, 0 s"] if is_terminal else [])
    assert "error" in message


def test_the_example(folder, capsys):
    chat.main(str(folder))
    first = reply(folder, [{"role": "user", "content": chat.QUESTIONS[0]}], 40)
    assert capsys.readouterr().out.startswith(first)
