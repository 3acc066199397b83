"""A published language model against `transformers`: `./dev test --models -k language`."""

import torch
import transformers

import kiln

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Write a long story about a lighthouse keeper who finds a map.",
    "Explain in detail, step by step and with examples, how a compiler turns source code into "
    "machine code, and why each of the steps is needed.",
    "Describe the planets.",
]


def generate(module, prompt):
    tokens = torch.tensor([prompt])
    # Without a mask, the template's end of a turn would be taken for padding.
    mask = torch.ones_like(tokens)
    new = module.generate(tokens, attention_mask=mask, max_new_tokens=128, do_sample=False)
    return new[0, len(prompt) :].tolist()


def test_128_greedy_tokens_alone_and_in_a_ragged_batch():
    model = kiln.llm.compile(NAME)
    module = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    module.generation_config.eos_token_id = None
    prompts = [model.tokenizer.encode(text) for text in TEXTS]
    expected = [generate(module, prompt) for prompt in prompts]
    assert [len(tokens) for tokens in expected] == [128] * len(prompts)
    assert model.generate_ids(prompts, 128, ignore_eos=True) == expected
    assert model.generate_ids(prompts[:1], 128, ignore_eos=True) == expected[:1]
