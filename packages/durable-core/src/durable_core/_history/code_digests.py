"""Digests a function's code, in a way that ignores its comments and its layout."""

import dis
import sys
from hashlib import blake2b
from types import CodeType

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAX_CACHED_CODES = 4096
_EMPTY_HASHER = blake2b(digest_size=6)
_LAYOUT_INSTRUCTIONS = frozenset({"NOP", "EXTENDED_ARG"})

_code_digests: dict[int, tuple[CodeType, str]] = {}
"""Each code object and its digest, by the object's id, since hashing code is slow.

An entry keeps its code alive, so no id is reused.
"""


def digest_code(code: CodeType) -> str:
    """Return `PYTHON:NAME:INSTRUCTIONS`, which is a version such as 3.12 and two digests."""
    cached = _code_digests.get(id(code))
    if cached is not None:
        return cached[1]
    digest = f"{PYTHON}:{digest_texts([code.co_name])}:{digest_texts(_instructions_of(code))}"
    if len(_code_digests) >= _MAX_CACHED_CODES:
        _code_digests.clear()
    _code_digests[id(code)] = (code, digest)
    return digest


def _instructions_of(code: CodeType) -> list[str]:
    """Return texts that do not depend on the code's file, lines, comments or docstring."""
    texts: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _LAYOUT_INSTRUCTIONS:
            continue
        texts.append(instruction.opname)
        if instruction.opcode in dis.hasjrel:
            texts.append(str(_count_instructions_before(code, instruction.argval)))
        else:
            texts.append(_describe_argument(instruction.argval))
    return texts


def _count_instructions_before(code: CodeType, offset: int) -> int:
    """Return where a jump leads, in a measure that ignores the padding between lines."""
    opcodes = code.co_code[:offset:2]
    padding = sum(opcodes.count(dis.opmap[name]) for name in _LAYOUT_INSTRUCTIONS)
    return len(opcodes) - padding


def _describe_argument(argument: object) -> str:
    if isinstance(argument, CodeType):
        return digest_code(argument)
    if isinstance(argument, frozenset):
        return str(sorted(map(_describe_argument, argument)))
    if type(argument) is int:
        return hex(argument)
    return repr(argument)


def digest_texts(texts: list[str]) -> str:
    """Return one short digest of several texts."""
    data = "\0".join(texts).encode(errors="surrogatepass")
    hasher = _EMPTY_HASHER.copy()  # Copying a hasher is twice as fast as making one.
    hasher.update(data)
    return hasher.hexdigest()
