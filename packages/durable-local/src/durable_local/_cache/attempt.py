"""A worker's side: run one item, watch its files, and pickle how it ended."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any

import cloudpickle

from durable_core.extend.hosts import Pieces, is_users_own
from durable_local._changes import files
from durable_parallel.extend.errors import send_error

_LEAST_APART = 2**16

_here = threading.local()


def attempt(
    fn: Callable[[Any], Any],
    call: str,
    caller: files.Caller,
    cached_code: Container[tuple[str, str]],
    kept: files.States | None,
    item: Any,
) -> dict[str, Any]:
    """What it returns is for the default serde, which sets large buffers aside as blobs."""
    is_first = getattr(_here, "call", None) != call
    if is_first:
        _here.call, _here.name, _here.told = call, os.urandom(8).hex(), 0
    kept = files.kept if kept is None else kept
    touched, ended = files.Touched(caller, cached_code, is_first, kept), {}
    try:
        with files.watching(touched):
            value = fn(item)
        ended["result"] = dumps(value)
    except Exception as error:
        entry = error.__traceback__
        sent = send_error(error.with_traceback(entry and entry.tb_next))
        ended["error"] = dumps(sent._replace(pickled=_pickle_error(error) or sent.pickled))
    outputs = touched.written | touched.appended
    states = {path: state for path, state in touched.read.items() if path not in outputs}
    states |= {path: files.state_of(path) for path in touched.written - touched.appended}
    news = dict(islice(kept.copy().items(), _here.told, None))
    _here.told += len(news)
    return ended | {"files": states, "outputs": sorted(outputs), "kept": [_here.name, news]}


def run_joblib_task(call: Any) -> Any:
    from joblib import parallel_config

    (backend, n_jobs), fn, positional, keywords = call
    with parallel_config(backend=backend, n_jobs=n_jobs):
        return fn(*positional, **keywords)


def dumps(value: Any) -> list[Any]:
    """The pickle, and then its large buffers."""
    file, apart = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LEAST_APART:
            return True
        apart.append(Pieces([raw]))
        return False

    _Pickler(file, 5, buffer_callback=stays_inside).dump(value)
    return [file.getvalue(), *apart]


def loads(pickled: list[Any]) -> Any:
    first, *apart = pickled
    buffers = [each[0] if isinstance(each, Pieces) else bytearray(each) for each in apart]
    return pickle.loads(first, buffers=buffers)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """A worker has only copies of a script's classes. The reader must get its own."""
        is_named = isinstance(obj, type | FunctionType) and "<" not in obj.__qualname__
        if is_named and _is_copy(obj):
            return _find, (obj.__module__, obj.__qualname__)
        return super().reducer_override(obj)


def _is_copy(code: Any) -> bool:
    if code.__module__ == "__main__" or code.__module__ not in sys.modules:
        return True
    with suppress(AttributeError):  # a cluster's worker may have imported that module too
        return (
            is_users_own(code.__module__) and _find(code.__module__, code.__qualname__) is not code
        )
    return False


def _find(module: str, qualname: str) -> Any:
    found: Any = sys.modules[module]
    for part in qualname.split("."):
        found = getattr(found, part)
    return found


class _Rebuilt:
    """Pickle calls an exception's class with its `args`, which many a constructor does not take."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        error = self._error
        return _rebuild, (type(error), error.args, vars(error))


def _rebuild(kind: type[Exception], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind, *arguments)
    BaseException.__setattr__(error, "args", arguments)
    vars(error).update(attributes)
    return error


def _pickle_error(error: Exception) -> bytes | None:
    is_plain = (
        type(error).__reduce__ is BaseException.__reduce__ and type(error).__module__ != "builtins"
    )
    file = io.BytesIO()
    try:
        _Pickler(file, 5).dump(_Rebuilt(error) if is_plain else error)
    except Exception:
        return None
    return file.getvalue()
