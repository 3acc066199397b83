"""The syntax tree of a kernel, and its expressions in a form that Python can evaluate."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cached_property
from types import CodeType
from typing import Any

from kiln._errors import Error
from kiln._jit import types
from kiln._jit.emitter import Place


class _Deferrer(ast.NodeTransformer):
    """Python lets no class define `and`, `or`, `not` or `x if c else y`, so they become calls.
    So does the reading of an attribute, on which the code then depends."""

    @staticmethod
    def _call(name: str, *parts: ast.expr) -> ast.expr:
        if any(isinstance(node, ast.NamedExpr) for part in parts for node in ast.walk(part)):
            raise SyntaxError("`:=` cannot be within `and`, `or`, `not` or `if ... else`")
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        return ast.Call(
            ast.Name(name, ast.Load()), [ast.Lambda(no_arguments, p) for p in parts], []
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "__all" if isinstance(node.op, ast.And) else "__any"
        return self._call(name, *map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return self._call("__not", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        operands = [self.visit(node.value), ast.Constant(node.attr)]
        return ast.Call(ast.Name("__read", ast.Load()), operands, [])

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self._call("__choose", *map(self.visit, (node.test, node.body, node.orelse)))


class Source:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            self.lines, self.first_line = inspect.getsourcelines(function)
        except (OSError, TypeError):
            raise Error(f"the source of {function!r} cannot be read; put it in a file") from None
        self._expressions: dict[ast.AST, CodeType] = {}

    @cached_property
    def tree(self) -> ast.FunctionDef:
        # Unlike `dedent`, this also works where a comment or a string starts further left.
        text = "if True:\n" + textwrap.indent("".join(self.lines), " ", lambda _: True)
        found = ast.parse(text).body[0].body[0]  # type: ignore[attr-defined]
        if not isinstance(found, ast.FunctionDef):
            raise Error(f"a kernel must be written with `def`, unlike {self.function!r}")
        return found

    @cached_property
    def names(self) -> set[str]:
        nodes = (node for statement in self.tree.body for node in ast.walk(statement))
        return {node.id for node in nodes if isinstance(node, ast.Name)}

    @cached_property
    def scalar_types(self) -> dict[str, types.dtype]:
        """Of the parameters with an annotation such as `tl.int64` or `"i64"`."""
        found = {}
        for name, annotation in inspect.get_annotations(self.function).items():
            if name != "return" and (declared := types.parse(str(annotation).rpartition(".")[2])):
                found[name] = declared
        return found

    @cached_property
    def has_walrus(self) -> bool:
        return any(isinstance(node, ast.NamedExpr) for node in ast.walk(self.tree))

    def locate(self, node: ast.stmt) -> Place:
        row = node.lineno - 2
        return Place(self.function.__code__.co_filename, self.first_line + row, self.lines[row])

    def compile(self, node: ast.expr | ast.AugAssign) -> CodeType:
        """`x += y` gives `x + y`."""
        if node not in self._expressions:
            expression = (
                node if isinstance(node, ast.expr) else ast.BinOp(node.target, node.op, node.value)
            )
            copy = ast.parse(f"({ast.unparse(expression)})", mode="eval")
            tree = ast.fix_missing_locations(_Deferrer().visit(copy))
            self._expressions[node] = compile(tree, "<kernel>", "eval")
        return self._expressions[node]
