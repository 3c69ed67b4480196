"""The commands that give disk space back: rm and prune."""

import time

import click

from durable_local._cli.caching import existing_cache, say_removed
from durable_local._cli.shared import (
    BadUsage,
    existing_store,
    find_run,
    read_duration,
    read_size,
    say,
    store_option,
)
from durable_local._errors import RunnerError
from durable_local._service.execution import RunStatus
from durable_local._service.removing import remove_run
from durable_local._service.store import RunLog


@click.command()
@click.argument("name")
@store_option
def rm(name: str, store: str) -> None:
    """Remove a run from the store."""
    remove_run(find_run(store, name)[1])
    say(f"Removed {name}.")


@click.command()
@click.option("--older-than", metavar="DURATION", help="Only those that ended so long ago, as 30d.")
@click.option("--cache", is_flag=True, help="Remove cached results, in place of runs.")
@click.option(
    "--max-size",
    metavar="SIZE",
    help="With --cache: remove the least recently used until the rest fit, as 10GB.",
)
@store_option
def prune(older_than: str | None, cache: bool, max_size: str | None, store: str) -> None:
    """Remove the runs that have ended, or cached results."""
    before = time.time() - (0 if older_than is None else read_duration(older_than))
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
    opened = existing_store(store)
    removed = 0
    dropped = 0
    for row in opened.runs() if opened else ():
        assert opened is not None
        log = RunLog(opened, row)
        is_removed = False
        if row.state in set(RunStatus) - {RunStatus.RUNNING}:
            try:
                is_removed = log.remove(if_ended_before=before)
            except RunnerError as error:
                say(f"Kept {row.name}: {error}")
        if not is_removed:
            dropped += log.drop_links(ended_before=before)
        elif row.chain is None:
            removed += 1
    say("Removed 1 run." if removed == 1 else f"Removed {removed:,} runs.")
    if dropped:
        executions = "1 earlier execution" if dropped == 1 else f"{dropped:,} earlier executions"
        say(f"Removed {executions} of runs that have continued as new.")
