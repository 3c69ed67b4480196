"""The settings of the parent's interpreter that a worker takes over at the start of each batch."""

import gc
import importlib
import os
import pickle
import resource
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from durable_parallel._wire import internals, logs
from durable_parallel._wire.buffers import dumps_by_value
from durable_parallel._wire.messages import Surroundings
from durable_parallel._workers.machine import read_umask, working_directory
from durable_parallel._workers.scikit_learn import follow_sklearn_config, read_sklearn_config

_LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
_NUMPY_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}, None


class _Setting(NamedTuple):
    """How to read and write one setting. Both functions are given the imported `module`."""

    module: str
    """If the parent has not imported it, it cannot have changed the setting."""
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def read_surroundings(variables: dict[str, str]) -> Surroundings:
    """Return this process's settings, with `variables` added to the environment."""
    values = {
        name: setting.read(sys.modules[setting.module])
        for name, setting in _SETTINGS.items()
        if setting.module in sys.modules
    }
    values["environment"] |= variables
    if "numpy" in values and values["numpy"] == _NUMPY_DEFAULTS:
        del values["numpy"]  # Otherwise every worker would import numpy.
    return values


def follow(surroundings: Surroundings) -> None:
    """Give this worker the settings that `read_surroundings` has read in the parent."""
    if "numpy" in sys.modules:
        surroundings = {"numpy": _NUMPY_DEFAULTS} | surroundings
    for name, value in surroundings.items():
        setting = _SETTINGS[name]
        setting.write(importlib.import_module(setting.module), value)


def _enter_directory(_: ModuleType, directory: str | None) -> None:
    with suppress(FileNotFoundError):
        if directory:
            os.chdir(directory)
            return
    # The parent's directory is gone. Relative paths must fail here too, and not lead elsewhere.
    import tempfile

    with tempfile.TemporaryDirectory() as doomed:
        os.chdir(doomed)


def _set_environment(_: ModuleType, variables: dict[str, str]) -> None:
    current = dict(os.environ)
    if current == variables:
        return
    for name in current.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - current.items())
    time.tzset()


def _set_arguments(_: ModuleType, arguments: list[str]) -> None:
    sys.argv[:] = arguments  # The list stays the same object, since the cache may be watching it.


def _set_umask(_: ModuleType, umask: int | None) -> None:
    if umask is not None:
        os.umask(umask)


def _set_limits(_: ModuleType, limits: list[tuple[int, int]]) -> None:
    for kind, limit in zip(_LIMITS, limits, strict=True):
        with suppress(ValueError, OSError):  # An item may have lowered a hard limit for good.
            resource.setrlimit(kind, limit)


def _set_collection(_: ModuleType, collection: tuple[bool, tuple[int, ...]]) -> None:
    is_enabled, thresholds = collection
    gc.set_threshold(*thresholds)
    if is_enabled:
        gc.enable()
    else:
        gc.disable()


class _ByName(type):
    """Matches a category of warning by its name, so that its module need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_full_name(base) == cls.__name__ for base in other.__mro__)


def _full_name(category: type) -> str:
    return f"{category.__module__}:{category.__qualname__}"


def _read_filters(_: ModuleType) -> list[tuple[Any, ...]]:
    """Return the warning filters, each with the name of one category in place of its class."""
    filters = []
    for action, message, categories, module, line in internals.warning_filters():
        if not isinstance(categories, tuple):
            categories = (categories,)
        for category in categories:
            filters.append((action, message, _full_name(category), module, line))
    return filters


def _set_filters(_: ModuleType, filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    installed: Any = warnings.filters  # It is a list, though its stub says otherwise.
    for action, message, category_name, module, line in filters:
        category = _ByName(category_name, (Warning,), {})
        installed.append((action, message, category, module, line))


def _read_numpy(numpy: Any) -> tuple[dict[str, str], bytes | None]:
    modes = numpy.geterr()
    is_called = not {"call", "log"}.isdisjoint(modes.values())
    if not is_called:
        return modes, None
    return modes, dumps_by_value(numpy.geterrcall())


def _set_numpy(numpy: Any, setting: tuple[dict[str, str], bytes | None]) -> None:
    modes, call = setting
    numpy.seterr(**modes)
    numpy.seterrcall(pickle.loads(call) if call else None)


def _attribute(module: str, name: str) -> _Setting:
    return _Setting(module, lambda m: getattr(m, name), lambda m, value: setattr(m, name, value))


def _accessors(module: str, getter: str, setter: str) -> _Setting:
    return _Setting(module, lambda m: getattr(m, getter)(), lambda m, v: getattr(m, setter)(v))


_SETTINGS = {
    "environment": _Setting("os", lambda _: dict(os.environ), _set_environment),
    "directory": _Setting("os", lambda _: working_directory(), _enter_directory),
    "umask": _Setting("os", lambda _: read_umask(), _set_umask),
    "limits": _Setting("resource", lambda _: list(map(resource.getrlimit, _LIMITS)), _set_limits),
    "arguments": _Setting("sys", lambda _: list(sys.argv), _set_arguments),
    "bytecode": _attribute("sys", "dont_write_bytecode"),
    "recursion": _accessors("sys", "getrecursionlimit", "setrecursionlimit"),
    "digits": _accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "collection": _Setting("gc", lambda _: (gc.isenabled(), gc.get_threshold()), _set_collection),
    "warnings": _Setting("warnings", _read_filters, _set_filters),
    "logging": _Setting("logging", lambda _: logs.read_setup(), lambda _, v: logs.follow_setup(v)),
    "timeout": _accessors(
        internals.SOCKET_SETTINGS_MODULE, "getdefaulttimeout", "setdefaulttimeout"
    ),
    "decimal": _accessors("decimal", "getcontext", "setcontext"),
    "csv": _accessors(internals.CSV_SETTINGS_MODULE, "field_size_limit", "field_size_limit"),
    "locale": _Setting(
        internals.LOCALE_SETTINGS_MODULE,
        lambda m: m.setlocale(m.LC_ALL),
        lambda m, v: m.setlocale(m.LC_ALL, v),
    ),
    "numpy": _Setting("numpy", _read_numpy, _set_numpy),
    # This names `sys`, so that a worker imports scikit-learn only if an option has been set.
    "sklearn": _Setting(
        "sys", lambda _: read_sklearn_config(), lambda _, v: follow_sklearn_config(v)
    ),
    "temporary": _attribute("tempfile", "tempdir"),
}
