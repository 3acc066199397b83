"""Compiles a chat model, streams one reply, and then answers three questions in one batch."""

import argparse

import kiln

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name three fruits.", "Why is the sky blue?"]


def main(name: str) -> None:
    model = kiln.llm.compile(name)

    for piece in model.generate(QUESTIONS[0], 40, stream=True):
        print(piece, end="", flush=True)
    print()

    prompts = [model.tokenizer.encode(question) for question in QUESTIONS]
    replies = model.generate_ids(prompts, 40, temperature=0.7, top_p=0.9, seed=0)
    for question, prompt, reply in zip(QUESTIONS, prompts, replies, strict=True):
        print(f"\n> {question}\n{model.tokenizer.decode(reply, after=prompt)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="example: ./dev python examples/chat.py"
    )
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the hub, or a folder")
    main(parser.parse_args().model)
