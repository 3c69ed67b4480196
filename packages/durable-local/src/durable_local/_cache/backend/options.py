"""The options of `parallel_config` and `Parallel`. Each is honoured, or refused by its name."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from durable_core.extend.hosts import ThisProcess, require_callable
from durable_core.limits import MIB
from durable_local._cache.options import CacheOptions, read_options
from durable_local._service.defaults import DEFAULT_STORE

_CACHE_OPTIONS = ("inputs", "ignore", "max_age", "allow_stale", "progress")
_WORKER_OPTIONS = ("initializer", "initargs", "inner_max_num_threads")
_OUR_OPTIONS = ("store", *_CACHE_OPTIONS, *_WORKER_OPTIONS)
# joblib passes these to every backend, whether or not the user has given them.
_JOBLIBS_OPTIONS = (
    "context",
    "max_nbytes",
    "mmap_mode",
    "prefer",
    "require",
    "temp_folder",
    "verbose",
)


class BackendOptions(NamedTuple):
    store: str
    cache: CacheOptions
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    inner_max_num_threads: int | None


def read_backend_options(given: dict[str, Any]) -> BackendOptions:
    """Check the options, and raise `TypeError` or `ValueError` for one that we cannot honour."""
    _refuse_unknown(given)
    _refuse_shared_memory(given)
    _check_worker_options(given)
    cache_options = {name: given[name] for name in _CACHE_OPTIONS if name in given}
    return BackendOptions(
        store=os.path.abspath(given.get("store", DEFAULT_STORE)),
        cache=read_options(**cache_options),
        initializer=given.get("initializer"),
        initargs=tuple(given.get("initargs", ())),
        inner_max_num_threads=given.get("inner_max_num_threads"),
    )


def settled(given: dict[str, Any]) -> dict[str, Any]:
    """Return checked options that mean the same later: no iterators, and no relative store."""
    options = read_backend_options(given)
    return given | {
        "store": options.store,
        "inputs": options.cache.inputs,
        "ignore": options.cache.ignore,
        "initargs": options.initargs,
    }


def _refuse_unknown(given: dict[str, Any]) -> None:
    for name in given:
        if name == "timeout":
            raise TypeError("Give timeout to Parallel, and not to the durable backend.")
        if name not in _OUR_OPTIONS and name not in _JOBLIBS_OPTIONS:
            known = ", ".join(_OUR_OPTIONS)
            raise TypeError(f"The durable backend does not take {name}. It takes {known}.")


def _refuse_shared_memory(given: dict[str, Any]) -> None:
    """Refuse what asks for loky's temporary files, or for writes that other tasks can see."""
    if given.get("require") == "sharedmem":
        raise ValueError("The durable backend uses processes, so it refuses require='sharedmem'.")
    mode = given.get("mmap_mode")
    if mode not in (None, "r", "c", "readonly", "copyonwrite"):
        raise ValueError(
            f"The durable backend refuses mmap_mode={mode!r}, since tasks do not see one "
            "another's writes to an array. Pass them a numpy.memmap of your own."
        )
    if given.get("temp_folder") is not None:
        raise ValueError(
            "The durable backend refuses temp_folder, since it does not put arrays in a folder."
        )
    max_nbytes = given.get("max_nbytes")
    if max_nbytes is not None and max_nbytes < MIB:
        raise ValueError(
            "The durable backend refuses a max_nbytes below '1M', since it copies small arrays."
        )


def _check_worker_options(given: dict[str, Any]) -> None:
    if given.get("initializer") is not None:
        require_callable(given["initializer"], "initializer")
    initargs = given.get("initargs", ())
    if not isinstance(initargs, Iterable):
        raise TypeError(f"initargs must be a tuple of arguments, not {initargs!r}.")
    threads = given.get("inner_max_num_threads")
    if threads is not None and (not hasattr(threads, "__index__") or threads < 1):
        raise ValueError(f"inner_max_num_threads must be a positive integer, not {threads!r}.")

    for name in ("initializer", "inner_max_num_threads"):
        if ThisProcess.is_worker and given.get(name) is not None:
            raise ValueError(
                f"Inside a worker the durable backend starts no processes, so it refuses {name}."
            )
