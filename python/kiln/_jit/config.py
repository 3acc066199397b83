"""One of the choices of `kiln.autotune`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Config:
    """Values for some constexprs. `pre_hook` gets all the arguments before each launch."""

    kwargs: dict[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    pre_hook: Callable[[dict[str, Any]], None] | None = None

    def all_kwargs(self) -> dict[str, Any]:
        return self.kwargs | {"num_warps": self.num_warps, "num_stages": self.num_stages}
