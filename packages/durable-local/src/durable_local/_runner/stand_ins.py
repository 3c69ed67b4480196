"""`LocalRunner(steps=)`: checks what it is given, and that each entry has stood in for a step."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from durable_core.extend.hosts import Kinds, item_path, require_callable
from durable_local._errors import RunnerError
from durable_local._service.execution import Execution

StandIns = Mapping[str, Callable[..., Any]]

_MAX_NAMES_SHOWN = 12


def read_steps(steps: StandIns | None) -> StandIns:
    """Return a copy of the `steps` option. Raise `TypeError` unless it maps text to functions."""
    for key, fn in (steps or {}).items():
        if not isinstance(key, str):
            raise TypeError(f"The keys of steps are names or paths, not {key!r}.")
        require_callable(fn, f"steps[{key!r}]")
    return dict(steps or {})


def step_keys(executions: Iterable[Execution]) -> dict[str, None]:
    """Return the names and paths of the steps in these histories, as an ordered set.

    A history also holds what ran in workers, and under earlier runners.
    """
    keys: dict[str, None] = {}
    for execution in executions:
        for key in _keys_in(execution):
            if key:
                keys[key] = None
    return keys


def check_matched(steps: StandIns, known: Collection[str]) -> None:
    """Raise `RunnerError` unless each stand-in has one of the `step_keys` in `known`."""
    unmatched = [repr(key) for key in steps if key not in known]
    if unmatched:
        some = ", ".join(repr(key) for key in list(known)[:_MAX_NAMES_SHOWN]) or "none"
        raise RunnerError(
            f"The run has succeeded, but no step matched {', '.join(unmatched)} of steps=. "
            f"The first names and paths of its steps are: {some}."
        )


def _keys_in(execution: Execution) -> Iterator[str | None]:
    """Yield each name and path by which a stand-in could have matched a step of the execution."""
    operations = execution.operations
    parents = {operation.get("ParentId") for operation in operations.values()}
    for id, operation in operations.items():
        subtype = operation.get("SubType")
        # An empty map has no step, but a stand-in for it is no mistake.
        is_empty_map = subtype == Kinds.MAP.subtype and id not in parents
        if subtype != Kinds.STEP.subtype and not is_empty_map:
            continue
        facts = execution.facts_of(id)
        if subtype == Kinds.STEP.subtype and facts.get("Role") in ("item", "chunk"):
            batch = execution.facts_of(operation["ParentId"])
            yield from (batch.get("Name"), batch["Path"])
            first, count = facts["Items"]
            yield from (item_path(batch["Path"], index) for index in range(first, first + count))
        if facts.get("Role") != "chunk":
            yield from (facts.get("Name"), facts["Path"])
