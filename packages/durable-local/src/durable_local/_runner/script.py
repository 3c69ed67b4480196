"""Runs a handler from a script or a notebook, and loads what it has stored."""

import os
import sys
from functools import partial
from typing import Any

from durable_local._errors import RunnerError, StoreError, without_traceback
from durable_local._runner.jobs import Job
from durable_local._runner.settings import Handler, is_durable
from durable_local._runner.source import Source
from durable_local._runs.hints import advise_retry, command, describe_wait
from durable_local._runs.run import Run
from durable_local._service.defaults import DEFAULT_STORE
from durable_local._service.execution import RunStatus
from durable_local._service.log import Log
from durable_local._service.run_log import RunLog
from durable_local._service.service import LocalService
from durable_local._service.store import Store
from durable_local._views.operations import load_value
from durable_runtime import durable


def run_job(
    handler: Handler,
    event: Any,
    *,
    name: str | None,
    store: str | os.PathLike[str],
    skip_waits: bool,
    fresh: bool,
    retry: bool,
    keep: bool,
) -> Any:
    """Do the work of `durable_local.run`, which explains the arguments."""
    job = Job(handler if is_durable(handler) else durable(handler), store, skip_waits=skip_waits)
    run = job.begin(event, name, fresh)
    if not retry or run.status == RunStatus.SUCCEEDED:
        job.check_unchanged(run.name, "pass fresh=True", "pass retry=True")
    has_failed = run.status not in (RunStatus.RUNNING, RunStatus.SUCCEEDED)
    store_path = os.fspath(store)
    target = _target_of(handler)
    if target:
        Source(target, {}, os.getcwd()).remember(store, run.name)
    move = Run.retry if retry and has_failed else Run.resume
    try:
        job.carry_on(run, partial(move, keep=keep))
    except KeyboardInterrupt as interrupt:
        job.say(f"\nInterrupted. To go on, call run again with name={run.name!r}.")
        raise without_traceback(interrupt) from None
    except StoreError as fault:
        fault.add_note(f"Then call run again with name={run.name!r}.")
        raise fault.with_traceback(None) from None
    job.say_what_became_of_spawned(store_path)
    if run.status == RunStatus.RUNNING:
        raise RunnerError(_why_unfinished(job.service, run.name, store_path))
    error = run.error
    if error is not None:
        job.say(advise_retry(store_path, job.service.root))
        raise error
    return run.result


def _why_unfinished(service: LocalService, name: str, store_path: str) -> str:
    """Return what a run is waiting for, and how to continue it."""
    wait = describe_wait(service)
    if wait:
        return f"{wait} Call run again then with name={name!r}, or now with skip_waits=True."
    return (
        f"The run is waiting for a callback. {command(store_path, 'show', name)} says how "
        f"to answer it. Then call run again with name={name!r}."
    )


def load(name: str, path: str, *, store: str | os.PathLike[str] = DEFAULT_STORE) -> Any:
    """Return the stored result of one operation of a run, without running anything.

    This loads pickles too, so use it only on a store that you trust.

    Args:
        name: The name of the run, or of an earlier execution of a chain, such as `plan--0`.
        path: The operation's path, such as `count[17]/parse`, or its name.
        store: The path of the SQLite store.

    Returns:
        The decoded result. For a map, that is its `BatchResult`.

    Raises:
        RunnerError: There is no such run, or the operation has not ended, or its result was too
            large to store.
        LookupError: The run has no such operation.
        DurableError: The operation has failed, and this is its error.
    """
    log = _find_log(Store(store), name) if os.path.exists(store) else None
    if log is None:
        raise RunnerError(f"There is no run named {name!r} in {os.fspath(store)}.")
    return load_value(LocalService(log).root, path)


def _find_log(store: Store, name: str) -> Log | None:
    """Return the log of the run, or of the execution in a chain, that has this name."""
    link = store.find_link(name)
    if link is not None:
        log = RunLog(store, link.run)
        return log.read_link(link) if link.ends else log
    row = store.find(name)
    if row is None:
        return None
    return RunLog(store, row)


def _target_of(handler: Handler) -> str | None:
    """Return `FILE:NAME`, by which the command line can load a handler, or None if it cannot."""
    module_name = getattr(handler, "__module__", "__main__")
    if module_name == "__main__":  # To load a script would run it.
        return None
    name = getattr(handler, "__name__", "")
    members = getattr(sys.modules.get(module_name), "__dict__", {})
    file = members.get("__file__")
    if members.get(name) is not handler or not is_durable(handler) or not file:
        return None
    return f"{os.path.abspath(file)}:{name}"
