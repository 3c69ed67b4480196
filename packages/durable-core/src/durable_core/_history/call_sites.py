"""Describes the place at which the user's code creates a callback.

A callback has no function by which a retry could tell it from another. So it is known by the lines
that lead to it, and by the simple values that the variables of those functions have:

    for who in approvers:                      lines    "ask", "handler answers"
        answers[who] = ask(ctx, who)           values   who="legal"
"""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType

from durable_core._history.bound_data import ENGINE_OBJECT, describe_scalar, fields_of
from durable_core._history.records import Request
from durable_core._inspect.origin import is_standard_or_ours


def describe_call_site() -> Request:
    """Describe the user's code that is calling us, whatever the numbers of its lines."""
    lines = []
    values: dict[str, object] = {}
    for frame in _calling_frames():
        lines.append(_names_on_line(frame.f_code, frame.f_lineno))
        for name, value in _variables_of(frame):
            if describe_scalar(value) not in (None, ENGINE_OBJECT):
                values.setdefault(name, value)
    return Request(",".join(lines), values)


def _calling_frames() -> list[FrameType]:
    """Return the frames between this call into the SDK and the SDK's call of the user's code."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()  # noqa: SLF001 (it is documented)
    while frame is not None:
        if not is_standard_or_ours(frame.f_globals.get("__name__") or "__main__"):
            frames.append(frame)
        elif frames:
            break
        frame = frame.f_back
    return frames


def _variables_of(frame: FrameType) -> Iterator[tuple[str, object]]:
    """Yield the variables of a function, and the fields of those that hold a record."""
    if not frame.f_code.co_flags & CO_OPTIMIZED:  # It is a module or a class, and no function.
        return
    for name, value in list(frame.f_locals.items()):
        if not name.isidentifier():
            continue
        yield name, value
        for field, member in (fields_of(value) or {}).items():
            yield f"{name}.{field}", member


@lru_cache(maxsize=256)
def _names_on_line(code: CodeType, line: int) -> str:
    """Return a function's name, and the variables assigned and the texts on one of its lines."""
    names = [code.co_name]
    for instruction in dis.get_instructions(code):
        if instruction.positions is None or instruction.positions.lineno != line:
            continue
        argument = instruction.argval
        if instruction.opname.startswith("STORE_"):
            if isinstance(argument, tuple):  # From Python 3.13 on, two instructions may be joined.
                argument = argument[0]
            names.append(str(argument))
        elif instruction.opname == "LOAD_CONST" and isinstance(argument, str):
            names.append(repr(argument))
    return " ".join(names)
