"""The commands that change a run without running its code: callback, send, cancel and stop."""

import click

from durable_local._cli.next_steps import say_what_next, say_what_survives
from durable_local._cli.places import look_at, place_of
from durable_local._cli.shared import BadUsage, aws_option, say, store_option
from durable_local._runs.local import LocalSource


@click.command()
@click.argument("action", type=click.Choice(["succeed", "fail", "heartbeat"]))
@click.argument("name")
@click.argument("callback_name", metavar="CALLBACK")
@click.option(
    "--result", metavar="TEXT", help="The answer. With fail, this is the error's message."
)
@click.option(
    "--error-type",
    default="CallbackFailed",
    metavar="TYPE",
    show_default=True,
    help="With fail, the name of the error.",
)
@store_option
@aws_option
def callback(
    action: str,
    name: str,
    callback_name: str,
    result: str | None,
    error_type: str,
    store: str,
    aws: str | None,
) -> None:
    """Answer a callback of a run.

    CALLBACK is the callback's name, path or id. Use succeed to send an answer, fail to report an
    error, and heartbeat to say that the answer is still being worked on.
    """
    place = place_of(store, aws)
    run = look_at(place, name)
    try:
        open_callback = run.callback(callback_name)
        if action == "succeed":
            open_callback.succeed(result)
        elif action == "fail":
            open_callback.fail(error_type, result or "")
        else:
            open_callback.heartbeat()
    except (LookupError, ValueError) as error:
        raise BadUsage(str(error)) from None
    say(f"Sent to {open_callback.path}.")
    if action != "heartbeat" and aws is None:
        say_what_next(place, run)


@click.command()
@click.argument("name")
@click.argument("inbox")
@click.argument("text")
@store_option
@aws_option
def send(name: str, inbox: str, text: str, store: str, aws: str | None) -> None:
    """Send a message to an inbox of a run."""
    place = place_of(store, aws)
    run = look_at(place, name)
    try:
        run.send(inbox, text)
    except (TypeError, ValueError) as error:
        raise BadUsage(str(error)) from None
    say(f"Sent to {inbox}.")
    if aws is None:
        say_what_next(place, run)


@click.command()
@click.argument("name")
@store_option
@aws_option
def cancel(name: str, store: str, aws: str | None) -> None:
    """Ask a run to undo its work and end.

    Its handler must be declared with @durable(cancellable=True).
    """
    place = place_of(store, aws)
    run = look_at(place, name)
    run.cancel()
    say(f"Asked {name} to cancel.")
    if aws is None:
        say_what_next(place, run)


@click.command()
@click.argument("name")
@store_option
@aws_option
def stop(name: str, store: str, aws: str | None) -> None:
    """End a run at once, without undoing its work."""
    place = place_of(store, aws)
    run = look_at(place, name)
    source = run.__durable__
    if isinstance(source, LocalSource) and source.service.survivors():
        # The run has ended already, but functions that it invoked are still running.
        functions = source.stop_survivors()
        say(f"Stopped what {name} had invoked: {', '.join(functions)}.")
        return
    run.stop()
    say(f"Stopped {name}.")
    if isinstance(source, LocalSource):
        say_what_survives(place, name, source)
