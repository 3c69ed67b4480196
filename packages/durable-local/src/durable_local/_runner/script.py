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
    current = job.begin(event, name, fresh)
    if not retry or current.status == RunStatus.SUCCEEDED:
        job.check_unchanged(current.name, "pass fresh=True", "pass retry=True")
    has_failed = current.status not in (RunStatus.RUNNING, RunStatus.SUCCEEDED)
    where = os.fspath(store)
    if target := _target_of(handler):
        Source(target, {}, os.getcwd()).remember(store, current.name)
    move = Run.retry if retry and has_failed else Run.resume
    try:
        job.carry_on(current, partial(move, keep=keep))
    except KeyboardInterrupt as interrupt:
        job.say(f"\nInterrupted. To go on, call run again with name={current.name!r}.")
        raise without_traceback(interrupt) from None
    except StoreError as fault:
        fault.add_note(f"Then call run again with name={current.name!r}.")
        raise fault.with_traceback(None) from None
    job.say_what_became_of_spawned(where)
    if current.status == RunStatus.RUNNING and (wait := describe_wait(job.service)):
        raise RunnerError(
            f"{wait} Call run again then with name={current.name!r}, or now with skip_waits=True."
        )
    if current.status == RunStatus.RUNNING:
        raise RunnerError(
            f"The run is waiting for a callback. {command(where, 'show', current.name)} says how "
            f"to answer it. Then call run again with name={current.name!r}."
        )
    if (error := current.error) is not None:
        job.say(advise_retry(where, job.service.root))
        raise error
    return current.result


def load(name: str, path: str, *, store: str | os.PathLike[str] = DEFAULT_STORE) -> Any:
    """The stored value of the operation at `path`, decoded. That of a map is its `BatchResult`.

    It loads pickles too, so use it only on a store that you trust.
    """
    opened = Store(store) if os.path.exists(store) else None
    link = None if opened is None else opened.find_link(name)
    if opened is not None and link is not None:
        log = RunLog(opened, link.run)
        return load_value(LocalService(log.read_link(link) if link.ends else log).root, path)
    if opened is None or opened.find(name) is None:
        raise RunnerError(f"There is no run named {name!r} in {os.fspath(store)}.")
    return load_value(LocalService(opened.log_of(name)).root, path)


def _target_of(handler: Handler) -> str | None:
    """None for a script's own handler, since loading a script would run it."""
    module, name = getattr(handler, "__module__", "__main__"), getattr(handler, "__name__", "")
    members = getattr(sys.modules.get(module), "__dict__", {})
    is_found = members.get(name) is handler and is_durable(handler) and members.get("__file__")
    return (
        f"{os.path.abspath(members['__file__'])}:{name}"
        if is_found and module != "__main__"
        else None
    )
