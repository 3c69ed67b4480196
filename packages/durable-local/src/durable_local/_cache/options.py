"""The options that every entry point of the cache shares, checked before any item runs."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from durable_core import Duration, Retry, RetryStrategy
from durable_core.extend.hosts import in_seconds
from durable_local._service.defaults import DEFAULT_STORE
from durable_parallel import Dask, Processes, Threads
from durable_parallel.extend.batches import check_count, check_rate, check_settings

Paths = Iterable[str | os.PathLike[str]]
Inputs = Paths | Callable[[Any], Paths]
Errors = Literal["raise", "return"]

DEFAULT_WORKERS = Processes()
"""Compared by identity, to tell that `workers` was not given. An async map then uses threads."""


class CacheOptions(NamedTuple):
    """What `read_options` makes of the keywords that `cached_map` documents."""

    inputs: tuple[str, ...] | Callable[[Any], Paths] | None
    ignore: tuple[str, ...]
    max_age: float | None
    allow_stale: bool
    workers: Processes | Threads | Dask
    retry: RetryStrategy
    timeout: float | None
    refresh: bool
    errors: Errors
    max_failures: int | None
    rate: float | None
    batched: int | None
    progress: bool
    store: str | os.PathLike[str]

    @property
    def is_batched(self) -> bool:
        return self.batched is not None

    def inputs_of(self, item: Any) -> tuple[str, ...]:
        """Return the paths and patterns that the user has declared for an item."""
        if callable(self.inputs):
            return read_declared(self.inputs(item))
        return self.inputs or ()


def read_options(
    *,
    inputs: Inputs | None = None,
    ignore: Paths = (),
    max_age: Duration | None = None,
    allow_stale: bool = False,
    workers: Any = None,
    retry: RetryStrategy | int = 1,
    timeout: Duration | None = None,
    refresh: bool = False,
    errors: Errors = "raise",
    max_failures: int | None = None,
    rate: float | None = None,
    batched: int | None = None,
    progress: bool = True,
    store: str | os.PathLike[str] = DEFAULT_STORE,
    **unknown: object,
) -> CacheOptions:
    """Check the user's options, and raise `TypeError` or `ValueError` for a bad one."""
    if unknown:
        known = ", ".join(sorted(CacheOptions._fields))
        raise TypeError(f"The cache has no option {min(unknown)!r}. Its options are {known}.")
    if errors not in ("raise", "return"):
        raise ValueError(f'errors must be "raise" or "return", not {errors!r}.')
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be a path, not {store!r}.")
    check_count("max_failures", max_failures, least=0)
    check_count("batched", batched)
    if inputs is not None and not callable(inputs):
        inputs = _read_texts(inputs, "inputs")
    return CacheOptions(
        inputs=inputs,
        ignore=_read_texts(ignore, "ignore"),
        max_age=None if max_age is None else in_seconds(max_age, "max_age"),
        allow_stale=read_flag(allow_stale, "allow_stale"),
        workers=_read_workers(workers),
        retry=_read_retry(retry),
        timeout=_read_timeout(timeout),
        refresh=read_flag(refresh, "refresh"),
        errors=errors,
        max_failures=max_failures,
        rate=None if rate is None else check_rate(rate),
        batched=batched,
        progress=read_flag(progress, "progress"),
        store=store,
    )


def read_flag(given: object, what: str) -> bool:
    if not isinstance(given, bool):
        raise TypeError(f"{what} must be True or False, not {given!r}.")
    return given


def _read_workers(given: Any) -> Processes | Threads | Dask:
    if given is None:
        return DEFAULT_WORKERS
    if isinstance(given, int | float):
        check_count("workers", given)
        return Processes(int(given))
    # A program that has a Dask client has imported its module.
    if isinstance(given, getattr(sys.modules.get("distributed"), "Client", ())):
        return Dask(given)
    check_settings(given, None, has_steps=True)
    settings: Processes | Threads | Dask = given
    return settings


def _read_retry(given: RetryStrategy | int) -> RetryStrategy:
    if callable(given):
        return given
    if type(given) is not int or given < 1:
        raise ValueError(
            f"retry must be a Retry, or a number of attempts of at least 1, not {given!r}."
        )
    return Retry.never() if given == 1 else Retry(max_attempts=given)


def _read_timeout(given: Duration | None) -> float | None:
    if given is None:
        return None
    seconds = in_seconds(given, "timeout")
    if seconds <= 0:
        raise ValueError(f"timeout must be above 0, not {given!r}.")
    return seconds


def read_declared(returned: object) -> tuple[str, ...]:
    """Check what the user's `inputs` function has returned."""
    return _read_texts(returned, "What the inputs function returns")


def _read_texts(given: object, what: str) -> tuple[str, ...]:
    """Return names or paths as strings. A single one is taken for a list of one."""
    if isinstance(given, str | os.PathLike):
        return (os.fsdecode(given),)
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a list of strings or paths, not {given!r}.")
    texts = []
    for element in given:
        if not isinstance(element, str | os.PathLike):
            raise TypeError(f"{what} must hold only strings and paths, but holds {element!r}.")
        texts.append(os.fsdecode(element))
    return tuple(texts)
