"""What the maps share: their options, and how their items become branches on one machine."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

from durable_core import Retry, Serde, StepError
from durable_core.extend.operations import (
    ContextSlot,
    Identity,
    Kind,
    Scope,
    StepPlan,
    StepSlot,
    bind,
    show_as_index,
)
from durable_parallel._branches.base import Branch
from durable_parallel._branches.chunk import ChunkBody, ChunkBranch
from durable_parallel._branches.flat import FLAT, FlatBranch
from durable_parallel._branches.nested import MapBody, NestedBranch
from durable_parallel._branches.step import StepBody, StepBranch
from durable_parallel._schedule.batch import Job, Layout
from durable_parallel._tasks.task import Body
from durable_parallel._values.completion import Completion
from durable_parallel._values.settings import Processes, Threads

X = TypeVar("X")

MAP = Kind("CONTEXT", "Map", "map")
MAP_ITEM = Kind("CONTEXT", "MapIteration", "item")
DEFAULT_RETRY = Retry()
EVERY_ITEM = Completion.all_completed()

show_as_index("map-item-", "map-items-", "parallel-branch-")


@dataclass(frozen=True, kw_only=True)
class MapPlan:
    """A map's function and options, apart from its items and its workers."""

    fn: Callable[..., Any]
    steps: StepPlan | None = None
    """If it is given, each item is a step. Otherwise each has a context."""
    batch_size: int = 1
    flat: bool = False
    item_name: Callable[..., str] | None = None
    max_concurrency: int | None = None
    completion: Completion = EVERY_ITEM
    item_serde: Serde[Any] | None = None
    serde: Serde[Any] | None = None
    defers_decoding: bool = False

    @property
    def layout(self) -> Layout:
        if self.steps:
            return Layout(f"steps of {self.batch_size}", StepError.as_raised, self.batch_size)
        return context_layout(self.flat)

    def job(
        self, workers: Threads | Processes, items: Sequence[Any], count: int, first_index: int = 0
    ) -> Job:
        return Job(
            items=items,
            count=count,
            layout=self.layout,
            make_branch=partial(self._make_branch, items, first_index),
            make_body=partial(self._make_body, first_index),
            workers=workers,
            max_concurrency=self.max_concurrency,
            completion=self.completion,
            item_serde=self.item_serde,
            serde=self.serde,
            first_index=first_index,
            defers_decoding=self.defers_decoding,
            is_async=iscoroutinefunction(self.fn),
        )

    def name_item(self, item: Any, index: int) -> str:
        if self.item_name is None:
            return f"map-item-{index}"
        return as_name(bind(self.item_name, item, extra=index)())

    def _make_body(self, first_index: int, batch: Identity) -> Body:
        if self.steps is None:
            return MapBody(self.fn, self.item_serde, first_index)
        if self.batch_size == 1:
            return StepBody(self.steps)
        return ChunkBody(self.steps, batch, first_index)

    def _make_branch(
        self, items: Sequence[Any], first_index: int, scope: Scope, start: int, is_new: bool
    ) -> Branch[Any]:
        if self.batch_size > 1:
            return self._make_chunk(items, first_index, scope, start, is_new)
        batch, item, index = scope.identity, items[start], first_index + start
        name, path = self.name_item(item, index), f"{batch.path}[{index}]"
        if self.steps:
            identity = batch.child(StepSlot.KIND, start, name, path)
            return StepBranch(scope, identity, start, item, is_new)
        if self.flat:
            return FlatBranch(scope, batch.child(FLAT, start, name, path), start, item, is_new)
        return NestedBranch(scope, batch.child(MAP_ITEM, start, name, path), start, item, is_new)

    def _make_chunk(
        self, items: Sequence[Any], first_index: int, scope: Scope, start: int, is_new: bool
    ) -> Branch[Any]:
        batch, chunk = scope.identity, items[start : start + self.batch_size]
        first = first_index + start
        last = first + len(chunk) - 1
        if self.item_name is None:
            name = f"map-items-{first}-{last}"
        elif last == first:
            name = self.name_item(chunk[0], first)
        else:
            name = f"{self.name_item(chunk[0], first)} to {self.name_item(chunk[-1], last)}"
        path = f"{batch.path}[{first}-{last}]"
        identity = batch.child(StepSlot.KIND, start // self.batch_size, name, path)
        return ChunkBranch(scope, identity, start, chunk, is_new, first_index)


def context_layout(flat: bool) -> Layout:
    return Layout("flat" if flat else "nested", ContextSlot.error)


def list_items(items: Iterable[X], most: int) -> tuple[list[X], int]:
    """The items and their count. Of too many, no more are drawn than it takes to refuse them."""
    refuse_sets(items)
    try:
        count = length_hint(items)
    except OverflowError:
        count = sys.maxsize
    if count > most:
        return [], count
    values = list(islice(items, most + 1))
    return values, len(values)


def refuse_sets(items: object) -> None:
    if isinstance(items, set | frozenset):
        raise TypeError(
            "A set's order differs between invocations, so replay would mix up its items' results. "
            "Pass sorted(items)."
        )


def as_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A branch's name must be text, not {name!r}.")
    return str.__str__(name)  # an enum's member would be shown by its Python name
