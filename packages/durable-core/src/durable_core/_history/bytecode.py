"""What a piece of code does and what it names, whatever its lines and comments."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from durable_core._history.digests import hash_of

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


class Code(NamedTuple):
    text: str
    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[tuple[int, str, tuple[str, ...]], ...]
    """For each: how many dots it begins with, the module, and the names that it takes."""
    strings: tuple[str, ...]
    bare: frozenset[str]
    """The variables that it uses as a whole, and not only for an attribute."""


def read_code(code: CodeType) -> Code:
    return _read_this_code(code, id(code))  # equal code may differ in its constants


@lru_cache(4096)
def _read_this_code(code: CodeType, _: int) -> Code:
    parts: list[object] = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount]
    parts += [code.co_flags & 0x2AC, code.co_varnames, code.co_freevars, code.co_cellvars]
    named: list[str] = []
    attributes: set[str] = set()
    imports: list[tuple[int, str, tuple[str, ...]]] = []
    strings: list[str] = []
    bare: set[str] = set()
    last: list[Any] = [0, None]
    instructions = list(dis.get_instructions(code))
    kept = [each for each in instructions if each.opname not in ("NOP", "EXTENDED_ARG")]
    position, positions = len(kept), {}  # the layout of lines decides where a NOP is left
    for each in reversed(instructions):
        position -= each.opname not in ("NOP", "EXTENDED_ARG")
        positions[each.offset] = position
    for each, following in zip(kept, [*kept[1:], kept[-1]], strict=True):
        value = each.argval
        if isinstance(value, CodeType):
            inner = read_code(value)
            named += inner.globals
            attributes |= inner.attributes
            imports += inner.imports
            strings += inner.strings
            bare |= inner.bare
            value = inner.text
        elif following.argval == "__firstlineno__":
            value = None
        elif each.opcode in dis.hasjrel:
            value = positions[value]
        elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            named.append(value)
        elif each.opname == "IMPORT_NAME":
            imports.append((last[0], value, last[1] or ()))
        elif each.opcode in dis.hasname:
            attributes.add(value)
        elif each.opcode in dis.hasconst:
            strings += [s for s in (value if type(value) is tuple else [value]) if type(s) is str]
            value = sorted(map(repr, value)) if type(value) is frozenset else value
        if each.opname.startswith(_LOADS) and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            bare.update(value if type(value) is tuple else [value])
        parts.append((each.opname, hex(value) if type(value) is int else value))
        last = [last[1], each.argval]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        parts.append([positions.get(offset) for offset in entry[:3]])
    text = hash_of(ascii(parts).encode())
    unique = tuple(dict.fromkeys(named))
    return Code(
        text, unique, frozenset(attributes), tuple(imports), tuple(strings), frozenset(bare)
    )
