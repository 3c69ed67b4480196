"""Clients, connections and open files: what a fingerprint can learn about each.

Their attributes hold sockets, pools and counters, which differ in each process and change with
use. So a client counts by its address and settings, and an open file by the file behind it.
"""

import dataclasses
import gc
import io
import os
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from durable_core._inspect.hashing import package_of
from durable_core._inspect.origin import is_users_own
from durable_core._inspect.stateless import CHANNELS, STATELESS, short_name_of

_ADDRESS_ATTRIBUTES = frozenset(
    {"address", "base_url", "database", "dsn", "endpoint", "endpoint_url", "host", "port", "url"}
)
_RUNNING_THINGS = frozenset({"subprocess.Popen", "threading.Thread", "threading.Timer"})
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCHED_OBJECTS = 5_000


class Reading(NamedTuple):
    """What stands for an object whose attributes would mislead."""

    state: Any = None
    files: tuple[str, ...] = ()
    """The files that it gives access to."""
    is_complete: bool = True
    """If false, the object may hold more, which only the statement that made it can tell."""


Reader = Callable[[Any], Reading | None]


def can_be_closed(value: object) -> bool:
    """Return whether an object's class has a `close` or an `aclose` method."""
    cls = type(value)
    return callable(getattr(cls, "close", None)) or callable(getattr(cls, "aclose", None))


def can_be_pickled(value: object) -> bool:
    """Return whether an object can be pickled. The pickle itself is thrown away."""
    import pickle

    nowhere = SimpleNamespace(write=len)
    try:
        pickle.Pickler(nowhere, 5, buffer_callback=bool).dump(value)
    except Exception:
        return False
    return True


def stays_in_its_process(value: object) -> bool:
    """Return whether a worker keeps its own object, whatever the state of the parent's."""
    # A copy of a table or a mapper would not be the one that its process has registered.
    if package_of(value) in ("sqlalchemy", "botocore"):
        return True
    name = short_name_of(type(value))
    if name in STATELESS or name in _RUNNING_THINGS:
        return True
    if dataclasses.is_dataclass(value):
        return False
    return (name in CHANNELS or can_be_closed(value)) and not can_be_pickled(value)


def read_handle(value: Any) -> Reading | None:
    """Read a lock, a channel or a client that has no reader of its own. Else return None."""
    cls = type(value)
    name = short_name_of(cls)
    if name in STATELESS:
        return Reading()
    if name in CHANNELS:
        return Reading(_address_of(value))
    if is_users_own(cls.__module__) or dataclasses.is_dataclass(value):
        return None
    # An image or a data set can be closed too, but it can be pickled, and so it is data.
    if name in _RUNNING_THINGS or (can_be_closed(value) and not can_be_pickled(value)):
        return read_opaque(value)
    return None


def read_opaque(value: Any) -> Reading:
    """Return the little that can be told of an object whose state cannot be read."""
    functions, files = _search_inside(value)
    filename = getattr(value, "filename", None)
    if isinstance(filename, str | os.PathLike):
        files.add(os.fspath(filename))
    return Reading([_address_of(value), functions], tuple(sorted(files)), is_complete=False)


def _address_of(value: object) -> dict[str, str]:
    address = {}
    for name, attribute in getattr(value, "__dict__", {}).items():
        if name.lstrip("_") not in _ADDRESS_ATTRIBUTES:
            continue
        if isinstance(attribute, str | int) or type(attribute).__name__ == "URL":
            address[name] = str(attribute)
    return address


def _search_inside(value: object) -> tuple[set[FunctionType], set[str]]:
    """Return the user's functions that an object holds, and the files that it has open to read."""
    functions = set()
    files: set[str] = set()
    seen = {id(value)}
    level = [value]
    for _ in range(_MAX_SEARCH_DEPTH):
        held = gc.get_referents(*level)
        level = []
        for part in held:
            cls = type(part)
            if id(part) in seen or issubclass(cls, type | ModuleType):
                continue
            seen.add(id(part))
            if cls is FunctionType:
                if is_users_own(part.__module__):
                    functions.add(part)
            elif cls is io.FileIO:
                files.update(_read_file(part).files)
            else:
                level.append(part)
        if len(seen) > _MAX_SEARCHED_OBJECTS:
            break
    return functions, files


def _read_file(file: Any) -> Reading:
    if file.closed or not file.readable():
        return Reading()  # Nothing can come out of it, so it is at most a log.
    name = getattr(file, "name", None)
    if isinstance(name, str | bytes | os.PathLike) and os.path.isfile(name):
        state = [os.fsdecode(name), getattr(file, "encoding", None)]
        return Reading(state, (os.fsdecode(name),))
    return Reading(is_complete=False)


def _read_sqlite(connection: Any) -> Reading:
    cursor = connection.cursor()
    cursor.row_factory = None
    databases = cursor.execute("PRAGMA database_list").fetchall()
    state = [connection.row_factory, connection.text_factory]
    files = []
    for _, name, path in databases:
        if path:
            files += [os.fsdecode(path), os.fsdecode(path) + "-wal"]
        # What is in memory, or not yet committed, is in no file.
        if not path or connection.in_transaction:
            schema = os.fsdecode(name)
            quoted = schema.replace('"', '""')
            (pages,) = cursor.execute(f'PRAGMA "{quoted}".page_count').fetchone()
            if pages:
                state.append(connection.serialize(name=schema))
    return Reading(state, tuple(files))


def _read_duckdb(connection: Any) -> Reading:
    with connection.cursor() as cursor:  # The connection itself may have a result pending.
        rows = cursor.execute("SELECT path FROM duckdb_databases()").fetchall()
    files = [path + suffix for (path,) in rows if path for suffix in ("", ".wal")]
    return Reading(None, tuple(files), is_complete=False)


def _read_engine(engine: Any) -> Reading:
    url = engine.url
    address = url.render_as_string(hide_password=True)
    state = [address, dict(engine.get_execution_options())]
    if url.get_backend_name() not in ("sqlite", "duckdb"):
        return Reading(state)
    if url.database in (None, "", ":memory:"):
        return Reading(state, is_complete=False)
    return Reading(state, (url.database, f"{url.database}-wal"))


def _read_httpx(client: Any) -> Reading:
    settings = [client.headers.multi_items(), str(client.params), client.follow_redirects]
    functions, _ = _search_inside(client._transport)
    return Reading([str(client.base_url), settings, client.auth, client.event_hooks, functions])


def _read_requests(session: Any) -> Reading:
    settings = [session.params, session.auth, session.proxies, session.verify, session.cert]
    return Reading([dict(session.headers), settings, session.hooks])


def _read_socket(socket: Any) -> Reading:
    try:
        return Reading(socket.getpeername())
    except OSError:  # It is not connected.
        return Reading()


def _read_redis(client: Any) -> Reading:
    settings = client.connection_pool.connection_kwargs
    names = ("host", "port", "path", "db", "username", "decode_responses")
    return Reading([settings.get(name) for name in names])


def _read_c_library(library: Any) -> Reading:
    settings = {}
    for name, attribute in vars(library).items():
        if name.startswith("_"):
            continue
        if not isinstance(attribute, library._FuncPtr):
            settings[name] = attribute
        # A library remembers each function that is looked up, which alone changes nothing.
        elif _settings_of(attribute) != [library._func_restype_, None, None]:
            settings[name] = _settings_of(attribute)
    path = str(library._name)
    return Reading([path, settings], (path,))


def _read_c_function(function: Any) -> Reading:
    """A function does not say which library it comes from."""
    callbacks, _ = _search_inside(function)
    name = getattr(function, "__name__", None)
    return Reading([name, _settings_of(function), callbacks], is_complete=False)


def _settings_of(c_function: Any) -> list[object]:
    return [c_function.restype, c_function.argtypes, c_function.errcheck]


HANDLE_READERS: dict[str, Reader] = {
    "_ctypes.CFuncPtr": _read_c_function,
    "_duckdb.DuckDBPyConnection": _read_duckdb,
    "_io.BufferedRandom": _read_file,
    "_io.BufferedReader": _read_file,
    "_io.BufferedWriter": _read_file,
    "_io.FileIO": _read_file,
    "_io.TextIOWrapper": _read_file,
    "botocore.BaseClient": lambda client: Reading(
        [client.meta.endpoint_url, client.meta.region_name]
    ),
    "ctypes.CDLL": _read_c_library,
    "duckdb.DuckDBPyConnection": _read_duckdb,
    "h5py.HLObject": lambda node: Reading(node.name, (node.file.filename,)),
    "httpx.BaseClient": _read_httpx,
    "numpy.NpzFile": lambda archive: _read_file(archive.zip.fp),
    "psycopg.BaseConnection": lambda connection: Reading(connection.info.dsn),
    "psycopg2.connection": lambda connection: Reading(connection.dsn),
    "pymongo.MongoClient": lambda client: Reading(repr(client)),
    "redis.Redis": _read_redis,
    "requests.Session": _read_requests,
    "socket.socket": _read_socket,
    "sqlalchemy.AsyncEngine": _read_engine,
    "sqlalchemy.AsyncSession": lambda session: Reading(session.bind),
    "sqlalchemy.Connection": lambda connection: Reading(connection.engine),
    "sqlalchemy.Engine": _read_engine,
    "sqlalchemy.Session": lambda session: Reading(session.bind),
    "sqlite3.Connection": _read_sqlite,
    "sqlite3.Cursor": lambda cursor: Reading(cursor.connection),
}
"""By the short name of a class or of one of its bases."""
