"""Reads workloads.toml and makes each workload's seeded inputs."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

DEFINITIONS = Path(__file__).with_name("workloads.toml")


@dataclass(frozen=True)
class Input:
    shape: list[int | str]
    range: list[int] | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    description: str
    peers: list[str]
    network: str
    inputs: dict[str, Input]
    outputs: list[str]
    config: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    opset: int = 17
    quantize: str | None = None

    @property
    def builds(self) -> list[str]:
        return ["static", "dynamic"] if self.sizes and not self.quantize else ["static"]

    @property
    def recipe(self) -> tuple[object, ...]:
        """Everything that the exported model depends on."""
        recipe = self.network, self.config, self.inputs, self.sizes, self.outputs, self.opset
        return (*recipe, self.quantize) if self.quantize else recipe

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


def load_workloads(path: Path = DEFINITIONS) -> dict[str, Workload]:
    tables: dict[str, dict[str, Any]] = {}
    for group, members in tomllib.loads(path.read_text()).items():
        peers = members.pop("peers")
        for name, table in members.items():
            if name in tables:
                raise ValueError(f"{path}: there are two workloads named {name}")
            model = tables[table.pop("like")] if "like" in table else {}
            tables[name] = model | {"name": name, "group": group, "peers": peers} | table
    for table in tables.values():
        table["inputs"] = {name: Input(**spec) for name, spec in table["inputs"].items()}
    return {name: Workload(**table) for name, table in tables.items()}
