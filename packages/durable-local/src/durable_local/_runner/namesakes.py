"""Finds the operations that their names do not tell apart, and what else does.

A *group* holds the operations whose paths differ only in positions. So `work#1/charge` and
`work#2/charge`, which two tasks make, are one group, as are the steps of a loop that are all named
`charge`. `orders[1]/charge` and `orders[2]/charge` are not, since a map checks its own items.
"""

import re
from collections import defaultdict
from collections.abc import Hashable

from durable_core.extend.hosts import Identity, Kinds, StepDigest, StoredStep
from durable_local._service.execution import Execution

_POSITION = re.compile(r"#\d+")


def group_of(path: str) -> str:
    """Return a path without the positions in it."""
    return _POSITION.sub("#", path)


class Namesakes:
    """Says which stored operations are one of several, in the history or in today's code."""

    def __init__(self, execution: Execution, todays: list[tuple[Identity, str]]) -> None:
        """`todays` has the identity and the code's digest of each operation that replay reached."""
        self._execution = execution
        self._keys: dict[str, Hashable] = {}
        ids_by_key: defaultdict[Hashable, set[str]] = defaultdict(set)
        for id, operation in execution.operations.items():
            is_named_batch = operation.get("SubType") in Kinds.BATCHES and operation.get("Name")
            if id == execution.id or is_named_batch:
                continue
            code = execution.facts.get(id, {}).get("Step", "").partition(" ")[0]
            key = _key_of(execution.path(id), operation.get("Name"), code)
            if key is not None:
                self._keys[id] = key
                ids_by_key[key].add(id)
        for identity, code in todays:
            key = _key_of(identity.path, identity.name, code)
            if key is not None:
                ids_by_key[key].add(identity.id)
                self._keys.setdefault(identity.id, key)
        self._repeated_keys = {key for key, ids in ids_by_key.items() if len(ids) > 1}

    def is_repeated(self, id: str) -> bool:
        """Return whether an operation, or a context around it, is one of several."""
        ids = [id, *(context["Id"] for context in self._execution.ancestors(id))]
        return any(self._keys.get(candidate) in self._repeated_keys for candidate in ids)


class GroupSummary:
    """What the steps of one group have in common, in the history and in today's code."""

    def __init__(self, stored: list[StoredStep], todays: list[StepDigest]) -> None:
        self._varying = _varying_names(stored) | _varying_names(todays)
        self._todays_digests: set[str] = set()
        self._unreadable_ids: defaultdict[Hashable, set[int]] = defaultdict(set)
        for step in todays:
            self._todays_digests.update(step.values.values())
            for name, value in step.unreadable_objects().items():
                self._unreadable_ids[step.code, _values_of(step), name].add(id(value))

    def is_common(self, name: str) -> bool:
        """Return whether a variable has one value in all the stored steps, and one in today's."""
        return name not in self._varying

    def has_lost(self, name: str, stored: StoredStep, today: StepDigest) -> bool:
        """Return whether a variable that an edit has dropped may have told this step from another.

        It has not been lost if today's step has its value under another name.
        """
        digest = stored.values[name]
        if digest in today.values.values():
            return False
        return not self.is_common(name) or digest in self._todays_digests

    def unreadable_differences(self, today: StepDigest) -> list[str]:
        """Return the variables that cannot be read, if only they tell this step from another."""
        return [
            f"{name} (which cannot be read)"
            for name in today.unreadable_objects()
            if len(self._unreadable_ids[today.code, _values_of(today), name]) > 1
        ]


def _key_of(path: str, name: str | None, code: str) -> Hashable:
    """Return what an operation shares with its repeats, or None if it can have none."""
    if name:
        # A name may itself end in what looks like a position, as `order#7` does.
        label = path[-len(name) :]
        return group_of(path.removesuffix(label)), label
    is_window = path.rpartition("/")[2].startswith(f"{Kinds.STREAM.label}#")
    if is_window or not code:
        return None
    # Unnamed operations are repeats of each other only if one piece of code makes them.
    return group_of(path), code


def _values_of(step: StepDigest) -> Hashable:
    return frozenset(step.values.items())


def _varying_names(steps: list[StoredStep] | list[StepDigest]) -> set[str]:
    """Return the names of the variables that do not have one value in all of these steps."""
    first_digests: dict[str, str] = {}
    varying = set()
    for step in steps:
        for name, digest in step.values.items():
            if first_digests.setdefault(name, digest) != digest:
                varying.add(name)
    return varying
