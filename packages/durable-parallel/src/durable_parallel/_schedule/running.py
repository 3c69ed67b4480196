"""Gives a scheduler its workers and a shared journal, and takes both away again."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from durable_core import Progress
from durable_core.extend.operations import (
    ContextSlot,
    Scope,
    Strand,
    Suspend,
)
from durable_parallel._asyncio.bridge import current_fiber
from durable_parallel._branches.base import Branch
from durable_parallel._branches.chunk import ChunkBranch
from durable_parallel._journal.combining import shared_journal
from durable_parallel._journal.gate import is_urgent
from durable_parallel._journal.shared import SharedJournal
from durable_parallel._schedule.scheduler import Scheduler
from durable_parallel._tasks.task import Body, as_signal
from durable_parallel._values.settings import Processes, Threads
from durable_parallel._workers.base import Workers
from durable_parallel._workers.machine import usable_cores
from durable_parallel._workers.threads import ThreadWorkers

_THREADS = 32
_FIBERS = 1000
_NESTED_THREADS = 8  # nested batches multiply, and Lambda allows 1,024 threads

MakeWorkers = Callable[[SharedJournal], Workers]


def tell_progress(slot: ContextSlot, total: int, successes: int, failures: int) -> None:
    own, notifier = slot.identity, slot.strand.invocation.notifier
    if notifier.wants("progressed") and not slot.only_rebuilds:
        notifier.tell("progressed", Progress(own.id, own.path, total, successes, failures))


def run_branches(
    slot: ContextSlot,
    scope: Scope,
    scheduler: Scheduler,
    settings: Threads | Processes,
    body: Body,
    is_async: bool,
    digests: str | None = None,
) -> None:
    """Open the context in `slot`, whose scope is `scope`, and run `scheduler` in it.

    `is_async` says whether the branches' functions are known to be.
    """
    strand, first = slot.strand, scheduler.next_branch
    if first is None:
        slot.open(digests)
        return
    fiber = current_fiber()
    make_workers: MakeWorkers
    if fiber and is_async and isinstance(settings, Threads) and not strand.invocation.survey:
        from durable_parallel._workers.on_loop import LoopWorkers

        count = settings.count or _FIBERS
        make_workers = partial(LoopWorkers, count, strand.invocation, fiber, body)
        fiber = None  # the scheduler stays on the loop
    else:  # it may refuse the function, so it comes before any checkpoint
        prepare = partial(_prepare, scope, settings, body, first)
        make_workers = strand.call(scope, partial(strand.invocation.bridge.block, prepare))
    slot.open(digests)
    strand.store_pure_results()
    # The call makes the parent's context unusable, and latches signals.
    run = partial(_run, strand, scheduler, make_workers)
    strand.call(scope, partial(fiber.wait_on_thread, run, is_lasting=True) if fiber else run)


def _run(strand: Strand, scheduler: Scheduler, make_workers: MakeWorkers) -> None:
    try:
        with shared_journal(strand) as journal:
            _run_to_end(scheduler, make_workers(journal), journal)
    except Exception as error:  # not the user's own, so the handler must not catch it
        raise as_signal(error) from error


def _run_to_end(scheduler: Scheduler, workers: Workers, journal: SharedJournal) -> None:
    at_once = False
    try:
        scheduler.run(workers, journal)
    except Suspend:
        raise
    except BaseException as error:
        signal = as_signal(error)
        at_once = is_urgent(signal)
        with suppress(BaseException):
            journal.commit()  # keep the results that have come in
        journal.poison(signal)
        raise
    finally:
        workers.close(at_once)


def _prepare(
    scope: Scope, settings: Threads | Processes, body: Body, first: Branch[Any]
) -> MakeWorkers:
    strand = scope.strand
    if strand.invocation.survey:
        count = 1
    elif isinstance(settings, Threads):
        count = settings.count or (_NESTED_THREADS if strand.is_branch else _THREADS)
    elif strand.is_branch and cast(SharedJournal, strand.journal).is_in_worker:
        count = settings.count or usable_cores()  # on threads, or nesting would multiply processes
    else:
        # Imported late, since a map on threads needs neither cloudpickle nor subprocess.
        from durable_parallel._workers.processes.packing import Packer
        from durable_parallel._workers.processes.workers import ProcessWorkers

        packer = Packer(
            scope.identity.path,
            body,
            strand.invocation.storage,
            has_chunks=isinstance(first, ChunkBranch),
        )
        packer.check_first(first.index, first.identity.path, first.item)
        return partial(ProcessWorkers, settings, strand.invocation, packer)
    return lambda journal: ThreadWorkers(count, strand.invocation, journal, body)
