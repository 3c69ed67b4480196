"""The commands that change a run without running its code: callback, stop and rm."""

import click

from durable_local._cli.shared import BadUsage, find_run, open_run, say, say_what_next, store_option


@click.command()
@click.argument("action", type=click.Choice(["succeed", "fail", "heartbeat"]))
@click.argument("name")
@click.argument("callback_name", metavar="CALLBACK")
@click.option("--result", metavar="TEXT", help="The answer or, for fail, the error's message.")
@click.option("--error-type", default="CallbackFailed", metavar="TYPE", help="For fail.")
@store_option
def callback(
    action: str, name: str, callback_name: str, result: str | None, error_type: str, store: str
) -> None:
    """Answer a run's CALLBACK, given by its name, path or id."""
    opened = open_run(store, name)
    try:
        found = opened.run.callback(callback_name)
        if action == "succeed":
            found.succeed(result)
        elif action == "fail":
            found.fail(error_type, result or "")
        else:
            found.heartbeat()
    except (LookupError, ValueError) as error:
        raise BadUsage(str(error)) from None
    say(f"Sent to {found.path}.")
    if action != "heartbeat":
        say_what_next(store, opened.run, opened.state)


@click.command()
@click.argument("name")
@store_option
def stop(name: str, store: str) -> None:
    """End a run for good."""
    open_run(store, name).run.stop()
    say(f"Stopped {name}.")


@click.command()
@click.argument("name")
@store_option
def rm(name: str, store: str) -> None:
    """Remove a run from the store."""
    find_run(store, name)[1].remove()
    say(f"Removed {name}.")
