"""`run`: the one line that runs a handler from a script or a notebook.

This module imports little, so that a job's workers can start while the runner is being imported.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from durable_core.extend.operations import Extensions, collection_paused
from durable_local._service.defaults import DEFAULT_STORE

_EMPTY_EVENT: Any = {}


def run(
    handler: Callable[[Any, Any], Any],
    event: Any = _EMPTY_EVENT,
    *,
    name: str | None = None,
    store: str | os.PathLike[str] = DEFAULT_STORE,
    skip_waits: bool = False,
    fresh: bool = False,
    retry: bool = False,
    keep: bool = False,
) -> Any:
    """Run a handler from a script or a notebook, as `durable run` does, and return its result.

    Progress goes to stderr. Waits and retry delays of up to 15 minutes take their real time. If the
    handler fails, its error is raised as a `DurableError`.

    Args:
        handler: A function that takes `(event, ctx)`. It need not be decorated with `@durable`.
        event: The handler's input, which must be plain JSON. By default it is `{}`.
        name: The run's name. Calling `run` again with that name continues the run, or gives the
            stored result if it has ended. By default each call starts a new run.
        store: The path of the SQLite store, which is created if it does not exist.
        skip_waits: Skip all waits and retry delays, however long they are.
        fresh: First remove any run that has this name.
        retry: Go on with your current code, even if that has changed. This resumes an unfinished
            run, or retries a failed one.
        keep: Accept the stored steps as the right ones, even if unnamed ones have been edited.

    Returns:
        The handler's result, decoded from plain JSON.

    Raises:
        RunnerError: The run has come to a longer wait, or needs a callback. Or it is refused: it is
            running already, it began with another input or with other code or data, or an unnamed
            step that succeeded has been edited.
        StoreError: The store cannot be read or written.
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
