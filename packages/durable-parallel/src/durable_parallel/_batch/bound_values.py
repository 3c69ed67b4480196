"""Describes the unnamed branches of a `parallel`, so that replay can notice when they have moved.

A branch is known by its function. Branches that share a function are told apart by the values that
are bound to them. For `[partial(deploy, token, region) for region in regions]`, the function and
the token are common to all, so each branch is described by its region.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from durable_core.extend.inspection import closure_of, defaults_of
from durable_core.extend.operations import Digester

_MAX_WRAPPERS = 3


def describe_branches(functions: Sequence[Callable[..., Any]]) -> list[str]:
    """Return a text for each branch. A value that cannot be read counts as its type."""
    bound_values = []
    indexes_by_code: defaultdict[tuple[CodeType, ...], list[int]] = defaultdict(list)
    for index, fn in enumerate(functions):
        codes: list[CodeType] = []
        bound_values.append(_unwrap(fn, codes, _MAX_WRAPPERS))
        indexes_by_code[tuple(codes)].append(index)

    texts = [""] * len(functions)
    digester = Digester()
    for shared_codes, indexes in indexes_by_code.items():
        names = [_names_in(code) for code in shared_codes]
        ids_by_branch = [set(map(id, bound_values[index])) for index in indexes]
        common_ids = set.intersection(*ids_by_branch)
        for index in indexes:
            own_values = [value for value in bound_values[index] if id(value) not in common_ids]
            texts[index] = ascii([names, [_describe(value, digester) for value in own_values]])
    return texts


def _unwrap(value: object, codes: list[CodeType], wrappers_left: int) -> list[object]:
    """Return the values that a callable holds, and add the code of its functions to `codes`."""
    parts: list[object]
    if wrappers_left == 0:
        return [value]
    if isinstance(value, FunctionType):
        codes.append(value.__code__)
        parts = [*defaults_of(value).values(), *closure_of(value).values()]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    else:
        return [value]
    values = []
    for part in parts:
        values += _unwrap(part, codes, wrappers_left - 1)
    return values


def _names_in(code: CodeType) -> tuple[object, ...]:
    """Return what tells a function's code from others.

    All lambdas have the same name, so the names and constants that they use count too.
    """
    constants = [constant for constant in code.co_consts if type(constant) in (str, float)]
    return code.co_qualname, code.co_names, constants


def _describe(value: object, digester: Digester) -> str:
    described = digester.describe([value])
    if described.problem is not None:
        return type(value).__qualname__
    return described.texts[0]
