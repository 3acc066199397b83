"""Builds one of the libFuzzer targets in test/Fuzz under the sanitizers, and runs it."""

from scripts import install
from scripts.build import build
from scripts.shell import BUILD, JOBS, ROOT, DevError, announce, run, succeeds

READERS = ("artifact", "onnx", "tensors")
FUZZ_BUILD = ROOT / "build-fuzz"
DEFAULT_SECONDS = "900"
# LLVM's allocator poisons memory in inlined code, which its library then uses unawares.
SANITIZER_OPTIONS = "allow_user_poisoning=0:malloc_context_size=3"
# Leaks are looked for once, at the end: a context that is used again seems to leak each time.
FUZZER_OPTIONS = (
    "-detect_leaks=0",
    "-entropic_scale_per_exec_time=1",
    "-mutate_depth=3",
    "-timeout=20",
)


def fuzz(reader: str, arguments: list[str]) -> bool:
    """Goes on from the corpus of earlier runs. Arguments after the seconds are libFuzzer's."""
    seconds, *options = arguments or [DEFAULT_SECONDS]
    if not seconds.isdecimal():
        raise DevError(f"give a number of seconds, as in: ./dev fuzz {reader} {DEFAULT_SECONDS}")
    build()
    announce("building with coverage")
    run("cmake", "--preset", "fuzz", "--log-level=WARNING")
    run("ninja", "-C", FUZZ_BUILD, f"-j{JOBS}", f"kiln-fuzz-{reader}")
    corpus = FUZZ_BUILD / "corpus" / reader
    if not corpus.exists():
        announce("writing seeds")
        python = ("env", f"PYTHONPATH={BUILD / 'python'}", install.light_python())
        run(*python, "test/python/fuzz_seeds.py", reader, corpus)
    return succeeds(
        *("env", f"ASAN_OPTIONS={SANITIZER_OPTIONS}", FUZZ_BUILD / f"bin/kiln-fuzz-{reader}"),
        *(corpus, f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-"),
        *(*FUZZER_OPTIONS, *options),
    )
