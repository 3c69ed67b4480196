"""What a class, a wrapper, an array or any other object holds, for a fingerprint to look into."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, partial, partialmethod
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
)
from typing import Any

from durable_core._history.bytecode import read_code
from durable_core._history.digests import read_library

CACHED_FUNCTION = type(cache(abs))
METHODS = (FunctionType, classmethod, staticmethod, property, CACHED_FUNCTION)


def members_of(cls: type) -> Iterator[tuple[str, Any]]:
    """Without what Python and libraries keep there for themselves, which holds ids and lines."""
    for name, each in list(vars(cls).items()):
        if name == "__pydantic_fields__":
            yield name, {key: dict(field.__repr_args__()) for key, field in each.items()}
        elif name.startswith("__annotate") or name == "_abc_impl":
            continue
        elif name.startswith("_") and name.endswith("_"):
            if isinstance(each, METHODS):
                yield name, each
        elif not type(each).__name__.endswith(("_descriptor", "_tuplegetter")):
            yield name, each


def wrapped_by(value: Any) -> Iterable[Any] | None:
    """What one of Python's own wrappers holds."""
    match value:
        case CellType():
            try:
                return [value.cell_contents]
            except ValueError:
                return ()
        case CodeType():
            return [read_code(value).text]
        case MethodType():
            return value.__func__, value.__self__
        case BuiltinFunctionType():
            return value.__qualname__, value.__self__
        case partial() | partialmethod():
            return value.func, value.args, value.keywords
        case classmethod() | staticmethod():
            return [value.__func__]
        case property():
            return value.fget, value.fset, value.fdel
        case cached_property():
            return [value.func]
        case MappingProxyType():
            return [dict(value)]
        case os._Environ():  # noqa: SLF001 (it is the surroundings, and no data)
            return ()
    return [value.__wrapped__] if type(value) is CACHED_FUNCTION else None


def state_of(value: Any) -> list[Any]:
    """All of its state, by pickle's protocol."""
    import copyreg

    reduce: Callable[[Any], Any] | None = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # it is found by its name, as a decorated function may be
        return [reduced, getattr(value, "__wrapped__", None)]
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if isinstance(state, Mapping):
        cached = [k for k in state if isinstance(getattr(type(value), str(k), 0), cached_property)]
        state = {key: each for key, each in state.items() if key not in cached}
        if isinstance(names := state.get("__pydantic_fields_set__"), set):
            state["__pydantic_fields_set__"] = sorted(names)
    return [make, arguments, state, list(items or ()), list(pairs or ())]


def read_exactly(value: Any) -> Any:
    """An array or a table, whatever its layout in memory. Unlike an item's, its types count."""
    package = type(value).__module__.partition(".")[0]
    if package == "numpy" and hasattr(value, "dtype") and hasattr(value, "shape"):
        return str(value.dtype), getattr(value, "fill_value", None), read_library(value)
    if package == "pandas" and hasattr(value, "columns") and hasattr(value, "items"):
        return value.columns, value.index, [each.array for _, each in value.items()], value.attrs
    if package == "pandas" and hasattr(value, "iloc"):
        return value.name, value.index, value.array, value.attrs
    if package == "pandas" and type(value).__name__ == "NumpyExtensionArray":
        return value.to_numpy()
    if package == "pyarrow" and hasattr(value, "column_names"):
        return value.schema, value.columns
    if package == "pyarrow" and hasattr(value, "chunks"):
        return value.combine_chunks()
    if package == "torch" and hasattr(value, "detach"):
        return str(value.dtype), value.requires_grad, value.detach().cpu().double().numpy()
    return NotImplemented
