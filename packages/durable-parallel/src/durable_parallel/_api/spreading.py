"""The parent's side of a map on `Lambdas`: cut the items into parts, and write their events."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from durable_core import LimitError, Retry, SerializationError, UsageError
from durable_core.extend.operations import (
    DEFAULT_STORAGE,
    USE_BLOBS,
    ContextSlot,
    Identity,
    Invocation,
    Kinds,
    Scope,
)
from durable_core.limits import BATCH_ITEMS, INVOKE_BYTES, MIB, OPERATIONS, STORED_BYTES
from durable_parallel._api.remote import registered_name
from durable_parallel._batch.regrouping import group_items, stored_groups
from durable_parallel._batch.spec import DEFAULT_RETRY, Job, Layout, MapPlan, list_items
from durable_parallel._branches.remote import PartBranch, start_part
from durable_parallel._part_event import (
    PartEvent,
    compact_json,
    require_key,
    write_retry,
    write_workers,
)
from durable_parallel._values.settings import Lambdas, Threads, check_count

_OWN_OPERATIONS = 2  # A part needs one operation for its execution, and one for its map.


class Spread:
    """A map on `Lambdas`, as a batch whose branches each invoke one part."""

    def __init__(self, plan: MapPlan, lambdas: Lambdas, items: Iterable[Any]) -> None:
        if plan.item_serde is not None:
            raise UsageError(
                "item_serde cannot travel to Lambdas. Give the whole handler that serde instead: "
                "@durable(serde=...)."
            )
        check_count("max_concurrency", plan.max_concurrency)
        fn, self._arguments = _take_apart(plan.fn)
        self._function = registered_name(fn)
        self._retry = None
        retry = DEFAULT_RETRY
        if plan.steps:
            self._retry = write_retry(plan.steps.retry)
            retry = cast(Retry, plan.steps.retry)  # `write_retry` has refused anything else.
        # The user's `on` is about the errors of items, and not about starting a part.
        self._start_retry = replace(retry, on=Exception)
        self._plan = plan
        self._inside = write_workers(lambdas.inside)
        self._items, self._count = list_items(items, BATCH_ITEMS)
        self._part_size = lambdas.part_size or max(1, math.ceil(self._count / lambdas.count))
        self._has_own_size = lambdas.part_size is not None
        self._most_open = min(lambdas.count, plan.max_concurrency or lambdas.count)
        self._stored_arguments: str | None = None

    def job(self, invocation: Invocation) -> Job:
        """Return the job that runs the parts."""
        plan = self._plan
        size = self._part_size
        uploads = invocation.storage.blobs is not None and not invocation.runner.is_local
        # The threads only write events. Unless that means uploading, one keeps them in order.
        thread_count = None if uploads else 1
        return Job(
            items=self._items,
            pair=plan.pairing(self._items, 0, will_recur=True),
            fn=plan.fn,
            count=self._count,
            layout=Layout(f"parts of {size}", plan.layout.rebuild_error, size, Kinds.PART.type),
            make_branches=self._make_branches,
            make_body=lambda _: start_part,
            workers=Threads(thread_count),
            max_concurrency=self._most_open,
            completion=plan.completion,
            item_serde=None,
            serde=plan.serde,
            prepare=self._prepare,
            defers_decoding=True,
        )

    def _prepare(self, slot: ContextSlot) -> None:
        self._slot = slot
        if not (slot.routine.invocation.runner.is_local or slot.has_ended):
            slot.routine.block(partial(require_key, slot.identity.path))
        if slot.record is None and self._items:
            slot.routine.go_live()
            slot.routine.block(self._check_parts)

    def _indexes(self, start: int) -> range:
        return range(start, min(start + self._part_size, self._count))

    def _identity(self, batch: Identity, indexes: range) -> Identity:
        name = f"map-items-{indexes[0]}-{indexes[-1]}"
        return batch.chunk(Kinds.PART, indexes.start, name, indexes)

    def _make_branches(
        self, slot: ContextSlot, scope: Scope, is_wanted: Callable[[int], bool]
    ) -> Iterable[PartBranch]:
        size = self._part_size
        stored = list(stored_groups(slot, 0).values())
        if stored and not self._has_own_size:
            # Added items must not move the boundaries, on which the idempotency keys depend.
            size = max(map(len, stored))
        for indexes in group_items(self._count, size, stored):
            if is_wanted(indexes.start):
                yield self._make_branch(scope, indexes, slot.record is None)

    def _make_branch(self, scope: Scope, indexes: range, is_new: bool) -> PartBranch:
        identity = self._identity(scope.identity, indexes)
        event = partial(self._write_event, indexes)
        return PartBranch(scope, identity, indexes, event, self._start_retry, is_new)

    def _write_event(self, indexes: range) -> str:
        plan = self._plan
        batch = self._slot.identity
        part = self._identity(batch, indexes)
        if self._stored_arguments is None:
            self._stored_arguments = self._store(self._arguments, f"The arguments of {batch.path}")
        max_concurrency = None
        if plan.max_concurrency:
            max_concurrency = plan.max_concurrency // self._most_open
        return PartEvent(
            function=self._function,
            arguments=self._stored_arguments,
            items=self._store(self._named_items(indexes), f"The items of {part.path}"),
            first_index=indexes.start,
            name=batch.name,
            path=batch.path,
            key_prefix=self._slot.routine.invocation.idempotency_key(part.id),
            inside=self._inside,
            max_concurrency=max_concurrency,
            flat=plan.flat,
            batch_size=plan.batch_size,
            retry=self._retry,
            is_async=self._slot.routine.invocation.bridge.is_async,
            timeout=plan.steps.timeout if plan.steps else None,
            **self._share_of_rate(indexes.start // self._part_size),
        ).write()

    def _share_of_rate(self, part: int) -> dict[str, Any]:
        """Return the fields of a part's event that give it its share of the map's `rate`.

        With `rate=10` and two parts at once, each makes 5 attempts a second. The first part begins
        at once and the second after 0.1 s, so that their attempts alternate. Any later part waits
        0.2 s, to leave a full gap after the part that it replaces.
        """
        if self._plan.limiter is None:
            return {}
        rate = self._plan.limiter.rate.per_second
        at_once = min(self._most_open, math.ceil(self._count / self._part_size))
        gaps = min(part, at_once)
        if self._slot.routine.invocation.runner.is_local:
            gaps = 1  # Here parts take turns, and each knows when another last made an attempt.
        return {"rate": rate / at_once, "first_delay": gaps / rate}

    def _named_items(self, indexes: range) -> list[Any]:
        items = self._items[indexes.start : indexes.stop]
        names = None
        if self._plan.item_name:
            names = list(map(self._plan.name_item, items, indexes))
        return [items, names]

    def _store(self, value: Any, what: str) -> str:
        try:
            draft = self._slot.routine.invocation.storage.draft(DEFAULT_STORAGE.serde, value)
        except SerializationError as error:
            cause = str(error).partition(" Return plain data")[0]
            raise SerializationError(
                f"{what} cannot be sent to Lambdas: {cause} A part's event holds no pickle, so "
                "pass plain data, such as a key by which the function loads the rest."
            ) from None
        return draft.save()

    def _check_parts(self) -> None:
        """Refuse now whatever can be known, so that no part starts in vain."""
        plan = self._plan
        path = self._slot.identity.path
        most = (OPERATIONS - _OWN_OPERATIONS) * plan.layout.branch_size
        size = len(self._indexes(0))
        if size > most and not plan.flat:
            raise LimitError(
                f"A part of {path} would have {size:,} items, but an execution may have "
                f"{OPERATIONS:,} operations. Pass Lambdas(part_size={most}) or less, or use "
                "map_steps with a larger batch_size."
            )
        storage = self._slot.routine.invocation.storage
        if storage.blobs is not None:  # Any size fits, so only check that an item can be stored.
            self._write_event(range(1))
            return
        total = 0
        for start in range(0, self._count, self._part_size):
            size = len(self._write_event(self._indexes(start)).encode())
            if size > INVOKE_BYTES:
                raise self._too_large(self._indexes(start), size)
            total += size
        if total > STORED_BYTES:
            raise LimitError(
                f"The parts of {path} need {total // MIB:,} MiB, but an execution may store "
                f"{STORED_BYTES // MIB} MiB. Pass keys or ranges as the items, or {USE_BLOBS}"
            )

    def _too_large(self, indexes: range, size: int) -> SerializationError:
        last = self._count - 1
        sizes = [self._size_of_items(range(index, index + 1)) for index in range(self._count)]
        smallest_event = self._write_event(range(last, last + 1))
        overhead = len(smallest_event.encode()) - sizes[last]
        room = INVOKE_BYTES - overhead
        if room >= max(sizes):
            remedy = f"Pass Lambdas(part_size={room // max(sizes)}) or less, or {USE_BLOBS}"
        else:
            remedy = f"No part_size would fit, so send less, or {USE_BLOBS}"
        path = self._identity(self._slot.identity, indexes).path
        return SerializationError(
            f"{path} needs an event of {size:,} bytes, but an invoke may carry {INVOKE_BYTES:,}. "
            + remedy
        )

    def _size_of_items(self, indexes: range) -> int:
        what = self._slot.identity.item(Kinds.STEP, 0, None, indexes.start).path
        return len(compact_json(self._store(self._named_items(indexes), what)).encode())


def _take_apart(fn: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any]]:
    """Return the function inside any partials, and their arguments as `[positional, keywords]`."""
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    while isinstance(fn, partial):
        positional = [*fn.args, *positional]
        keywords = fn.keywords | keywords
        fn = fn.func
    return fn, [positional, keywords]
