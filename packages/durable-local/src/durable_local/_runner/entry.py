"""`run`: the one line that runs a handler from a script or a notebook.

This module imports little, so that a job's workers can start while the runner is being imported.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from durable_core.extend.operations import Extensions, collection_paused
from durable_local._service.defaults import DEFAULT_STORE

_EMPTY: Any = {}


def run(
    handler: Callable[[Any, Any], Any],
    event: Any = _EMPTY,
    *,
    name: str | None = None,
    store: str | os.PathLike[str] = DEFAULT_STORE,
    skip_waits: bool = False,
    fresh: bool = False,
    retry: bool = False,
    keep: bool = False,
) -> Any:
    """Run a handler as `durable run` does, and return its result, or raise its error.

    Progress goes to stderr. With a `name`, calling it again goes on where the run was, and gives
    the stored result once it has ended. Waits and retry delays of up to 15 minutes take their
    time, and a longer one raises `RunnerError`, unless it is told to `skip_waits`.

    If the code or the data has changed since, it raises `RunnerError`. `fresh` removes the old run
    first. `retry` goes on with today's code: it resumes an unfinished run, or retries a failed one.
    That is refused if an unnamed step that succeeded has been edited, unless `keep` says that the
    stored steps are still the right ones.
    """
    with ExitStack() as stack:
        # Any other run may have nothing left to compute, and only the store can tell.
        if name is None or fresh or not os.path.exists(store):
            stack.enter_context(Extensions.head_start(handler))
        with collection_paused():
            from durable_local._runner.script import run_job

        return run_job(
            handler,
            event,
            name=name,
            store=store,
            skip_waits=skip_waits,
            fresh=fresh,
            retry=retry,
            keep=keep,
        )
