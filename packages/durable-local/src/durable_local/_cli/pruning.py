"""The commands that give disk space back: rm and prune."""

import time
from contextlib import ExitStack, suppress

import click

from durable_local._cli.caching import existing_cache, say_removed
from durable_local._cli.places import existing_store, find_run
from durable_local._cli.shared import (
    BadUsage,
    count_of,
    read_duration,
    read_size,
    say,
    store_option,
)
from durable_local._errors import RunnerError, StoreError
from durable_local._service.execution import RunStatus
from durable_local._service.removing import remove_run
from durable_local._service.run_log import RunLog
from durable_local._service.store import Store

_FINAL_STATES = set(RunStatus) - {RunStatus.RUNNING}
_REMOVED_AT_ONCE = 64  # Each holds a file open.


@click.command()
@click.argument("name")
@store_option
def rm(name: str, store: str) -> None:
    """Remove a run from the store."""
    _, log = find_run(store, name)
    remove_run(log)
    say(f"Removed {name}.")


@click.command()
@click.option(
    "--older-than",
    metavar="DURATION",
    help="Remove only what ended or was computed at least this long ago, such as 30d.",
)
@click.option("--cache", is_flag=True, help="Remove cached results instead of runs.")
@click.option(
    "--max-size",
    metavar="SIZE",
    help="With --cache, remove the least recently used results until the rest fit in this size, "
    "such as 10GB.",
)
@store_option
def prune(older_than: str | None, cache: bool, max_size: str | None, store: str) -> None:
    """Remove the runs that have ended, or cached results."""
    before = time.time()
    if older_than is not None:
        before -= read_duration(older_than)
    if not cache:
        if max_size is not None:
            raise BadUsage("--max-size is for cached results. Add --cache.")
        _prune_runs(store, before)
        return

    max_bytes = None if max_size is None else read_size(max_size)
    is_by_size_alone = max_size is not None and older_than is None
    upkeep = existing_cache(store)
    removal = None
    if upkeep is not None:
        removal = upkeep.prune(None if is_by_size_alone else before, max_bytes)
    say_removed(removal)


def _prune_runs(store: str, before: float) -> None:
    """Remove the runs that ended before then, and such executions of the chains that remain."""
    opened = existing_store(store)
    rows = opened.runs() if opened else []
    removed_run_count = 0
    dropped_execution_count = 0
    for start in range(0, len(rows), _REMOVED_AT_ONCE):
        assert opened is not None
        logs = [RunLog(opened, row) for row in rows[start : start + _REMOVED_AT_ONCE]]
        finished = [log for log in logs if log.run.state in _FINAL_STATES]
        gone = _remove_ended(opened, finished, before)
        for log in logs:
            if log not in gone:
                dropped_execution_count += log.drop_links(ended_before=before)
            elif log.run.chain is None:
                removed_run_count += 1
    say(f"Removed {count_of(removed_run_count, 'run')}.")
    if dropped_execution_count:
        executions = count_of(dropped_execution_count, "earlier execution")
        say(f"Removed {executions} of runs that have continued as new.")


def _remove_ended(store: Store, logs: list[RunLog], before: float) -> list[RunLog]:
    """Remove the runs that ended before then, and return those. They share the disk's syncs."""
    ended = []
    try:
        with ExitStack() as claims:
            ended = [log for log in logs if _claim_if_ended(log, before, claims)]
            if not ended:
                return []
            store.remove_claimed(ended)
    except StoreError as error:
        if len(ended) == 1:
            say(f"Kept {ended[0].run.name}: {error}")
            return []
        # A full disk may still have room to remove one, and that makes room for the next.
        return [log for log in ended if _remove_ended(store, [RunLog(store, log.run)], before)]
    with suppress(StoreError):  # The runs are gone, and the next removal goes on with the rest.
        store.sweep()
    return ended


def _claim_if_ended(log: RunLog, before: float, claims: ExitStack) -> bool:
    """Return whether a run may be removed. If so, its claim has been added to `claims`."""
    try:
        with ExitStack() as claim:
            claim.enter_context(log.claimed())
            if log.ended_before(before):
                claims.push(claim.pop_all())
                return True
    except RunnerError as error:
        say(f"Kept {log.run.name}: {error}")
    return False
