"""Finds the variable because of which something cannot be pickled."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from durable_core.extend.operations import StepPlan


def blame(value: Any, refuses: Callable[[Any], bool]) -> str:
    """Follow what `value` holds, down to the last variable that cannot be pickled."""
    blamed = ""
    visited: set[int] = set()
    while len(visited) < 50:
        visited.add(id(value))
        parts = (part for part in _parts(value) if id(part[1]) not in visited)
        if (found := next((part for part in parts if refuses(part[1])), None)) is None:
            break
        name, value = found
        if name:
            blamed = f"because it uses the variable `{name}` ({type(value).__name__})"
    return blamed or f"because of a {type(value).__name__}"


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What pickling `value` would take along, with the names of those that are variables."""
    match value:
        case FunctionType():
            code = value.__code__
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # a variable that is not assigned yet
                    yield name, cell.cell_contents
            names = _global_names(code)
            yield from (
                (name, value.__globals__[name]) for name in names & value.__globals__.keys()
            )
            parameters = code.co_varnames[: code.co_argcount]
            yield from zip(parameters[::-1], (value.__defaults__ or ())[::-1], strict=False)
        case partial():
            yield from (("", each) for each in (value.func, *value.args))
            yield from value.keywords.items()
        case StepPlan():
            yield from (("", each) for each in (value.fn, value.retry, value.serde))
        case MethodType():
            yield "", value.__self__
        case dict():
            yield from (("", each) for each in value.values())
        case list() | tuple():
            yield from (("", each) for each in value)


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
