"""What a task gives a step. By that, a retry notices values that came through a shared queue.

A retry is planned from what each task has awaited. Tasks may also share queues and variables, and
then a stored step may be called with other values than before. A false alarm would refuse a good
retry, so only plain data counts, and only the task's own.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from durable_core.extend.operations import Digester

_PLAIN = (str, bytes, int, float, tuple, list, dict)


def digest_given(argument: object, caller: CodeType) -> str:
    """Of a step's function or an invoke's payload."""
    values = [each for each in _values(argument, caller) if _is_data(each)]
    return Digester.of_all(Digester().describe(values)) if values else ""


def _values(argument: Any, caller: CodeType) -> Iterator[object]:
    if isinstance(argument, partial):
        yield from (*argument.args, *argument.keywords.values())
    elif isinstance(argument, FunctionType):
        yield from argument.__defaults__ or ()
        cells = argument.__closure__ or ()
        for name, cell in zip(argument.__code__.co_freevars, cells, strict=True):
            if name in caller.co_cellvars:
                with suppress(ValueError):  # it has no value yet
                    yield cell.cell_contents
    else:
        yield argument


def _is_data(value: object) -> bool:
    kind = type(value)
    return kind in _PLAIN or dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")
