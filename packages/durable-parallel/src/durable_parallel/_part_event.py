"""The event that starts a part. It is a stored format, and it is outside input.

Anyone who may invoke the function can send one. So it is signed, and its signature is checked
before anything of it is decoded. Even then it holds no pickle, and imports nothing.
"""

import json
from dataclasses import fields
from datetime import timedelta
from typing import Any, NamedTuple, Self

from durable_core import Retry, RetryStrategy, UsageError
from durable_core.extend.operations import classes
from durable_core.extend.signing import KEY_VARIABLE, has_key, is_signed, sign
from durable_parallel._values.settings import Processes, Threads

compact_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode

MARK = "durable:part"
SIGNATURE = "durable:signature"
_VERSION = 1
_SETTINGS: dict[str, Any] = {"threads": Threads, "processes": Processes}


class PartEvent(NamedTuple):
    """The input of an execution that runs one part of a map on `Lambdas`."""

    function: str
    """The name under which `@remote` has registered the map's function."""
    arguments: str
    """The arguments of a `partial`: `[positional, keywords]`, written by the default serde."""
    items: str
    """The part's items: `[items, their names or None]`, written by the default serde."""
    first_index: int
    name: str | None
    path: str
    key_prefix: str
    inside: dict[str, Any]
    max_concurrency: int | None
    flat: bool
    batch_size: Any
    """A number, or "auto"."""
    retry: dict[str, Any] | None
    """The fields of a `Retry`. It is None for `map`, whose items are not steps."""
    timeout: float | int | None
    is_async: bool
    """Whether the handler is async, in which case the branches may be too."""
    rate: float | None = None
    """This part's share of the map's rate."""
    first_delay: float | None = None

    def write(self) -> str:
        """Return the event as JSON, signed if this function has a key."""
        fields = {MARK: _VERSION, **self._asdict()}
        if self.rate is None:
            del fields["rate"], fields["first_delay"]
        signature = sign(fields)
        if signature:
            fields[SIGNATURE] = signature
        return compact_json(fields)

    @classmethod
    def read(cls, text: str, is_trusted: bool) -> Self:
        """Parse an event, and raise `ValueError` if its signature or a field is wrong.

        With `is_trusted` no signature is needed: the local runner knows that a map has sent it.
        """
        event = json.loads(text)
        signature = event.pop(SIGNATURE, None)
        if not (is_trusted or is_signed(event, signature)):
            raise ValueError(
                f"its signature is wrong. It is forged, or the code or {KEY_VARIABLE} has changed "
                "while its map was running"
            )
        version = event.pop(MARK)
        if version != _VERSION or type(version) is not int:
            raise ValueError(f"its format is {version!r:.40}, and this SDK reads {_VERSION}")
        event = cls._field_defaults | event
        wrong_fields = event.keys() ^ set(cls._fields)
        if wrong_fields:
            raise ValueError(f"its field {min(wrong_fields)!r:.40} is missing or unknown")
        for name, annotation in cls.__annotations__.items():
            allowed = dict | None if name in ("inside", "retry") else annotation
            if allowed is not Any and not isinstance(event[name], allowed):
                raise ValueError(f"its {name} cannot be {event[name]!r:.40}")
        return cls(**event)


def require_key(path: str) -> None:
    """Raise `UsageError` unless the function has a key with which to sign this map's parts."""
    if not has_key():
        raise UsageError(
            f"{path} cannot run on Lambdas without a key to sign its parts. Build the zip with "
            f"durable build, or set {KEY_VARIABLE} on the function to a long random secret."
        )


def is_part_event(text: str, is_trusted: bool) -> bool:
    """Return whether an input claims to be a part. Unless trusted, it must have a signature."""
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(event, dict) and MARK in event and (is_trusted or SIGNATURE in event)


def write_workers(workers: Threads | Processes) -> dict[str, Any]:
    """Return worker settings as plain data."""
    return {"kind": "threads" if isinstance(workers, Threads) else "processes", **vars(workers)}


def read_workers(data: dict[str, Any]) -> Threads | Processes:
    """Return the worker settings that `write_workers` has turned into `data`."""
    options = dict(data)
    workers: Threads | Processes = _SETTINGS[options.pop("kind")](**options)
    return workers


def write_retry(retry: RetryStrategy) -> dict[str, Any]:
    """Return a retry strategy as plain data, or raise `UsageError` if it cannot be written so."""
    if type(retry) is not Retry or not isinstance(retry.on, type | tuple | list):
        raise UsageError(
            "On Lambdas, retry travels as data, so it cannot be or hold a function. Pass "
            "Retry(on=...) with exception classes, and raise one of those for what may be retried."
        )
    error_classes = [retry.on] if isinstance(retry.on, type) else retry.on
    for error_class in error_classes:
        if "<locals>" in error_class.__qualname__:
            raise UsageError(
                f"Another machine could not find the class {error_class.__qualname__}, which "
                "retry names. Move it to the top of its module."
            )
    data = vars(retry) | {"on": [classes.remember(error_class) for error_class in error_classes]}
    return {
        key: value.total_seconds() if isinstance(value, timedelta) else value
        for key, value in data.items()
    }


def read_retry(data: dict[str, Any]) -> Retry:
    """Return the `Retry` that `write_retry` has turned into `data`."""
    if data.keys() != {field.name for field in fields(Retry)} or not isinstance(data["on"], list):
        raise ValueError("its retry is not a Retry")
    options: dict[str, Any] = data | {"on": tuple(map(_find_exception, data["on"]))}
    return Retry(**options)


def _find_exception(name: str) -> type[Exception]:
    error_class = classes.find(name)
    if error_class is None or not issubclass(error_class, Exception):
        raise ValueError(
            f"its retry names {name!r:.100}, which is no exception class that is loaded. "
            "Import that at the top of the handler's module"
        )
    return error_class
