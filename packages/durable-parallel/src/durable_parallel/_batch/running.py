"""Gives a scheduler its workers and a shared journal, and takes both away again."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from durable_core import Progress
from durable_core.extend.operations import (
    ContextSlot,
    Facts,
    Invocation,
    Routine,
    Scope,
    Suspend,
    collection_paused,
)
from durable_parallel._asyncio.bridge import current_fiber
from durable_parallel._batch.scheduler import Scheduler
from durable_parallel._branches.base import Branch
from durable_parallel._branches.steps import StepsBody
from durable_parallel._journal.gate import SharedJournal, is_urgent
from durable_parallel._tasks import Body, Kept, Workers, as_signal
from durable_parallel._values.launcher import Launcher
from durable_parallel._values.settings import Dask, Settings, Threads
from durable_parallel._workers.machine import usable_cores

T = TypeVar("T")

_THREADS = 32
_FIBERS = 1000
_NESTED_THREADS = 8  # Nested batches multiply, and Lambda allows 1,024 threads.

MakeWorkers = Callable[[SharedJournal], Workers]


def tell_progress(slot: ContextSlot, total: int, successes: int, failures: int) -> None:
    """Tell the observers how many of a batch's items have ended."""
    batch = slot.identity
    notifier = slot.routine.invocation.notifier
    if notifier.wants("progressed") and not slot.only_rebuilds:
        notifier.tell("progressed", Progress(batch.id, batch.path, total, successes, failures))


def run_waiting_in_place(routine: Routine, run: Callable[[], T]) -> T:
    """Call `run`. In a local job, if it suspends only for a short timer, wait and call it again."""
    while True:
        try:
            return run()
        except Suspend as suspend:
            if suspend.out_of_time or not routine.wait_in_place(suspend.awaits):
                raise


def run_branches(
    slot: ContextSlot,
    scope: Scope,
    scheduler: Scheduler,
    settings: Settings,
    body: Body,
    is_async: bool,
    facts: Facts | None = None,
    kept: Kept | None = None,
) -> None:
    """Open the context in `slot`, whose scope is `scope`, and run `scheduler` in it.

    `is_async` says whether the branches are known to be async functions.
    """
    routine = slot.routine
    # The code around the batch may have been stopped, and be replayed only for its undo steps.
    only_undoes = routine.only_undoes and not routine.provenance.undoes and not slot.only_rebuilds
    if only_undoes:
        scheduler.stop(cancel_running=False)
    first = scheduler.next_branch
    routine.last_operation_id = slot.identity.id  # It ends after all of its branches.
    if first is None:
        scheduler.log_abandoned_undos()
        if only_undoes:
            raise routine.halt(Suspend({}))
        awaits = scheduler.resting_awaits()
        if awaits:
            raise routine.halt(Suspend(awaits))
        slot.open(facts=facts)
        return
    if isinstance(body, StepsBody):
        body = body._replace(plan=body.plan.for_step(routine.invocation, slot.identity, True))
        scheduler.may_queue = body.may_be_queued
    if routine.invocation.runner.note_step is not None:
        settings = Threads()  # This replay runs no step, and notes them all in this process.
    fiber = current_fiber()
    if fiber and slot.record:
        fiber.note_resumed_from(scheduler.resumes_from())
    make_workers: MakeWorkers
    if fiber and is_async and isinstance(settings, Threads):
        from durable_parallel._workers.on_loop import LoopWorkers

        count = settings.count or _FIBERS
        make_workers = partial(LoopWorkers, count, routine.invocation, fiber, body)
        fiber = None  # The scheduler stays on the loop.
    else:
        # This may refuse the function, so it comes before any checkpoint.
        items = scheduler.waiting_items
        prepare = partial(prepare_workers, scope, settings, body, first, items, kept or Kept())
        make_workers = routine.call(scope, partial(routine.invocation.bridge.block, prepare))
    slot.open(facts=facts)
    if not slot.only_rebuilds:
        routine.journal.post()  # Async code waits here until it may act.
    routine.store_pure_results()
    if not slot.only_rebuilds:
        scheduler.follow_lateness(slot)
    run = partial(_run, routine, scheduler, make_workers)
    if fiber:
        run = partial(fiber.wait_on_thread, run, runs_long=True)
    # The call makes the parent's context unusable, and latches signals.
    routine.call(scope, run)
    scheduler.log_abandoned_undos()
    if only_undoes:
        raise routine.halt(Suspend({}))
    routine.note_answer(scheduler.order.answered_at)
    routine.late_end_at = max(routine.late_end_at, scheduler.order.late_end_at)


def _run(routine: Routine, scheduler: Scheduler, make_workers: MakeWorkers) -> None:
    # This import is late, so that worker processes are starting meanwhile.
    from durable_parallel._journal.combining import shared_journal

    try:
        with shared_journal(routine) as journal:
            run_to_end(scheduler, make_workers(journal), journal)
    except Exception as error:  # This is no error of the user's, so the handler must not catch it.
        raise as_signal(error) from error


def run_to_end(scheduler: Scheduler, workers: Workers, journal: SharedJournal) -> None:
    """Run a scheduler until it ends or suspends, and close its workers whatever happens."""
    at_once = False
    try:
        scheduler.run(workers, journal)
    except Suspend:
        raise
    except BaseException as error:
        signal = as_signal(error)
        at_once = is_urgent(signal)
        with suppress(BaseException):
            journal.commit()  # Keep the results that have come in.
            scheduler.store_late_results()
        # After winding down nothing is left to stop, and an outer batch has yet to store its steps.
        if error is not scheduler.fatal_error:
            journal.poison(signal)
        raise
    finally:
        workers.close(at_once)


def most_running(settings: Settings) -> int:
    """Return about how many tasks run at once. A cluster's size is not asked for, but guessed."""
    if isinstance(settings, Dask):
        return _THREADS
    if isinstance(settings, Threads):
        return settings.count or _THREADS
    return settings.count or usable_cores()


def prepare_workers(
    scope: Scope,
    settings: Settings,
    body: Body,
    first: Branch,
    items: int,
    kept: Kept,
    launcher: Launcher | None = None,
) -> MakeWorkers:
    """Check that the function and the first item can reach the workers that `settings` name.

    Return a function that makes those workers, given the journal that they will share.
    """
    routine = scope.routine
    if isinstance(settings, Threads):
        default = _NESTED_THREADS if routine.is_branch else _THREADS
        return _prepare_threads(settings.count or default, routine.invocation, body)
    if isinstance(settings, Dask):
        return _prepare_dask(scope, settings, cast(StepsBody, body), first, kept)

    count = settings.count or usable_cores()
    if routine.is_branch and cast(SharedJournal, routine.journal).is_in_worker:
        # Inside a worker process we use threads, or nesting would multiply processes.
        return _prepare_threads(count, routine.invocation, body)

    # These imports are late, since a map on threads needs neither cloudpickle nor subprocess.
    from durable_parallel._workers.processes.pool import pool

    # The workers start while this process imports the rest.
    pool.warm_up(count, items, routine.invocation.purpose, launcher)
    with collection_paused():
        from durable_parallel._workers.processes.packer import ProcessPacker
        from durable_parallel._workers.processes.workers import ProcessWorkers

    packer = ProcessPacker(scope.identity, body, routine.invocation, first.is_chunk)
    packer.check_first(first.identity, first.item)
    return partial(ProcessWorkers, settings, routine.invocation, packer, launcher=launcher)


def _prepare_threads(count: int, invocation: Invocation, body: Body) -> MakeWorkers:
    # This import is late, since it would delay the start of worker processes.
    from durable_parallel._workers.threads import ThreadWorkers

    return partial(ThreadWorkers, count, invocation, body)


def _prepare_dask(
    scope: Scope, settings: Dask, body: StepsBody, first: Branch, kept: Kept
) -> MakeWorkers:
    from durable_parallel._workers.dask.cluster import Cluster
    from durable_parallel._workers.dask.in_process import InProcessWorkers
    from durable_parallel._workers.dask.shipping import DaskPacker
    from durable_parallel._workers.dask.workers import DaskWorkers

    invocation = scope.routine.invocation
    try:
        scope.routine.journal.check()
    except Suspend:  # A history is only being checked, which needs no cluster.
        return _prepare_threads(1, invocation, body)
    cluster = kept.value
    if cluster is None:
        cluster = Cluster(settings.client)
        kept.keep(cluster, cluster.close, invocation)
        cluster.check()
    if cluster.is_in_this_process:
        return partial(InProcessWorkers, cluster, invocation, body)
    packer = DaskPacker(scope.identity, body.plan, invocation, first.item, first.is_chunk)
    packer.check_first(first.identity, first.item)
    cluster.send(*packer.function, invocation)
    return partial(DaskWorkers, cluster, packer, invocation, body)
