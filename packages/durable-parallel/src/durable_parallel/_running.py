"""Gives a scheduler its workers and a shared journal, and takes both away again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, cast

from durable_core import Progress, ServiceError
from durable_core.extend import (
    Abort,
    DirectJournal,
    Scope,
    Slot,
    Suspend,
    is_replay_of_children,
    open_context,
)
from durable_parallel._branches import Branch
from durable_parallel._combiner import CombiningJournal
from durable_parallel._scheduler import Scheduler
from durable_parallel._settings import Processes, Threads, check_count, usable_cores
from durable_parallel._tasks import Body, SharedJournal, Workers
from durable_parallel._threads import ThreadWorkers

_THREADS = 32
_NESTED_THREADS = 8  # nested scopes multiply, and Lambda allows 1,024 threads


def check_settings(workers: object, max_concurrency: object) -> None:
    if not isinstance(workers, Threads | Processes):
        raise TypeError(f"workers must be Threads(...) or Processes(...), not {workers!r}.")
    check_count("max_concurrency", max_concurrency)


def tell_progress(slot: Slot, total: int, successes: int, failures: int) -> None:
    place, audience = slot.place, slot.strand.invocation.audience
    if audience.wants("progressed") and not is_replay_of_children(slot):
        audience.tell("progressed", Progress(place.id, place.path, total, successes, failures))


def run_branches(
    slot: Slot,
    scope: Scope,
    scheduler: Scheduler,
    settings: Threads | Processes,
    body: Body,
    branches: Sequence[Branch],
) -> None:
    """Open the context in `slot`, and run `scheduler`. `branches` are all that it may start."""
    strand = slot.strand
    if not scheduler.has_work:
        open_context(slot)
        return
    make_workers = _prepare(slot, settings, body, branches)  # may refuse, so before any checkpoint
    open_context(slot)

    def run() -> None:
        with ExitStack() as cleanup:
            if isinstance(direct := strand.journal, DirectJournal):
                strand.journal = combining = CombiningJournal(direct, strand.invocation.now)
                cleanup.callback(setattr, strand, "journal", direct)
                cleanup.callback(combining.close)
            journal = cast(SharedJournal, strand.journal)
            _run_to_end(scheduler, make_workers(journal), journal)

    strand.call(scope, run)  # which makes the parent's context unusable, and latches signals


def _run_to_end(scheduler: Scheduler, workers: Workers, journal: SharedJournal) -> None:
    at_once = False
    try:
        scheduler.run(workers, journal)
    except Suspend:
        raise
    except BaseException as signal:
        at_once = isinstance(signal, KeyboardInterrupt)
        with suppress(BaseException):
            journal.commit()  # keep the results that have come in
        if isinstance(signal, Exception):  # such as no more threads or processes to be had
            failure = ServiceError(f"Running the branches failed: {signal!r}")
            failure.__cause__, signal = signal, Abort(failure)
        journal.poison(signal)
        raise signal
    finally:
        workers.close(at_once)


def _prepare(
    slot: Slot, settings: Threads | Processes, body: Body, branches: Sequence[Branch]
) -> Callable[[Any], Workers]:
    strand = slot.strand
    if isinstance(settings, Threads):
        count = settings.count or (_NESTED_THREADS if strand.is_branch else _THREADS)
    else:
        count = settings.count or usable_cores()
        # Inside a worker the journal is a pipe, and there a process scope runs on threads.
        if isinstance(strand.journal, DirectJournal | CombiningJournal):
            from durable_parallel._processes.pickling import pack
            from durable_parallel._processes.workers import ProcessWorkers

            return partial(ProcessWorkers, count, strand.invocation, pack(slot, body, branches))
    return lambda journal: ThreadWorkers(count, strand.invocation, journal, body)
