"""Reads the statements that a module runs at its top level, whatever their layout and comments."""

import ast
import re
import sys
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from durable_local._changes.syntax import DEFINITIONS, parse_quietly, tests_for_script, variable_of

_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


class Statement(NamedTuple):
    """One statement that a module runs as it is imported, and the variables that it involves."""

    node: ast.AST
    conditions: tuple[ast.AST, ...]
    """The expressions in the heads of the `if`, `for` and `with` statements around it."""
    bound: frozenset[str]
    """The variables that it assigns, imports or defines."""
    used: frozenset[str]
    """The variables that it or its conditions read."""
    subject: str | None
    """For a bare statement, such as `a.b(c)` or `a.b = c`, the variable that it starts from."""

    def text(self) -> str:
        """Return the statement and its conditions as code, in a standard layout."""
        return " ".join(ast.unparse(node) for node in (*self.conditions, self.node))


class Source(NamedTuple):
    """The top-level statements of one module."""

    statements: list[Statement]
    rebound: frozenset[str]
    """The variables that functions declare `global`."""


_NO_SOURCE = Source([], frozenset())
_sources: dict[str, tuple[object, object, Source]] = {}
"""Each module's source by its name, with the globals and the spec that it had when it was read."""


def scope_of(module_name: str) -> dict[str, Any]:
    """Return a module's globals, or an empty dict if it is not loaded."""
    return getattr(sys.modules.get(module_name), "__dict__", {})


def source_of(module_name: str) -> Source:
    """Return a loaded module's statements. A module that has no source file has none."""
    scope = scope_of(module_name)
    spec = scope.get("__spec__")
    known_scope, known_spec, source = _sources.get(module_name, (None, None, _NO_SOURCE))
    # An edit takes effect only when the module is loaded again, which gives it a new spec.
    if known_scope is not scope or known_spec is not spec:
        source = _read(scope.get("__file__"), is_script=module_name == "__main__")
        _sources[module_name] = scope, spec, source
    return source


def _read(path: object, is_script: bool) -> Source:
    if not isinstance(path, str) or not path.endswith(".py"):
        return _NO_SOURCE
    try:
        with tokenize.open(path) as file:
            text = file.read()
        tree = parse_quietly(text)
    except (OSError, SyntaxError, ValueError):
        return _NO_SOURCE
    rebound: set[str] = set()
    if re.search(r"\bglobal\b", text):  # Walking the whole tree is slow.
        for node in ast.walk(tree):
            if isinstance(node, ast.Global):
                rebound.update(node.names)
    return Source(list(_flatten(tree.body, (), is_script)), frozenset(rebound))


def _flatten(
    nodes: Sequence[ast.AST], conditions: tuple[ast.AST, ...], is_script: bool
) -> Iterator[Statement]:
    """Yield the statements among `nodes`, and those inside their blocks, in order.

    For example, `if DEBUG: level = 1` gives two statements: the test `DEBUG`, and `level = 1`.
    Both have that test as their condition.
    """
    for node in nodes:
        if isinstance(node, DEFINITIONS):
            _drop_function_bodies(node)
            used = _used([node, *conditions])
            yield Statement(node, conditions, frozenset([node.name]), used, None)
        elif isinstance(node, ast.If) and tests_for_script(node):
            branch = node.body if is_script else node.orelse
            yield from _flatten(branch, conditions, is_script)
        elif any(hasattr(node, block) for block in _BLOCKS):
            children: list[ast.AST] = []
            for block in _BLOCKS:
                children += getattr(node, block, ())
            head = tuple(child for child in ast.iter_child_nodes(node) if child not in children)
            inner_conditions = conditions + head
            for part in head:
                yield Statement(part, inner_conditions, _bound(part), _used(inner_conditions), None)
            yield from _flatten(children, inner_conditions, is_script)
        else:
            used = _used([node, *conditions])
            yield Statement(node, conditions, _bound(node), used, _subject_of(node))


def _drop_function_bodies(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
    """Leave out docstrings, and the code that is fingerprinted from the functions themselves."""
    if not isinstance(node, ast.ClassDef):
        node.body = [ast.Pass()]
        return
    if ast.get_docstring(node) is not None:
        del node.body[0]
    for member in node.body:
        if isinstance(member, DEFINITIONS):
            _drop_function_bodies(member)


def _used(nodes: Sequence[ast.AST]) -> frozenset[str]:
    """Return the variables that these nodes read."""
    names = set()
    for node in nodes:
        for child in ast.walk(node):
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Load):
                names.add(child.id)
    return frozenset(names)


def _bound(node: ast.AST) -> frozenset[str]:
    """Return the variables that a node assigns or imports."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return frozenset(map(variable_of, node.names))
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


def _subject_of(node: ast.AST) -> str | None:
    """Return `a` for a statement such as `a.b(c)` or `a[b] = c`, and None for any other."""
    part: ast.AST
    match node:
        case ast.Expr(value=part) | ast.Assign(targets=[part, *_]) | ast.AugAssign(target=part):
            if isinstance(part, ast.Name):
                return None
        case _:
            return None
    while isinstance(part, ast.Call | ast.Attribute | ast.Subscript):
        part = part.func if isinstance(part, ast.Call) else part.value
    if isinstance(part, ast.Name):
        return part.id
    return None
