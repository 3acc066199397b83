"""Launches kernels written in LLVM IR on the emulator, through `kiln-emulate`."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

TOOL = Path(__file__).parents[2] / "build/bin/kiln-emulate"

BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"
SYNC_WARP = "call void @llvm.nvvm.bar.warp.sync(i32 -1)"
PROXY_FENCE = "call void @llvm.nvvm.fence.proxy.async.shared_cta()"


class ReportError(Exception):
    """The emulator's report."""


def write_kernel(body, buffers, sizes=0, maps=0, declarations=""):
    """`body` has the parameters %b0.., %n0.. and %map0.., and %tid, %block and @shared."""
    parameters = [f"ptr addrspace(1) %b{i}" for i in range(buffers)]
    parameters += [f"i64 %n{i}" for i in range(sizes)] + ["ptr addrspace(1) %scratch"]
    parameters += [f"ptr byval([128 x i8]) align 64 %map{i}" for i in range(maps)]
    return f"""
target triple = "nvptx64-nvidia-cuda"
@shared = external addrspace(3) global [0 x i8], align 1024
{declarations}
define ptx_kernel void @kiln_test({", ".join(parameters)}) {{
entry:
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
{body}
  ret void
}}
"""


def launch(body, *buffers, threads=32, blocks=1, shared=0, sizes=(), maps=(), declarations=""):
    """Changes `buffers` in place, and returns the counters."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [str(folder / f"{i}.bin") for i in range(len(buffers))]
        for buffer, path in zip(buffers, paths, strict=True):
            buffer.tofile(path)
        kernel = write_kernel(body, len(buffers), len(sizes), len(maps), declarations)
        (folder / "kernel.ll").write_text(kernel)
        facts = {"threads": threads, "blocks": blocks, "shared": shared, "sizes": sizes}
        (folder / "launch.json").write_text(json.dumps(facts | {"buffers": paths, "maps": maps}))
        command = [TOOL, folder / "kernel.ll", folder / "launch.json"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 1:
            raise ReportError(result.stderr.strip())
        assert result.returncode == 0, result.stderr
        for buffer, path in zip(buffers, paths, strict=True):
            buffer[...] = np.fromfile(path, buffer.dtype).reshape(buffer.shape)
        return json.loads(result.stdout)


def at(name, base, index="%tid", size=4, offset=0):
    """Defines `name` as the address of element `index`, plus `offset` bytes."""
    pointer = "ptr addrspace(3)" if base == "@shared" else "ptr addrspace(1)"
    return f"""
  {name}.element = getelementptr [{size} x i8], {pointer} {base}, i32 {index}
  {name} = getelementptr i8, {pointer} {name}.element, i32 {offset}
"""


def load_row(name, buffer, count, kind="i32"):
    """Defines {name}0.. as the thread's row of a buffer with `count` 4-byte columns."""
    return "".join(
        at(f"{name}{i}.at", buffer, size=4 * count, offset=4 * i)
        + f"  {name}{i} = load {kind}, ptr addrspace(1) {name}{i}.at\n"
        for i in range(count)
    )


def store_row(value, buffer, count, kind="i32"):
    """Stores the fields of the struct `value` as the thread's row."""
    return "".join(
        at(f"{value}.{i}.at", buffer, size=4 * count, offset=4 * i)
        + f"  {value}.{i} = extractvalue {struct(kind, count)} {value}, {i}\n"
        + f"  store {kind} {value}.{i}, ptr addrspace(1) {value}.{i}.at\n"
        for i in range(count)
    )


def struct(kind, count):
    return "{" + ", ".join([kind] * count) + "}"


def values(kind, name, count):
    return ", ".join(f"{kind} {name}{i}" for i in range(count))


def stage(buffer, size, threads):
    """Copies `size` bytes of a buffer to shared memory, 16 to each thread at a time."""
    text = ""
    for offset in range(0, size, 16 * threads):
        name = f"%stage{offset}"
        text += at(f"{name}.from", buffer, size=16, offset=offset)
        text += at(f"{name}.to", "@shared", size=16, offset=offset)
        text += f"  {name} = load <4 x i32>, ptr addrspace(1) {name}.from\n"
        text += f"  store <4 x i32> {name}, ptr addrspace(3) {name}.to\n"
    return text


def wait_for_phase(name, barrier, parity):
    return f"""
  br label %{name}
{name}:
  %{name}.over = call i1 @llvm.nvvm.mbarrier.try.wait.parity.scope.cta.space.cta(
      ptr addrspace(3) {barrier}, i32 {parity})
  br i1 %{name}.over, label %{name}.end, label %{name}
{name}.end:
"""


def only_thread(thread, name, body):
    return f"""
  %{name}.is = icmp eq i32 %tid, {thread}
  br i1 %{name}.is, label %{name}, label %{name}.end
{name}:
{body}
  br label %{name}.end
{name}.end:
"""
