"""Describes the data that is bound to a step, as text for step_digests.py.

A full description covers all of a value. A loop often closes over one big list, or one that
grows, and reading that again for each step would be slow. So a large container is read in blocks,
and each block's digest is remembered with shallow copies of all that could change in it:

    rows          [ 0 ... 63 ][ 64 ... 127 ][ 128 ... 130 ]
    next step     [ 0 ... 63 ][ 64 ... 127 ][ 128 ... 131 ]    only the last block is read again

Comparing a list with its copy runs in C, and passes over identical members without reading them.

A library's large object, such as a table, has no such shortcut, and is read again each time.

A *brief* description reads only the size and the start of anything large, and lists the sizes of
what it has skipped. If it has skipped nothing, it is the same as the full description. The start
of a container is remembered as a block is.
"""

import marshal
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from durable_core._history.code_digests import digest_texts
from durable_core._inspect.origin import is_users_own

CALLABLE_TYPES = frozenset({FunctionType, partial, MethodType, BuiltinFunctionType})

UNREADABLE = "?"
ENGINE_OBJECT = "ours"

_BLOCK_SIZE = 64
_BRIEF_SIZE = 8
_MAX_FIELDS = 16
_LONG_TEXT = 2048
_MAX_REMEMBERED = 8  # Each entry keeps a large value alive until the invocation ends.
_MAX_WEAK_READINGS = 1024

_TYPES_WITH_STABLE_REPR = frozenset({type(None), bool, float, complex, range})
_MARSHALLED_TYPES = frozenset({type(None), bool, int, float})
_MODULES_OF_VALUES = frozenset({"datetime", "decimal", "fractions", "pathlib", "uuid"})
_CONTAINER_TYPES = (list, tuple, dict, set, frozenset, deque, bytearray)
_SIZED_TYPES = frozenset({*_CONTAINER_TYPES, defaultdict, OrderedDict, Counter})
_COPIED_TYPES: tuple[Any, ...] = (dict, list, set, deque, bytearray)

_remembered: dict[int, Any] = {}
"""By id, the blocks of the last large containers, and the last long texts and objects as read.

An entry is checked before it is used, so neither a reused id nor another thread can make it wrong.
"""
_starts: dict[int, "_Block"] = {}
"""By id, the first members of the last large containers."""
_weak_readings: dict[int, tuple[weakref.ref[Any], Any]] = {}
"""By id, what came of reading costly objects. These keep nothing alive, so there may be many."""


def forget_large_values() -> None:
    """Let go of the values that were remembered to make the next digest quick."""
    _remembered.clear()
    _starts.clear()
    _weak_readings.clear()


def describe_scalar(value: Any) -> str | None:
    """Return a text for a plain value that cannot change, or None for anything else."""
    cls: Any = type(value)
    if cls is int:
        return hex(value)  # `repr` refuses very long numbers.
    if cls is str or cls is bytes:
        if len(value) <= _LONG_TEXT:
            return repr(value)
        return _digest_long_text(value)
    if cls in _TYPES_WITH_STABLE_REPR:
        return repr(value)
    if cls in _CONTAINER_TYPES or cls in CALLABLE_TYPES:
        return None
    describe = _scalar_rule_for(cls)
    if describe is None:
        return None
    return describe(value)


@lru_cache(maxsize=1024)
def _scalar_rule_for(cls: type) -> Callable[[Any], str | None] | None:
    """Return the function that describes a class's instances, if each is one value."""
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, Enum):
        return lambda member: f"{cls.__name__}.{member._name_}"
    if issubclass(cls, type | ModuleType):
        return lambda named: str(named.__name__)
    if package in _MODULES_OF_VALUES or (package, cls.__name__) == ("pandas", "Timestamp"):
        return str
    if (package, cls.__name__) == ("tempfile", "TemporaryDirectory"):
        return lambda folder: repr(folder.name)
    if package == "numpy" and any(base.__name__ == "integer" for base in cls.__mro__):
        return str
    is_ours = package.startswith("durable_") and not _is_own_module(str(cls.__module__))
    if is_ours and not issubclass(cls, tuple) and not _declared_fields(cls):
        return lambda _: ENGINE_OBJECT  # A context or a future holds only the engine's state.
    return None


def fields_of(value: Any) -> dict[str, object] | None:
    """Return the fields of an object, or of a small dict whose keys are names, or else None."""
    cls: type = type(value)
    if cls is dict:
        if len(value) > _MAX_FIELDS:
            return None
        fields = value.copy()
    elif _has_fields(cls):
        fields = _attributes_of(value)
    else:
        return None
    for name in fields:
        if type(name) is not str or not name.isidentifier():
            return None
    return fields  # type: ignore[no-any-return]


def describe_data(value: object, skipped: list[int] | None) -> str:
    """Return a text for any value, which is `UNREADABLE` if its data cannot be read.

    If `skipped` is a list, the text is brief, and the size of each skipped part is added to it.
    """
    return _describe_members([value], None, skipped)


@lru_cache(maxsize=1024)
def _has_fields(cls: type) -> bool:
    """Return whether all the data of a class's instances is in attributes that we should read."""
    if issubclass(cls, _CONTAINER_TYPES):
        return False
    if cls is SimpleNamespace or _declared_fields(cls):
        return True
    if not _is_own_module(str(cls.__module__)):
        return False
    # A base class that is written in C, such as `str`, keeps its data elsewhere.
    makers = [vars(base).get("__new__") for base in cls.__mro__[:-1]]
    return not any(type(maker) is BuiltinFunctionType for maker in makers)


def _declared_fields(cls: type) -> Any:
    return getattr(cls, "__dataclass_fields__", None) or getattr(cls, "__pydantic_fields__", None)


def _attributes_of(value: Any) -> dict[str, object]:
    declared = _declared_fields(type(value))
    if declared:
        return {name: getattr(value, name, None) for name in declared}
    state: Any = object.__getstate__(value) or {}
    if type(state) is tuple:  # The class has slots.
        state = (state[0] or {}) | state[1]
    row_key = getattr(state.get("_sa_instance_state"), "key", None)
    if row_key is not None:
        # SQLAlchemy drops a row's columns at each commit, and reading them would run a query.
        return {"primary_key": row_key[1]}
    # An ordinary object's flags are its working state, which replay does not rebuild.
    return {
        name: attribute
        for name, attribute in state.items()
        if type(attribute) is not bool and name != "_sa_instance_state"
    }


class _Block:
    """The digest of some members of a large container, and the means to see that it still holds."""

    __slots__ = ("_copies", "_members", "_mutables", "can_be_reused", "digest")

    def __init__(self, members: list[object], skipped: list[int] | None = None) -> None:
        self._members = members
        self._mutables: list[object] = []
        self._copies: list[object] = []
        self.can_be_reused = True
        """False if it holds a library's object, or a skipped part, whose changes no copy shows."""
        self.digest = digest_texts([_describe_members(members, self, skipped)])

    def watch(self, container: Any) -> None:
        """Keep a copy of a container that lies in the block, unless it cannot change."""
        if type(container) in (tuple, frozenset):
            return
        for cls in _COPIED_TYPES:
            if isinstance(container, cls):
                self._mutables.append(container)
                self._copies.append(cls(container))
                return
        if isinstance(container, tuple | frozenset):
            return
        attributes = getattr(container, "__dict__", None)
        if type(attributes) is dict:
            self.watch(attributes)
        else:
            self._mutables.append(_FieldsOf(container))
            self._copies.append(_shape_and_members(container))

    def is_of(self, members: list[object]) -> bool:
        """Return whether these are the block's members, and nothing inside them has changed."""
        if not self.can_be_reused:
            return False
        try:
            return members == self._members and self._mutables == self._copies
        except Exception:  # A member was replaced by one whose `==` gives no answer, as an array's.
            return False


class _FieldsOf:
    """Equals the present fields of an object that has slots, and so no dict to be watched."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __eq__(self, other: object) -> bool:
        return _shape_and_members(self._owner) == other

    __hash__ = None  # type: ignore[assignment]


def _describe_members(
    members: list[Any], block: _Block | None, skipped: list[int] | None = None
) -> str:
    """Describe values and all that is in them, breadth first. `block` is the one they lie in."""
    texts = []
    numbers: dict[int, int] = {}  # A container that is met again, as in a cycle, is not reopened.
    groups = [members]
    for group in groups:  # The list grows as containers are opened.
        if len(group) > 1 and (uniform := _describe_uniform(group)):
            texts.append(uniform)
            continue
        for member in group:
            text = describe_scalar(member)
            if text is not None:
                texts.append(text)
            elif not _is_container(member):
                texts.append(_describe_other(member, skipped))
                if block is not None and type(member) is not FunctionType:
                    block.can_be_reused = False
            elif skipped is not None and _is_large(member):
                skipped.append(len(member))
                texts.append(f"[{len(member)}...]")
                if id(member) in numbers:
                    continue
                numbers[id(member)] = len(numbers)
                if block is None:
                    texts.append(_digest_start(member, skipped))
                else:
                    block.can_be_reused = False
                    groups.append(_first_members(member))
            elif id(member) in numbers:
                texts.append(f"@{numbers[id(member)]}")
            else:
                shape, inner = _shape_and_members(member)
                texts.append(shape)
                if type(member) is not tuple:  # Whether equal tuples are one object is chance.
                    numbers[id(member)] = len(numbers)
                if block is not None:
                    block.watch(member)
                # A dict has two members for each entry, and only a large one is read in blocks.
                if block is None and len(inner) > 2 * _BLOCK_SIZE:
                    texts.append(_digest_in_blocks(id(member), inner))
                else:
                    groups.append(inner)
    return ",".join(texts)


def _describe_uniform(members: list[Any]) -> str | None:
    """Return a text for numbers, or for short texts, several times as fast as one by one."""
    types = set(map(type, members))
    if types <= _MARSHALLED_TYPES:
        # Later versions of marshal's format depend on which objects are identical.
        return marshal.dumps(members, 2).hex()
    if types == {str} and max(map(len, members)) <= _LONG_TEXT:
        return repr(members)
    return None


def _is_container(value: object) -> bool:
    cls: Any = type(value)
    return issubclass(cls, _CONTAINER_TYPES) or _has_fields(cls)


def _is_large(container: Any) -> bool:
    return type(container) in _SIZED_TYPES and len(container) > _BLOCK_SIZE


def _digest_start(container: Any, skipped: list[int]) -> str:
    """Digest the first members of a large container, reading them only if they have changed."""
    members = _first_members(container)
    block = _starts.get(id(container))
    if block is None or not block.is_of(members):
        block = _Block(members, skipped)
        _remember(id(container), block, _starts)
    return block.digest


def _first_members(container: Any) -> list[object]:
    if isinstance(container, set | frozenset):
        return []  # Which members come first differs from one process to the next.
    if isinstance(container, dict):
        container = container.items()
    return list(islice(container, _BRIEF_SIZE))


def _describe_other(value: Any, skipped: list[int] | None) -> str:
    """Describe a function, or an object that is a library's or keeps its data in native code."""
    if type(value) is FunctionType:
        return f"{value.__name__}()"
    reading = _recall_reading(value)
    if skipped is not None and reading is not None:
        if reading.text is not None:
            skipped.append(reading.size)  # It may have been changed in place since it was read.
        return reading.text or UNREADABLE

    from durable_core._history.library_objects import read_object

    reading = read_object(value, is_brief=skipped is not None)
    if skipped is not None:
        if reading.is_partial:
            skipped.append(reading.size)
        if reading.is_costly:
            _remember_reading(value, reading)
    return reading.text or UNREADABLE


def _remember_reading(value: object, reading: object) -> None:
    if len(_weak_readings) >= _MAX_WEAK_READINGS:
        _weak_readings.clear()
    try:
        _weak_readings[id(value)] = weakref.ref(value), reading
    except TypeError:  # Its class allows no weak reference.
        _remember(id(value), (value, reading))


def _recall_reading(value: object) -> Any:
    """Return what came of reading a costly object before, or None."""
    weak = _weak_readings.get(id(value))
    if weak is not None and weak[0]() is value:
        return weak[1]
    known = _remembered.get(id(value))
    if type(known) is tuple and known[0] is value:
        _remember(id(value), known)
        return known[1]
    return None


def _shape_and_members(container: Any) -> tuple[str, list[object]]:
    """Return a text for a container's kind and size, and its members. A key is a member too."""
    members: list[Any]
    if isinstance(container, dict):
        size = dict.__len__(container)
        if size * 2 <= _BLOCK_SIZE:
            keys = list(dict.keys(container))
            described_keys = _describe_uniform(keys)
            if described_keys:
                return described_keys, list(dict.values(container))
        # Each key stands beside its value, so that a new entry changes only the last block.
        entries = dict.copy(container)
        members = [None] * (2 * len(entries))
        members[::2] = entries.keys()
        members[1::2] = entries.values()
        return f"{{{size}:}}", members
    for sequence_type in (list, tuple, deque):
        if isinstance(container, sequence_type):
            members = list(sequence_type.__iter__(container))  # type: ignore[arg-type]
            return f"[{len(members)}]", members
    if isinstance(container, set | frozenset):
        return f"{{{len(container)}}}", [_digest_set(container)]
    if isinstance(container, bytearray):
        return "bytearray", [bytes(container)]

    attributes = _attributes_of(container)
    return f"{type(container).__name__}{list(attributes)}", list(attributes.values())


def _digest_set(members: set[Any] | frozenset[Any]) -> str:
    """Digest a set's members in an order that is the same in every process."""
    known = _remembered.get(id(members))
    if type(known) is dict and known["members"] == members:
        digest: str = known["digest"]
        return digest
    copy = frozenset(members)
    if set(map(type, copy)) in ({str}, {int}):
        digest = digest_texts([marshal.dumps(sorted(copy), 2).hex()])
        if len(copy) > _BLOCK_SIZE:
            _remember(id(members), {"members": copy, "digest": digest})
        return digest
    return digest_texts(sorted(map(_describe_set_member, copy)))


def _describe_set_member(member: object) -> str:
    text = describe_scalar(member)
    if text is not None:
        return text
    cls: type = type(member)
    if _has_fields(cls):
        # An object may be in a set that it refers to, so it is read only to a fixed depth.
        attributes = _attributes_of(member).values()
        scalars = [describe_scalar(attribute) for attribute in attributes]
        fixed = [attribute for attribute in attributes if type(attribute) is tuple]
        return str([scalars, [list(map(describe_scalar, members)) for members in fixed]])
    return _describe_members([member], _Block([]))


def _digest_in_blocks(key: int, members: list[object]) -> str:
    """Digest the members of a large container, reading only the blocks that have changed."""
    known = _remembered.get(key)
    if type(known) is not list:
        known = []
    blocks = []
    for number, start in enumerate(range(0, len(members), _BLOCK_SIZE)):
        own_members = members[start : start + _BLOCK_SIZE]
        if number < len(known) and known[number].is_of(own_members):
            blocks.append(known[number])
        else:
            blocks.append(_Block(own_members))
    _remember(key, blocks)
    return digest_texts([block.digest for block in blocks])


def _digest_long_text(text: str | bytes) -> str:
    known = _remembered.get(id(text))
    if type(known) is tuple and known[0] is text:
        return str(known[1])
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    digest = type(text).__name__ + blake2b(data, digest_size=8).hexdigest()
    _remember(id(text), (text, digest))
    return digest


def _remember(key: int, entry: object, memory: dict[int, Any] = _remembered) -> None:
    memory.pop(key, None)
    memory[key] = entry
    for oldest in list(memory)[:-_MAX_REMEMBERED]:
        memory.pop(oldest, None)


@lru_cache(maxsize=1024)
def _is_own_module(name: str) -> bool:
    return is_users_own(name)
