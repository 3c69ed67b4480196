"""Tells the user what a run waits for, and suggests the commands with which it can go on."""

from collections import Counter

from durable_local._cli.places import Place, find_run
from durable_local._cli.shared import say
from durable_local._runs.hints import command, describe_wait
from durable_local._runs.local import LocalSource
from durable_local._runs.run import OpenCallback, Run, is_given_up
from durable_local._service.service import LocalService
from durable_local._views.messages import awaited_inboxes

_MAX_HINTS = 10


def say_what_was_not_read(run: Run) -> None:
    """Say so if a glance at a run on AWS has skipped some of what the run has invoked."""
    source = run.__durable__
    if source.unread_callees:
        count = f"{source.unread_callees:,} open parts or invokes"
        say(f"{count} were not searched for callbacks. Show one by its path.")


def blocked_reason(run: Run) -> str | None:
    """Return why a server has left a local run as it is, or None."""
    source = run.__durable__
    if isinstance(source, LocalSource):
        return source.service.log.blocked_reason()
    return None


def say_what_survives(place: Place, name: str, source: LocalSource) -> None:
    """Name the invoked functions that go on although the run has ended, if there are any."""
    functions = sorted({execution.function for execution in source.service.survivors()})
    if functions:
        stop = command(place, "stop", name)
        say(f"What it invoked is still running: {', '.join(functions)}. To stop that:\n  {stop}")


def say_what_next(place: Place, run: Run, was_run_here: bool = False) -> None:
    """Suggest the commands with which the run can go on.

    `was_run_here` says that this very command has run the handler, and so knows where it is.
    """
    reason = blocked_reason(run)
    if reason is not None:
        say(f"It is blocked: {reason}\nA server whose code matches its history takes it up again.")
        return
    source = run.__durable__
    if isinstance(source, LocalSource):
        if source.service.retry_refusal is not None:
            say(f"A server refused to retry it: {source.service.retry_refusal}")
        say_what_survives(place, run.name, source)
    state = source.state()
    callbacks = [callback for callback in run.callbacks if not is_given_up(callback)]
    say_what_was_not_read(run)  # Only the search for callbacks finds that out.
    if isinstance(source, LocalSource):
        overdue = source.service.overdue_callbacks()  # An answer to these would be refused.
        callbacks = [callback for callback in callbacks if callback.id not in overdue]

    if state == "waiting":
        for inbox in awaited_inboxes(source.read())[:_MAX_HINTS]:
            send = command(place, "send", run.name, inbox, "TEXT")
            say(f"It is waiting for a message. To send one:\n  {send}")
    is_ready = state in ("interrupted", "ready")
    if callbacks and not is_ready:
        _say_how_to_answer(place, run.name, callbacks)

    if not isinstance(source, LocalSource) or not isinstance(place, str):
        return  # AWS goes on by itself.
    if not is_ready and state != "waiting":
        return
    wait = None
    if not is_ready:
        wait = describe_wait(source.service)
    if wait:
        say(wait)
    row, _ = find_run(place, run.name)
    if not was_run_here and row.function is not None:
        say(f"A client started {run.name}. It goes on while durable serve serves {row.function}.")
        return
    if not was_run_here and row.source is None:
        say(f"A script or a notebook started {run.name}. Run that again, by this name, to go on.")
        return
    _say_how_to_resume(
        place,
        run.name,
        awaits_timer=bool(wait) and not _is_wait_over(source.service),
        awaits_callback=bool(callbacks) and not is_ready,
    )


def _say_how_to_resume(store: str, name: str, awaits_timer: bool, awaits_callback: bool) -> None:
    resume = command(store, "resume", name)
    if awaits_timer:
        skip = command(store, "resume", name, options=("--skip-waits",))
        say(f"To go on then:\n  {resume}\nOr now:\n  {skip}")
    elif awaits_callback:
        say(f"Then:\n  {resume}")
    else:
        say(f"To go on:\n  {resume}")


def _is_wait_over(service: LocalService) -> bool:
    timer = service.next_awaited_timer()
    return timer is None or timer[0] <= service.now()


def _say_how_to_answer(place: Place, name: str, callbacks: list[OpenCallback]) -> None:
    """Suggest a command for each callback, using its name or else its path if that is unique."""
    names = Counter(callback.name for callback in callbacks)
    paths = Counter(callback.path for callback in callbacks)
    say("It is waiting for a callback. To answer:")
    for callback in callbacks[:_MAX_HINTS]:
        key = callback.id
        if callback.name and callback.name.isprintable() and names[callback.name] == 1:
            key = callback.name
        elif callback.path.isprintable() and paths[callback.path] == 1:
            key = callback.path
        say("  " + command(place, "callback succeed", name, key, options=("--result", "TEXT")))
    if len(callbacks) > _MAX_HINTS:
        say(f"  and {len(callbacks) - _MAX_HINTS} more")
