"""What the maps share about their items: order, names, and how items become steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from durable_core import StepError
from durable_core.extend.operations import Identity, Kind, Scope, StepPlan, StepSlot, bind
from durable_parallel._branches.base import Branch
from durable_parallel._branches.chunk import ChunkBody, ChunkBranch
from durable_parallel._branches.step import StepBody, StepBranch
from durable_parallel._schedule.batch import Layout
from durable_parallel._tasks.task import Body

MAP = Kind("CONTEXT", "Map", "map")


@dataclass
class StepBranches:
    """Makes the branches of a `map_steps`, or of one window of an `imap`."""

    values: Sequence[Any]
    batch_size: int
    item_name: Callable[..., str] | None = None
    first_index: int = 0

    def __call__(self, scope: Scope, start: int, is_new: bool) -> Branch[Any]:
        batch, values = scope.identity, self.values
        first = self.first_index + start
        label = name_item(self.item_name, values[start], first)
        if self.batch_size == 1:
            identity = batch.child(StepSlot.KIND, start, label, f"{batch.path}[{first}]")
            return StepBranch(scope, identity, start, values[start], is_new)
        chunk = values[start : start + self.batch_size]
        last = first + len(chunk) - 1
        if self.item_name is None:
            label = f"map-items-{first}-{last}"
        elif last > first:
            label = f"{label} to {name_item(self.item_name, chunk[-1], last)}"
        path = f"{batch.path}[{first}-{last}]"
        identity = batch.child(StepSlot.KIND, start // self.batch_size, label, path)
        return ChunkBranch(scope, identity, start, chunk, is_new, self.first_index)


def steps_layout(batch_size: int) -> Layout:
    return Layout(f"steps of {batch_size}", StepError.as_raised, batch_size)


def step_body(plan: StepPlan, batch_size: int, first_index: int, batch: Identity) -> Body:
    return StepBody(plan) if batch_size == 1 else ChunkBody(plan, batch, first_index)


def refuse_sets(items: object) -> None:
    if isinstance(items, set | frozenset):
        raise TypeError(
            "A set's order differs between invocations, so replay would mix up its items' results. "
            "Pass sorted(items)."
        )


def name_item(item_name: Callable[..., str] | None, item: Any, index: int) -> str:
    if item_name is None:
        return f"map-item-{index}"
    return as_name(bind(item_name, item, extra=index)())


def as_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A branch's name must be text, not {name!r}.")
    return str.__str__(name)  # an enum's member would be shown by its Python name
