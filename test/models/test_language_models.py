"""Published language models against `transformers`: `./dev test --models -k language`."""

import pytest
import torch
import transformers

import kiln

TEXTS = [
    "Write a long story about a lighthouse keeper who finds a map.",
    "Explain in detail, step by step and with examples, how a compiler turns source code into "
    "machine code, and why each of the steps is needed.",
    "Describe the planets.",
]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_128_greedy_tokens_alone_and_in_a_ragged_batch(name):
    model = kiln.llm.compile(name)
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    module.generation_config.eos_token_id = None
    prompts = [model.tokenizer.encode(text) for text in TEXTS]
    expected = [
        module.generate(torch.tensor([p]), max_new_tokens=128, do_sample=False)[
            0, len(p) :
        ].tolist()
        for p in prompts
    ]
    assert [len(tokens) for tokens in expected] == [128] * len(prompts)
    assert model.generate_ids(prompts, 128, ignore_eos=True) == expected
    assert model.generate_ids(prompts[:1], 128, ignore_eos=True) == expected[:1]
