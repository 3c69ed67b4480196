"""Tells a worker what the parent has changed in the user's modules, which it imports afresh.

    the parent --Follow: a fingerprint of each variable that the function reaches--> a worker
               <--AskVariable: only where the worker's own fingerprint differs-------'
               --VariableReply: the value, or else a fingerprint of each part-------->

This is the parent's side, and `following` is the worker's.
"""

import sys
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from durable_core.extend.fingerprints import (
    CACHED_FUNCTION,
    Policy,
    Survey,
    Variable,
    fingerprint,
    is_weak,
    read_variables,
)
from durable_core.extend.operations import is_users_own
from durable_parallel._wire.caches import contents_of
from durable_parallel._wire.messages import Route, VariableReply
from durable_parallel._wire.parts import (
    MISSING,
    dispatcher_of,
    fingerprint_of,
    fingerprint_of_native,
    parts_of,
    strong_fingerprint_of,
    value_of,
)


class PickledVariable(NamedTuple):
    """A value's pickle, if it has one, and what `VariableReply` says about that pickle."""

    pickled: bytes | None
    has_copied_code: bool
    has_weak_references: bool


PickleVariable = Callable[[Any], PickledVariable]


class Variables:
    """The variables that a batch's function and items reach in modules that a worker imports."""

    def __init__(self, is_imported: Callable[[str], bool]) -> None:
        self.found: list[tuple[Variable, str]] = []
        """Each variable with its fingerprint. Later items may add to the end."""
        self.survey = Survey(
            Policy(follows_module=self._is_followed, stand_in=fingerprint_of_native)
        )
        self._is_imported = is_imported

    def note_named(self, code: Any) -> None:
        """Take in a function, a class or a module that is sent by its name."""
        fingerprint(code, self.survey)
        is_function = type(code) in (FunctionType, CACHED_FUNCTION)
        if is_function and code.__qualname__.isidentifier():
            self.survey.reach(Variable(code.__module__, "", code.__qualname__), code)

    def note_copied(self, fn: FunctionType) -> None:
        """Take in the names that a function uses, when it is sent with its own variables."""
        self.survey.note_code(fn.__code__, fn.__globals__.get("__package__"))

    def collect(self) -> None:
        """Add to `found` all that has been reached since the last call."""
        self.found += read_variables(self.survey).items()

    def describe(self, variable: Variable, route: Route, pickle: PickleVariable) -> VariableReply:
        """Answer a worker that asks for a variable, or for the part that `route` leads to."""
        owner = variable.find_owner()
        value = MISSING
        if owner is not None:
            value = value_of(owner, variable.name)
        holder = None
        for key in route:
            holder = value
            value = parts_of(value).get(key)
        if value is MISSING:  # Another thread has deleted it since the map began.
            value = None
        type_name = type(value).__qualname__
        if _is_mock(value):
            return VariableReply(None, type_name, {}, [], is_mock=True, has_copied_code=False)

        pickled, has_copied_code, has_weak_references = pickle(value)
        part_fingerprints = {}
        modules = []
        strong_fingerprint = None
        # A function's pickle may be only its name, which says nothing of what it holds.
        is_function = isinstance(value, FunctionType) or dispatcher_of(value)
        if pickled is None or is_function or has_weak_references:
            part_fingerprints = {key: fingerprint_of(part) for key, part in parts_of(value).items()}
            modules = self._modules_with_code_in(value)
            strong_fingerprint = strong_fingerprint_of(value)
        reply = VariableReply(
            pickled,
            type_name,
            part_fingerprints,
            modules,
            False,
            has_copied_code,
            has_weak_references=has_weak_references,
            strong_fingerprint=strong_fingerprint,
            is_required=_is_required(value, holder),
        )
        if type(value) is CACHED_FUNCTION:
            contents = contents_of(value)
            # Two different clients may have one fingerprint, so only data is compared.
            if contents and pickle(contents).pickled is not None:
                return reply._replace(cache_fingerprint=fingerprint_of(contents))
        return reply

    def _is_followed(self, module_name: str) -> bool:
        return module_name in sys.modules and self._is_imported(module_name)

    def _modules_with_code_in(self, value: Any) -> list[str]:
        """Return the user's modules that define what a value holds, in the order of their import.

        If the value is a registry, these are the plugins that have filled it.
        """
        names = set()

        def note(part: Any) -> str | None:
            if type(part) is FunctionType:
                names.add(part.__globals__.get("__name__"))
            elif issubclass(type(part), type):
                names.add(part.__module__)
            return fingerprint_of_native(part)

        fingerprint(value, Survey(Policy(stand_in=note), self.survey.buffers))
        loaded = [name for name in list(sys.modules) if name in names]
        return [name for name in loaded if is_users_own(name) and self._is_imported(name)]


def _is_required(part: object, holder: object) -> bool:
    """Return whether a part is a script's class or function in a set, a deque or a weak container.

    Any other part that cannot be pickled is taken for a client, or for an entry of a cache.
    """
    if not is_weak(holder) and not isinstance(holder, set | frozenset | deque):
        return False
    return isinstance(part, type | FunctionType) and part.__module__ == "__main__"


def _is_mock(value: object) -> bool:
    if isinstance(value, FunctionType):
        return hasattr(value, "mock")  # `create_autospec` makes a real function around one.
    return any(cls.__module__ == "unittest.mock" for cls in type(value).__mro__)
