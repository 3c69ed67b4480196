"""What a batch is to do: its options, its layout, and how its items become branches."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import iscoroutinefunction
from itertools import islice
from operator import length_hint
from typing import Any, Literal, NamedTuple, TypeVar

from durable_core import DurableError, Retry, Serde, StepError
from durable_core.extend.operations import (
    ContextSlot,
    Digester,
    Facts,
    Identity,
    Kinds,
    Scope,
    StepPlan,
    bind,
)
from durable_core.limits import BATCH_ITEMS, OPERATIONS
from durable_core.service import ErrorObject
from durable_parallel._batch.pairing import pair_items
from durable_parallel._batch.regrouping import group_items, stored_groups
from durable_parallel._branches.base import Branch
from durable_parallel._branches.context import ContextBranch, MapBody
from durable_parallel._branches.spans import Cutter, Sizer, SpansBody
from durable_parallel._branches.steps import StepsBody, StepsBranch
from durable_parallel._rates import Limiter
from durable_parallel._tasks import Body, Kept
from durable_parallel._values.settings import Completion, Settings, check_settings

X = TypeVar("X")

BatchSize = int | Literal["auto"]

DEFAULT_RETRY = Retry()
EVERY_ITEM = Completion.all_completed()


class Layout(NamedTuple):
    """How a batch's items lie in the history."""

    name: str
    """The stored name: "nested", "flat", "steps of N", "steps of auto" or "parts of N"."""
    rebuild_error: Callable[[ErrorObject, str], DurableError]
    branch_size: int = 1
    """The most items that one branch holds."""
    record_type: str | None = None
    """The type of a branch's record, if each has one whose position is the branch's first index."""

    def operations(self, items: int) -> int:
        """Return the least number of operations that so many items need."""
        if self.name == "flat":
            return 0  # A flat branch may record nothing.
        return math.ceil(items / self.branch_size)

    @property
    def most_items(self) -> int:
        """The largest number of items that a batch with this layout can have."""
        if self.name == "flat":
            return BATCH_ITEMS
        return min(BATCH_ITEMS, OPERATIONS * self.branch_size)


MakeBranches = Callable[[ContextSlot, Scope, Callable[[int], bool]], Iterable[Branch]]
"""A function that makes a batch's branches.

It gets the batch's slot, its scope, and a test that says by its first index if a branch is wanted.
"""


def evenly(make: Callable[[Scope, int, bool], Branch], count: int) -> MakeBranches:
    """Return a `MakeBranches` that makes one branch for each of `count` items.

    `make` gets the batch's scope, the item's index, and whether the batch has no record yet.
    """

    def make_branches(
        slot: ContextSlot, scope: Scope, is_wanted: Callable[[int], bool]
    ) -> Iterable[Branch]:
        for index in range(count):
            if is_wanted(index):
                yield make(scope, index, slot.record is None)

    return make_branches


@dataclass(kw_only=True, eq=False, repr=False)
class Job:
    """All that a batch needs to run: its items, how they become branches, and its options."""

    items: Sequence[Any]
    pair: Callable[[ContextSlot], Facts] | None = None
    """Checks that the batch has the same items or branches as when it began."""
    fn: Callable[..., Any] | None = None
    """The user's function, if this is a map or the first window of a stream."""
    count: int
    layout: Layout
    make_branches: MakeBranches
    make_body: Callable[[Identity], Body]
    workers: Settings
    max_concurrency: int | None
    completion: Completion
    item_serde: Serde[Any] | None
    serde: Serde[Any] | None
    first_index: int = 0
    """The index that paths and names show for the first item of a part or of a window."""
    next_window: Callable[[int], int] | None = None
    """For a window, turns the number of tasks that ran at once into the next window's size."""
    is_cut_short: bool = False
    """Whether it is a window that lacks items because its stream's source raised."""
    prepare: Callable[[ContextSlot], None] | None = None
    """Called with the batch's slot, before anything is stored."""
    defers_decoding: bool = False
    """Whether each result is decoded only when it is first read."""
    is_async: bool = False
    """Whether its functions are known to be async."""
    has_steps: bool = False
    """Whether its items are steps, and not contexts."""
    limiter: Limiter | None = None
    kept: Kept = field(default_factory=Kept)

    def __post_init__(self) -> None:
        check_settings(self.workers, self.max_concurrency, self.has_steps)
        if not isinstance(self.completion, Completion):
            raise TypeError(f"completion must be a Completion, not {self.completion!r}.")


@dataclass(kw_only=True, eq=False, repr=False)
class MapPlan:
    """A map's function and options, apart from its items and its workers."""

    fn: Callable[..., Any]
    steps: StepPlan | None = None
    """If it is given, each item is a step. Otherwise each has a context."""
    batch_size: BatchSize = 1
    flat: bool = False
    item_name: Callable[..., str] | None = None
    digester: Digester | None = None
    """Describes the items for replay to check. A part has none, since its event holds them."""
    max_concurrency: int | None = None
    completion: Completion = EVERY_ITEM
    item_serde: Serde[Any] | None = None
    serde: Serde[Any] | None = None
    defers_decoding: bool = False
    limiter: Limiter | None = None
    sizer: Sizer = field(default_factory=Sizer)
    kept: Kept = field(default_factory=Kept)

    @property
    def layout(self) -> Layout:
        """How this map's items lie in the history."""
        if self.steps:
            size = BATCH_ITEMS if self.batch_size == "auto" else self.batch_size
            record_type = Kinds.STEP.type if size == 1 else None
            return Layout(f"steps of {self.batch_size}", StepError.as_raised, size, record_type)
        return context_layout(self.flat)

    def job(self, workers: Settings, items: Sequence[Any], count: int, first_index: int = 0) -> Job:
        """Return the job that runs this map's function for `items` on `workers`."""
        make_branches: MakeBranches
        if self.batch_size == 1:
            make_branches = evenly(partial(self._make_branch, items, first_index), count)
        elif self.batch_size == "auto":
            make_branches = partial(self._make_spans, items, first_index)
        else:
            make_branches = partial(self._make_chunks, items, first_index)
        return Job(
            items=items,
            pair=self.pairing(items, first_index),
            fn=None if first_index else self.fn,
            count=count,
            layout=self.layout,
            make_branches=make_branches,
            make_body=partial(self._make_body, first_index),
            workers=workers,
            max_concurrency=self.max_concurrency,
            completion=self.completion,
            item_serde=self.item_serde,
            serde=self.serde,
            first_index=first_index,
            defers_decoding=self.defers_decoding,
            is_async=iscoroutinefunction(self.fn),
            has_steps=self.steps is not None,
            kept=self.kept,
            limiter=self.limiter,
        )

    def pairing(
        self, items: Sequence[Any], first_index: int, will_recur: bool = False
    ) -> Callable[[ContextSlot], Facts] | None:
        """Describe the items now, before any of them can change, and return their check."""
        if self.digester is None:
            return None
        described = self.digester.describe(items, will_recur)
        return partial(pair_items, items=described, first_index=first_index)

    def name_item(self, item: Any, index: int) -> str:
        """Return the name under which the history shows an item."""
        if self.item_name is None:
            return f"map-item-{index}"
        return as_name(bind(self.item_name, item, extra=index)())

    def _make_body(self, first_index: int, batch: Identity) -> Body:
        if self.steps is None:
            return MapBody(self.fn, self.item_serde, first_index)
        limiter_id = self.limiter.id if self.limiter else ""
        if self.batch_size == "auto":
            return SpansBody(self.steps, batch, first_index, limiter_id)
        return StepsBody(self.steps, batch, first_index, limiter_id)

    def _make_spans(
        self,
        items: Sequence[Any],
        first_index: int,
        slot: ContextSlot,
        scope: Scope,
        is_wanted: Callable[[int], bool],
    ) -> Iterable[Branch]:
        least = 1
        if slot.routine.invocation.runner.has_quota:
            operations_left = OPERATIONS - slot.routine.journal.count()
            max_chunks = max(1, operations_left // 2)  # The other half is kept for retries.
            least = math.ceil(len(items) / max_chunks)
        branches = Cutter(scope, items, first_index, self.sizer, least).branches(slot)
        return (branch for branch in branches if is_wanted(branch.index))

    def _make_branch(
        self, items: Sequence[Any], first_index: int, scope: Scope, start: int, is_new: bool
    ) -> Branch:
        item = items[start]
        index = first_index + start
        name = self.name_item(item, index)
        if self.steps:
            identity = scope.identity.item(Kinds.STEP, start, name, index)
            return StepsBranch(scope, identity, start, item, is_new, is_chunk=False)
        kind = Kinds.VIRTUAL if self.flat else Kinds.MAP_ITEM
        identity = scope.identity.item(kind, start, name, index)
        return ContextBranch(scope, identity, start, item, is_new)

    def _make_chunks(
        self,
        items: Sequence[Any],
        first_index: int,
        slot: ContextSlot,
        scope: Scope,
        is_wanted: Callable[[int], bool],
    ) -> Iterable[Branch]:
        size = self.layout.branch_size
        stored = stored_groups(slot, first_index)
        for id, group in stored.items():
            if scope.identity.chunk(Kinds.STEP, _chunk_position(group, size), "", group).id != id:
                raise slot.mismatch("chunks of another size", f"batch_size={size}")
        for group in group_items(len(items), size, list(stored.values())):
            if is_wanted(group.start):
                yield self._make_chunk(items, first_index, scope, group, slot.record is None)

    def _make_chunk(
        self, items: Sequence[Any], first_index: int, scope: Scope, group: range, is_new: bool
    ) -> Branch:
        start = group.start
        chunk = items[start : group.stop]
        indexes = range(first_index + start, first_index + start + len(chunk))
        name = f"map-items-{indexes[0]}-{indexes[-1]}"
        if self.item_name:
            name = self.name_item(chunk[0], indexes[0])
            if len(chunk) > 1:
                name += f" to {self.name_item(chunk[-1], indexes[-1])}"
        position = _chunk_position(group, self.layout.branch_size)
        identity = scope.identity.chunk(Kinds.STEP, position, name, indexes)
        if self.item_name and not is_new:
            # A retry may have replaced the item that it is named after.
            record = scope.routine.journal.get(identity.id)
            if record and record.facts.get("Role") == "chunk":
                identity = identity._replace(name=record.facts["Name"])
        return StepsBranch(scope, identity, start, chunk, is_new, is_chunk=True)


def _chunk_position(group: range, size: int) -> int | str:
    """Return the position from which a chunk's id is derived, which is usually its number.

    Only items that a retry has added can begin between two of the usual boundaries.
    """
    if group.start % size:
        return f"from-{group.start}"
    return group.start // size


def check_batch_size(size: object, what: str = "batch_size") -> None:
    """Raise `ValueError` unless `size` is a whole number of at least 1, or "auto"."""
    if size != "auto" and (type(size) is not int or size < 1):
        raise ValueError(f'{what} must be a whole number of at least 1, or "auto", not {size!r}.')


def context_layout(flat: bool) -> Layout:
    """Return the layout of a batch whose items each have a context."""
    if flat:
        return Layout("flat", ContextSlot.error)
    return Layout("nested", ContextSlot.error, record_type=Kinds.MAP_ITEM.type)


def list_items(items: Iterable[X], most: int) -> tuple[list[X], int]:
    """Return the items as a list, and their count.

    If there are more than `most`, the list is incomplete: we read only enough to refuse them.
    """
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
    """Raise `TypeError` if the items are a set, whose order replay cannot rely on."""
    if isinstance(items, set | frozenset):
        raise TypeError(
            "A set's order differs between invocations, so replay would mix up its items' results. "
            "Pass sorted(items)."
        )


def as_name(name: object) -> str:
    """Return a branch's name as a plain `str`, or raise `TypeError` if it is not text."""
    if not isinstance(name, str):
        raise TypeError(f"A branch's name must be text, not {name!r}.")
    return str.__str__(name)  # An enum's member would be shown by its Python name.
