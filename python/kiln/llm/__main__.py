"""`python -m kiln.llm MODEL --prompt TEXT`: prints a model's reply as it comes, and its speed."""

import argparse
import sys
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kiln import llm
from kiln._errors import Error
from kiln._files import is_artifact

_COMPILE_OPTIONS = ("quantize", "target", "cache_dtype")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m kiln.llm",
        description="Generates text with a language model.",
        epilog='example: python -m kiln.llm smol.kiln --prompt "Why is the sky blue?"',
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a folder or a .kiln file")
    add("--prompt", help="the text to answer or continue")
    add("--no-chat", action="store_true", help="do not apply the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.0, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, metavar="N", help="default: random")
    add("--stop", action="append", default=[], metavar="TEXT", help="end at it; may be repeated")
    add("--threads", type=int, metavar="N", help="default: the CPUs available")
    add("--device", help="cpu, cuda[:N] or emulator (default: follows the target)")
    add("--quantize", metavar="SCHEME", help="such as w8 or w4")
    add("--target", help="as for kiln compile (default: native)")
    add("--cache-dtype", choices=["f32", "f16"], help="default: f16 only with --quantize")
    add("--save", metavar="FILE.kiln", help="keep the compiled model")
    options = parser.parse_args(arguments)
    if options.prompt is None and options.save is None:
        parser.error("give --prompt, --save or both")
    for name in _COMPILE_OPTIONS:
        if is_artifact(Path(options.model)) and getattr(options, name):
            parser.error(f"a .kiln file is compiled already, so it takes no {name}")
    return options


@contextmanager
def _showing_seconds(work: str) -> Iterator[None]:
    """Counts on a line of the terminal, which is erased at the end."""
    if not sys.stderr.isatty():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def count() -> None:
        while True:
            line = f"{work}, {time.monotonic() - start:.0f} s"
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            if done.wait(1):
                break
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()


def _open(options: argparse.Namespace) -> llm.LanguageModel:
    if is_artifact(Path(options.model)):
        return llm.load(options.model, device=options.device, threads=options.threads)
    given = {name: getattr(options, name) for name in _COMPILE_OPTIONS if getattr(options, name)}
    with _showing_seconds("tracing and compiling"):
        return llm.compile(options.model, device=options.device, threads=options.threads, **given)


def _reply(model: llm.LanguageModel, options: argparse.Namespace) -> None:
    tokenizer = model.tokenizer
    prompt = tokenizer.encode(options.prompt, chat=False if options.no_chat else None)
    stops = tokenizer.read_stops(options.stop)
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")}
    times = [time.perf_counter()]

    def timed() -> Generator[int, None, None]:
        for token in model.stream_ids(
            prompt, options.max_new_tokens, stop_tokens=stops.tokens, **sampling
        ):
            times.append(time.perf_counter())
            yield token

    for piece in tokenizer.decode_reply(timed(), prompt, stops):
        print(piece, end="", flush=True)
    print(flush=True)
    report = f"prompt: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.1f} tokens/s"
    report += f"; reply: {len(times) - 1} tokens"
    if len(times) > 2:
        report += f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    print(report, file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    try:
        model = _open(options)
        if options.save is not None:
            model.save(options.save)
        if options.prompt is not None:
            _reply(model, options)
    except Error as error:
        print(error if "error: " in str(error) else f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
