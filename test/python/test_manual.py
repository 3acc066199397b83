"""The commands in the docs and in each --help. test/torch runs those that need PyTorch."""

import functools
import re

import manual
import numpy as np
import onnx
import onnxruntime
import pytest
import toys
from manual import PAGES, run_command
from toys import ROOT

import kiln

RUNS = manual.list_runs(with_torch=False)
SNIPPETS = [snippet for page in PAGES for snippet in manual.find_snippets(page)]
COMMANDS = [snippet.text for snippet in SNIPPETS if not snippet.is_python]


@pytest.fixture(autouse=True)
def among_stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    manual.write_stand_ins()


@functools.cache
def get_help(command):
    return run_command(f"{command} --help")


@pytest.mark.parametrize("page", RUNS)
def test_page(page):
    if page == "README.md":
        graph = "net (int64[1, 4] input_ids) => (int64[1, 4] y) { y = Neg(input_ids) }"
        onnx.save(toys.parse(graph), "model.onnx")
    image = np.load("cat.npy")
    names = {"kiln": kiln, "onnxruntime": onnxruntime, "onnx_model": onnx.load("net.onnx")}
    names |= {"x": image, "image": image, "ids": np.ones((2, 5), np.int64)}
    manual.run_snippets(RUNS[page], names)


def test_no_exception_is_stale():
    for patterns in manual.NOT_RUN:
        for pattern in patterns.split("|"):
            assert any(re.match(pattern, command) for command in COMMANDS), pattern
    for pattern in manual.SHORTENED:
        assert any(re.search(pattern, snippet.text) for snippet in SNIPPETS), pattern


def test_commands_that_do_not_run_have_real_flags_and_tests():
    """Those in the middle of a sentence or a table too."""
    inline = [span for page in PAGES for span in re.findall(r"`([^`\n]+)`", page.read_text())]
    tests = "".join(f"{path.name}\n{path.read_text()}" for path in ROOT.glob("test/*/test_*.py"))
    # The help of bench-llm, opinfo and bench.speech needs PyTorch's environment.
    dev = r"\./dev (?!python|bench-llm|opinfo)[\w-]+"
    tool = rf"(kiln [a-z]+|{dev}|python3? -m bench\.(?!speech)\w+)(?= |$)([^#]*)"
    for command in [snippet.text for snippet in SNIPPETS if snippet.is_excluded] + inline:
        if match := re.search(tool, command):
            known = re.findall(r"--[\w-]+", get_help(match[1]))
            assert set(re.findall(r"--[\w-]+", match[2])) <= {"--help", *known}, command
        if match := re.search(r"\./dev test .*-k ([a-z_]+)", command):
            assert re.search(rf"test_\w*{match[1].removeprefix('test_')}", tests), command


def test_links_lead_somewhere():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {name}#{anchor}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def find_example(command):
    match = re.search(r"^examples?:\s+(.*)", get_help(command), re.M)
    assert match, f"{command} --help has no example"
    assert command in match[1]
    return match[1]


def list_commands(tool):
    return sorted(set(re.findall(r"^  ([a-z][\w-]*) ", get_help(tool), re.M)))


def test_the_example_in_each_help_of_the_tools_works():
    commands = ["kiln", "kiln-opt", *(f"kiln {name}" for name in list_commands("kiln"))]
    assert "kiln tune" in commands
    run_command("kiln compile net.onnx -o net.kiln")
    for command in commands:
        run_command(find_example(command))


def test_each_help_of_the_scripts_has_an_example():
    # The first is Python's own, and the others need PyTorch.
    names = set(list_commands("./dev")) - {"python", "bench-llm", "opinfo"}
    assert "lint" in names
    modules = ["python -m kiln.llm", "python -m bench.gpu", "python -m bench.weights"]
    for command in ["./dev", *modules, *(f"./dev {name}" for name in names)]:
        find_example(command)
