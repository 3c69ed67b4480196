"""A worker's side of `shipping`: it makes the copies of the user's modules, and their code."""

import builtins
import io
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

from durable_parallel._wire import internals

shipped: ContextVar[list[Any]] = ContextVar("shipped")
"""On a worker, while an item is loaded: the code that has come with the function."""


def load(pickled: bytes, buffers: list[Any]) -> tuple[Any, list[Any]]:
    """Load what `Shipping.write` has written. Return the value, and the code that came with it."""
    file = io.BytesIO(pickled)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    imported: dict[str, ModuleType] = {}
    importers = _loading.set([])
    try:
        value = unpickler.load()
        if file.tell() == len(pickled):  # A plain value comes with no code.
            return value, []
        while isinstance(part := unpickler.load(), dict):
            imported |= part
        for importer in _loading.get():
            importer.finish(imported)
    finally:
        _loading.reset(importers)
    return value, part


class Importer:
    """The `import` statement of the copies that one pickle holds."""

    shared = type("Shared", (), {})()
    """The object that the parent pickles wherever a worker must get the pickle's importer."""

    def __init__(self) -> None:
        self.copies: list[ModuleType] = []
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._modules: dict[str, ModuleType] = {}
        _loading.get().append(self)

    def finish(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules
        for module in self.copies:  # cloudpickle has put the usual builtins back.
            vars(module)["__builtins__"] = self.builtins

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        full_name = resolve_name("." * level + name, globals["__package__"]) if level else name
        if full_name not in self._modules:
            return __import__(name, globals, locals, fromlist, level)
        return self._modules[full_name if fromlist else full_name.partition(".")[0]]


_loading: ContextVar[list[Importer]] = ContextVar("loading")


def find_shipped(place: int) -> Any:
    """Return the piece of code at this position in the list that came with the function."""
    return shipped.get()[place]


def new_module(importer: Importer, name: str, package: str | None, file: str | None) -> Any:
    """Make an empty copy of one of the user's modules, outside `sys.modules`."""
    module = ModuleType(name)
    vars(module).update(__package__=package, __file__=file, __importer__=importer)
    importer.copies.append(module)
    return module


def new_class(
    make: Callable[..., type], arguments: list[Any], tracking_id: str, extra: Any
) -> type:
    """Make a new copy of a class. cloudpickle would change one that other threads are using."""
    cls = make(*arguments, None, extra)
    # If a result takes the class back by value, the parent then knows it as its own.
    internals.track_class(cls, tracking_id)
    return cls


def new_cache(fn: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Wrap a function in a new, empty `lru_cache`."""
    cached: Callable[..., Any] = lru_cache(**options)(fn)
    return cached


def new_function(code: CodeType, module: ModuleType, *rest: Any) -> Callable[..., Any]:
    """Make a function whose globals are those of a copied module."""
    vars(module)["__builtins__"] = module.__importer__.builtins
    return FunctionType(code, vars(module), *rest)
