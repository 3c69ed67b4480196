"""Cancels groups of tasks and operations, and waits until they have cleaned up."""

import asyncio
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from durable_parallel._asyncio.tasks import DurableTask, TrackedFuture


def cancel_unless_cleaning_up(futures: Iterable[TrackedFuture]) -> None:
    """Cancel each of these, unless that would interrupt its cleaning up or its undo steps."""
    for future in futures:
        is_winding_up = isinstance(future, DurableTask) and future.is_winding_up
        if not (future.is_cancelling or future.is_undoing or is_winding_up):
            future.cancel()


async def wait_despite_cancelling(futures: Sequence[TrackedFuture]) -> None:
    """Wait until all of these are done. If the caller is cancelled meanwhile, raise that after."""
    cancellation = None
    while True:
        unfinished = [future for future in futures if not future.done()]
        if not unfinished:
            break
        try:
            with _shielded_from_anyio():
                await asyncio.wait(unfinished)
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


def _shielded_from_anyio() -> AbstractContextManager[object]:
    """Return a block in which anyio does not cancel us.

    Inside a cancelled scope, anyio cancels every await again, so the loop above would never rest.
    """
    anyio = sys.modules.get("anyio")
    if anyio is None:
        return nullcontext()
    shield: AbstractContextManager[object] = anyio.CancelScope(shield=True)
    return shield
