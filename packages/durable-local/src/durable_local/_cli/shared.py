"""What the commands have in common: options, errors, reading arguments and printing results."""

import json
import re
import sys
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from durable_local._service.defaults import DEFAULT_STORE
from durable_local._views.text import as_json, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# A number and its unit, such as "30m" in "1h30m". Only the last number may lack a unit.
_DURATION_PART = r"\s*(\d+(?:\.\d+)?)\s*([smhdw]|$)"
_SIZE = r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?"

store_option = click.option(
    "--store",
    default=DEFAULT_STORE,
    show_default=True,
    metavar="PATH",
    help="The SQLite file that holds the local runs. Cached results are kept beside it.",
)
aws_option = click.option(
    "--aws",
    metavar="FUNCTION[:QUALIFIER]",
    help="Use the runs of this function on AWS, instead of the local store.",
)
json_option = click.option("--json", "wants_json", is_flag=True, help="Print JSON.")


class BadUsage(click.ClickException):
    """An error that ends a command with one line on stderr, and the exit code 2."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def read_duration(duration: str) -> float:
    """Return the seconds in a duration such as `1h30m`. A number without a unit is seconds."""
    text = duration.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise BadUsage(f"{duration!r} is not a duration. Write it like 90s, 15m, 1h30m or 3d.")
    parts = re.findall(_DURATION_PART, text)
    return sum(float(count) * _SECONDS_PER_UNIT[unit or "s"] for count, unit in parts)


def read_size(size: str) -> int:
    """Return a size in bytes. GB and G are powers of 1000, and GiB is a power of 1024."""
    match = re.fullmatch(_SIZE, size.strip().lower())
    if match is None:
        raise BadUsage(f"{size!r} is not a size. Write it like 500MB, 10GB or 1.5GiB.")
    count, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = 0
    if prefix:
        power = "kmgt".index(prefix) + 1
    return int(Decimal(count) * base**power)


def read_json(what: str, data: bytes | str) -> Any:
    """Parse strict JSON, without NaN or Infinity. `what` names the data in an error."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(data, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{what} is not valid JSON: {error}") from None


def read_json_file(path: str) -> Any:
    """Return the JSON value in a file, or raise `BadUsage`."""
    try:
        return read_json(path, Path(path).read_bytes())
    except OSError as error:
        raise BadUsage(f"Cannot read {path}: {error.strerror}.") from None


def print_json(value: Any) -> None:
    """Print a result as JSON, in UTF-8 whatever the terminal's encoding is."""
    click.echo(as_json(value).encode())


def print_rich(renderable: "RenderableType") -> None:
    """Print a tree or a table as a command's result, with no spaces at the ends of its lines."""
    from rich.console import Console  # rich is slow to import, and most commands draw nothing.

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Only a terminal has a width to wrap at.
    width = None if sys.stdout.isatty() else 1000
    console = Console(width=width)
    with console.capture() as capture:
        console.print(renderable, crop=False)
    lines = [line.rstrip() for line in capture.get().splitlines()]
    click.echo("\n".join(lines), color=True)


def count_of(count: int, noun: str) -> str:
    """Return a count that may be large with its noun, such as `1 run` or `12,000 runs`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def say(text: str) -> None:
    """Print a message for the user on stderr, with its control characters escaped."""
    click.echo(printable(text, keep="\n"), err=True)
