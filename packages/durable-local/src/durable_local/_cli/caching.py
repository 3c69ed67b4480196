"""The commands that look after cached results: cache list and cache rm."""

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from durable_local._changes.names import short_name
from durable_local._cli.places import existing_store
from durable_local._cli.shared import (
    BadUsage,
    count_of,
    json_option,
    print_json,
    print_rich,
    say,
    store_option,
)
from durable_local._runs.hints import command
from durable_local._views.text import duration_text, printable, size_text

if TYPE_CHECKING:
    from rich.table import Table

    from durable_local._cache.upkeep import FunctionUsage, Removal, Upkeep


@click.group()
def cache() -> None:
    """List or remove cached results."""


@cache.command("list")
@json_option
@store_option
def list_functions(wants_json: bool, store: str) -> None:
    """List the cached results by function.

    AGE is the age of the function's newest result. TIME SAVED is how long its results took to
    compute, which is what you save each time that you reuse them.
    """
    upkeep = existing_cache(store)
    usages = upkeep.usage() if upkeep else []
    if wants_json:
        print_json([_facts_of(usage) for usage in usages])
    elif usages:
        print_rich(_table_of(usages))
    else:
        say(f"There are no cached results in {store}.")


@cache.command("rm")
@click.argument("function")
@store_option
def remove_function(function: str, store: str) -> None:
    """Remove a function's cached results.

    FUNCTION is a short name, such as train, or a full one, such as models:train.
    """
    upkeep = existing_cache(store)
    groups = upkeep.groups() if upkeep else []
    names = _names_matching(function, {group.function for group in groups})
    if upkeep is None or not names:
        hint = command(store, "cache list")
        raise BadUsage(f"There are no cached results of {function!r} in {store}. Try: {hint}")
    if len(names) > 1:
        raise BadUsage(f"{function!r} could be {' or '.join(names)}. Give one of those names.")
    say_removed(upkeep.remove([group for group in groups if group.function in names]))


def existing_cache(store: str) -> "Upkeep | None":
    """Open a store's cache, if it has one."""
    opened = existing_store(store)
    if opened is None or not opened.beside("cache").exists():
        return None
    from durable_local._cache.upkeep import Upkeep

    return Upkeep(store)


def say_removed(removal: "Removal | None") -> None:
    """Report how many cached results were removed. `removal` is None if there was no cache."""
    count = removal.results if removal else 0
    say(f"Removed {count_of(count, 'cached result')}.")
    if removal and removal.kept_bytes:
        kept = size_text(removal.kept_bytes)
        say(f"Kept {kept} of new files that a running call may need. The next prune frees them.")


def _names_matching(wanted: str, names: set[str]) -> list[str]:
    """Return the full names of the functions that a user may mean.

    `app:Model.fit` may be written like that, or as `app.Model.fit`, `Model.fit` or `fit`.
    """
    if wanted in names:
        return [wanted]
    matching = []
    for name in sorted(names):
        dotted_name = name.replace(":", ".")
        name_in_module = short_name(name)
        bare_name = name_in_module.rpartition(".")[2]
        if wanted in (dotted_name, name_in_module, bare_name):
            matching.append(name)
    return matching


def _facts_of(usage: "FunctionUsage") -> dict[str, Any]:
    return {
        "function": usage.function,
        "results": usage.results,
        "bytes": usage.size,
        "seconds_saved": usage.seconds,
        "oldest": datetime.fromtimestamp(usage.oldest_stored_at, UTC),
        "newest": datetime.fromtimestamp(usage.newest_stored_at, UTC),
        "last_used": datetime.fromtimestamp(usage.used_at, UTC),
    }


def _table_of(usages: "list[FunctionUsage]") -> "Table":
    from rich.table import Column, Table
    from rich.text import Text

    names = Column("FUNCTION", overflow="fold")
    table = Table(names, "RESULTS", "SIZE", "AGE", "TIME SAVED", box=None, pad_edge=False)
    for usage in usages:
        table.add_row(
            Text(printable(usage.function)),
            f"{usage.results:,}",
            size_text(usage.size),
            duration_text(time.time() - usage.newest_stored_at),
            duration_text(usage.seconds),
        )
    return table
