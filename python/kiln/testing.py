"""Timing, for those who write kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kiln._jit.tuning import do_bench

__all__ = ["Benchmark", "do_bench", "perf_report"]


class Benchmark:
    """A table with a row for each of `x_vals`, and a column for each of `line_vals`."""

    def __init__(
        self,
        x_names: Sequence[str],
        x_vals: Iterable[Any],
        line_arg: str,
        line_vals: Sequence[Any],
        line_names: Sequence[str],
        plot_name: str,
        args: dict[str, Any],
        **looks: Any,
    ) -> None:
        self.x_names, self.x_vals, self.line_arg = x_names, list(x_vals), line_arg
        self.line_vals, self.line_names = line_vals, line_names
        self.plot_name, self.args = plot_name, args


class Report:
    def __init__(self, fn: Callable[..., Any], tables: Sequence[Benchmark]) -> None:
        self.fn, self.tables = fn, tables

    def run(
        self, show_plots: bool = False, print_data: bool = False, save_path: str = "", **named: Any
    ) -> None:
        """Prints each table, whatever Triton's three options say. It draws and saves nothing."""
        for table in self.tables:
            print(f"{table.plot_name}:", "\t".join([*table.x_names, *table.line_names]), sep="\n")
            for x in table.x_vals:
                row = x if isinstance(x, tuple | list) else [x] * len(table.x_names)
                given = dict(zip(table.x_names, row, strict=True)) | table.args | named
                results = (self.fn(**given, **{table.line_arg: line}) for line in table.line_vals)
                figures = (f"{y[0] if isinstance(y, tuple | list) else y:g}" for y in results)
                print(*row, *figures, sep="\t")


def perf_report(tables: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Report]:
    """Decorates a function that measures one cell."""
    return lambda fn: Report(fn, [tables] if isinstance(tables, Benchmark) else tables)
