"""Pickles for another machine, which has the libraries but none of the user's own files.

Each of the user's modules becomes a copy that lies outside `sys.modules`. So a cluster never runs
an earlier version, and two programs may have modules of the same name.
"""

import builtins
import importlib
import io
import linecache
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from durable_core import SerializationError
from durable_core.extend.fingerprints import Fingerprinter
from durable_core.extend.operations import (
    Identity,
    Invocation,
    StepPlan,
    Storage,
    is_own_file,
    is_standard_or_ours,
    is_users_own,
)
from durable_parallel._workers.dask.carrying import Stores
from durable_parallel._workers.processes.buffers import Packed
from durable_parallel._workers.processes.pickling import PackedWithFiles, Packer, Pickling
from durable_parallel._workers.processes.variables import is_marker

_CODE = (type, FunctionType, ModuleType)
_OWN_TO_A_COPY = ("__builtins__", "__loader__", "__spec__")

shipped: ContextVar[list[Any]] = ContextVar("shipped")
"""On a worker, while an item is loaded: the code that has come with the function."""


class _Namespace(NamedTuple):
    """Stands for the copy of a module, which is empty at first."""

    name: str
    package: str | None
    file: str | None


class Shipping(Pickling):
    """The function is pickled first. Items then refer to its code, and so share its globals."""

    has_first_worker = False

    def __init__(self) -> None:
        super().__init__()
        self.stores = Stores()
        self._code: list[Any] = []
        self._places: dict[int, int] = {}
        self._registered: list[ModuleType] = []
        self._namespaces: dict[int, _Namespace] = {}
        self._imported: dict[str, ModuleType] = {}
        self._package: str | None = None
        """That of the function whose code comes next."""

    def code_in(self, item: Any) -> list[Any]:
        """The classes and named functions that it holds, which later items will hold too."""
        self._code = []
        self.try_dumps(item)
        named = (each for each in self._code if isinstance(each, type | FunctionType))
        return [each for each in named if isinstance(each, type) or "<" not in each.__qualname__]

    def dump_function(
        self, plan: StepPlan, storage: Storage, stand_ins: Any, more: list[Any]
    ) -> tuple[bytes, list[memoryview]]:
        large: list[memoryview] = []
        self._code = []
        pickled = self.dumps((plan, self.stores.replace(storage), stand_ins, more), large)
        self._places = {id(each): place for place, each in enumerate(self._code)}
        return pickled, large

    def write(self, pickler: pickle.Pickler, value: Any) -> None:
        """Pickles follow each other: the value, what it imports as it runs, and its code."""
        self._namespaces, self._imported, sent = {}, {}, 0
        known = len(self._code)
        with self._by_value():
            pickler.dump(value)
            while sent < len(self._imported):
                sent = len(self._imported)
                pickler.dump(dict(self._imported))
            pickler.dump(self._code[known:])
        if self._places:
            del self._code[known:]

    def reduce(self, value: Any) -> Any:
        if (place := self._places.get(id(value))) is not None:
            return _find_shipped, (place,)
        if type(value) is _Namespace:
            return _new_module, (_Importer.shared, *value)
        if value is _Importer.shared:
            return _Importer, ()
        is_code = isinstance(value, _CODE) and is_users_own(_module_of(value))
        if is_code or type(value) is StepPlan or is_marker(value):
            self._code.append(value)
        if isinstance(value, CodeType) and is_own_file(value.co_filename):
            _Imports(self._imported).note_code(value, self._package)
        reduced = self.stores.reduce(value) or super().reduce(value)
        if is_code and isinstance(value, ModuleType):
            members = {k: each for k, each in vars(value).items() if k not in _OWN_TO_A_COPY}
            return _itself, (self._namespace(vars(value)),), members
        return reduced

    def amend(self, value: Any, reduced: Any) -> Any:
        match value, reduced:
            case FunctionType(), (_, (CodeType() as code, _, *rest), *state):
                self._package = value.__globals__.get("__package__")
                return _new_function, (code, self._namespace(value.__globals__), *rest), *state
            case type(), (make, (*arguments, str(tracking_id), extra), *state) if state:
                reduced = _new_class, (make, arguments, tracking_id, extra), *state
        return super().amend(value, reduced)

    def lines_of(self, file: str) -> list[str] | None:
        return linecache.getlines(file) if is_own_file(file) else None

    def reduce_array(self, array: Any) -> Any:
        """A mapped file is not there, so its data travels."""
        match super().reduce_array(array):
            case (_, (path, True, *_)):
                raise SerializationError(
                    f"it is a writable map of {path}, which another machine's writes would never "
                    "reach. Open it with mode='r' if items only read it"
                )
        return None

    def _namespace(self, members: dict[str, Any]) -> _Namespace:
        names = members.get("__name__", ""), members.get("__package__"), members.get("__file__")
        return self._namespaces.setdefault(id(members), _Namespace(*names))

    def _note_module(self, name: str) -> None:
        module = sys.modules.get(name)
        is_registered = name in cloudpickle.list_registry_pickle_by_value()
        if module and name != "__main__" and not is_registered and _travels(module):
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)

    @contextmanager
    def _by_value(self) -> Iterator[None]:
        """cloudpickle has one list for the whole process, and worker processes do import."""
        try:
            yield
        finally:
            while self._registered:
                cloudpickle.unregister_pickle_by_value(self._registered.pop())


class DaskPacker(Packer):
    destination = "the Dask cluster"
    remedy = "Your modules go there by value, so make such an object inside a function"

    def __init__(
        self, batch: Identity, plan: StepPlan, invocation: Invocation, item: Any, has_chunks: bool
    ) -> None:
        self.shipping = Shipping()
        super().__init__(self.shipping, batch, has_chunks)
        try:
            stand_ins = self._sendable(invocation.stand_ins)
            more = self.shipping.code_in(item)
            self.function = self.shipping.dump_function(plan, invocation.storage, stand_ins, more)
        except Exception as error:
            raise self._refusal(f"The function of {batch.path}", plan, error) from error

    def _pack(self, value: Any) -> PackedWithFiles:
        return Packed(self.shipping.dumps(value)), []


def load(pickled: bytes, buffers: list[Any]) -> tuple[Any, list[Any]]:
    """The value, and the code that came with it."""
    file = io.BytesIO(pickled)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    imported: dict[str, ModuleType] = {}
    importers = _loading.set([])
    try:
        value = unpickler.load()
        if file.tell() == len(pickled):  # a plain value
            return value, []
        while isinstance(part := unpickler.load(), dict):
            imported |= part
        for importer in _loading.get():
            importer.finish(imported)
    finally:
        _loading.reset(importers)
    return value, part


class _Imports(Fingerprinter):
    """Finds the user's own modules that code imports as it runs."""

    def __init__(self, found: dict[str, ModuleType]) -> None:
        super().__init__()
        self._found = found

    def note_import(self, name: str) -> None:
        package = name.partition(".")[0]
        if is_standard_or_ours(package) or package == "__main__":
            return
        with suppress(Exception):  # it is no module, or the item will meet the same error
            spec = None if package in sys.modules else find_spec(package)
            place = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]))
            is_own = is_own_file(str(place)) if spec else is_users_own(package)
            if is_own and _travels(module := importlib.import_module(name)):
                self._found[name] = module


class _Importer:
    """The `import` statement of the copies that one pickle holds."""

    shared = type("Shared", (), {})()
    """Stands for it in the parent."""

    def __init__(self) -> None:
        self.copies: list[ModuleType] = []
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._modules: dict[str, ModuleType] = {}
        _loading.get().append(self)

    def finish(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules
        for each in self.copies:  # cloudpickle has put the usual ones back
            vars(each)["__builtins__"] = self.builtins

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        whole = resolve_name("." * level + name, globals["__package__"]) if level else name
        if whole not in self._modules:
            return __import__(name, globals, locals, fromlist, level)
        return self._modules[whole if fromlist else whole.partition(".")[0]]


_loading: ContextVar[list[_Importer]] = ContextVar("loading")


def _travels(module: ModuleType) -> bool:
    """One that is compiled has to be installed."""
    return is_users_own(module.__name__) and (vars(module).get("__file__") or ".py").endswith(".py")


def _module_of(code: Any) -> str:
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def _find_shipped(place: int) -> Any:
    return shipped.get()[place]


def _itself(module: ModuleType) -> ModuleType:
    return module


def _new_module(importer: _Importer, name: str, package: str | None, file: str | None) -> Any:
    module = ModuleType(name)
    vars(module).update(__package__=package, __file__=file, __importer__=importer)
    importer.copies.append(module)
    return module


def _new_class(
    make: Callable[..., type], arguments: list[Any], tracking_id: str, extra: Any
) -> type:
    """cloudpickle would give an earlier copy new methods, while other threads are running them."""
    cls = make(*arguments, None, extra)
    # One that a result takes back by value is then known as the parent's own.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = tracking_id  # noqa: SLF001
    return cls


def _new_function(code: CodeType, module: ModuleType, *rest: Any) -> Callable[..., Any]:
    vars(module)["__builtins__"] = module.__importer__.builtins
    return FunctionType(code, vars(module), *rest)
