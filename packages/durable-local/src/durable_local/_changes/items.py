"""Describes items. An item's text holds all that it reaches, so none depends on another item."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

from durable_core.extend.fingerprints import (
    Fact,
    Policy,
    Survey,
    Variable,
    fingerprint,
    globals_named_in,
)
from durable_core.extend.hosts import is_standard_or_ours, is_users_own
from durable_local._changes.description import Description
from durable_local._changes.on_disk import Buffers, states_of_open_files, version_of
from durable_local._changes.plain_items import encode_plain

_DESCRIBED = b"\0"
"""No plain item's bytes begin with this."""


class ItemWalker:
    """Describes the items of one call, and collects what they reach as a `Description` does."""

    def __init__(self, buffers: Buffers, ignore: Iterable[str] = ()) -> None:
        self.libraries: set[str] = set()
        self.attribute_names: set[str] = set()
        self.global_names: set[str] = set()
        self.codes: list[CodeType] = []
        self.cached_functions: list[Any] = []
        self.variables: dict[Variable, Any] = {}

        self._buffers = buffers
        self._ignore = frozenset(ignore)
        policy = Policy(is_cautious=True, ignored=self._ignore, stand_in=self._describe_code)
        self._survey = Survey(policy, buffers)
        self._survey.libraries = self.libraries
        self._survey.cached_functions = self.cached_functions
        self._described: dict[tuple[int, bool], tuple[Any, Description]] = {}
        """The code described so far, by its id and whether docstrings count.

        Each entry holds the object too, so that its id cannot be reused.
        """
        self._is_sharing = False
        self._are_docstrings_read = True

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Hash an object only once, however many of the items in this block hold it.

        None of the user's code may run inside the block. Outside one, each item is read afresh,
        since a generator may hand out one list again, changed.
        """
        self._is_sharing = True
        try:
            yield
        finally:
            self._is_sharing = False
            self._survey.known.clear()

    def encode(
        self, items: Sequence[Any], function: Description
    ) -> tuple[list[bytes], dict[int, set[str]]]:
        """Return bytes that stand for each of a function's items, and any doubts by position."""
        encoded: list[Any] = [None] * len(items)
        if not function.evaluating_scopes:  # Otherwise a string may name one of its globals.
            encoded = encode_plain(items)
        doubts_by_position: dict[int, set[str]] = {}
        if all(encoded):
            return encoded, doubts_by_position

        with self.sharing():
            for position, item in enumerate(items):
                if encoded[position] is None:
                    text, doubts = self.describe_item(item, function)
                    encoded[position] = _DESCRIBED + text.encode(errors="surrogatepass")
                    if doubts:
                        doubts_by_position[position] = doubts
        return encoded, doubts_by_position

    def describe_item(self, item: Any, function: Description | None = None) -> tuple[str, set[str]]:
        """Return an item's text and its doubts. `function` describes what it will be given to."""
        survey = self._survey
        are_docstrings_read = function is None or function.may_read_docstrings
        scopes = function.evaluating_scopes if function else []
        if are_docstrings_read != self._are_docstrings_read:
            self._are_docstrings_read = are_docstrings_read
            survey.known.clear()

        text = fingerprint(item, survey)
        # The item may be a query, such as "x < @LIMIT", that names one of the function's globals.
        for scope, evaluators in scopes:
            variables = globals_named_in(_strings_in(item), scope, evaluators)
            variables = survey.without_ignored(variables, scope.get("__name__", ""))
            if variables:
                text += fingerprint(variables, survey)

        survey.strings.clear()
        if not self._is_sharing:
            survey.known.clear()
        if not survey.facts:
            return text, set()
        facts = survey.facts_since(0)
        survey.facts.clear()

        libraries = sorted(subject for fact, subject in facts if fact is Fact.LIBRARY)
        versions = [version_of(name) for name in libraries if not is_standard_or_ours(name)]
        files = states_of_open_files(facts, self._buffers)
        doubts = {subject for fact, subject in facts if fact in (Fact.DOUBT, Fact.UNREADABLE)}
        return f"{text}{versions}{files}", doubts

    def _describe_code(self, value: Any) -> str | None:
        """Return the digest of a function, a class or a module in an item. Else return None."""
        if not isinstance(value, FunctionType | type | ModuleType):
            return None
        module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if not is_users_own(module_name) and not isinstance(value, FunctionType):
            return None

        key = (id(value), self._are_docstrings_read)
        if key not in self._described:
            description = Description(
                value, self._buffers, self._ignore, is_read=self._are_docstrings_read
            )
            self._described[key] = value, description
            self.libraries |= description.libraries
            self.attribute_names |= description.attribute_names
            self.global_names |= description.global_names
            self.codes += description.codes
            self.cached_functions += description.cached_functions
            self.variables |= description.variables
        _, description = self._described[key]
        for doubt in description.doubts:
            self._survey.note(Fact.DOUBT, doubt)
        return description.digest


def _strings_in(item: object) -> list[str]:
    """Return the item if it is a string, or else the strings that it holds directly."""
    values: Iterable[object]
    if isinstance(item, dict):
        values = item.values()
    elif isinstance(item, list | tuple):
        values = item
    else:
        values = [item, *getattr(item, "__dict__", {}).values()]
    return [value for value in values if type(value) is str]
