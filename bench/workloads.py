"""Reads workloads.toml and makes each workload's seeded inputs."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Input:
    shape: list[int | str]
    range: list[int] | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    gflop: float
    network: str
    inputs: dict[str, Input]
    outputs: list[str]
    config: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def builds(self) -> list[str]:
        return ["static", "dynamic"] if self.sizes else ["static"]

    def make_inputs(self, seed: int = 0) -> Arrays:
        rng = np.random.default_rng(seed)
        arrays: Arrays = {}
        for name, spec in self.inputs.items():
            shape = [self.sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape]
            if spec.range:
                arrays[name] = rng.integers(spec.range[0], spec.range[1], shape, dtype=np.int64)
            else:
                arrays[name] = rng.standard_normal(shape, dtype=np.float32)
        return arrays


def load_workloads() -> dict[str, Workload]:
    tables = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    workloads = {}
    for name, table in tables.items():
        inputs = {key: Input(**spec) for key, spec in table.pop("inputs").items()}
        workloads[name] = Workload(name=name, inputs=inputs, **table)
    return workloads
