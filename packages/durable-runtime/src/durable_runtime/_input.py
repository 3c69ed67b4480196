"""The execution's input, as the type that the handler asks for."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

from durable_core import Json, SerializationError
from durable_core.extend.hosts import signature


def input_reader(handler: Callable[..., Any]) -> Callable[[str], Any]:
    kind = _event_annotation(handler)
    loads: Callable[[str], Any] = Json(kind).loads if _has_model(kind) else json.loads

    def read(text: str) -> Any:
        try:
            return loads(text)
        except (SerializationError, ValueError, RecursionError) as error:
            raise SerializationError(f"The handler cannot take its input: {error}") from None

    return read


def _event_annotation(handler: Callable[..., Any]) -> Any:
    event = next(iter(signature(handler).parameters.values()))
    # Only this annotation is evaluated: the others may name what only type checkers import.
    holder = SimpleNamespace(__annotations__={"event": event.annotation})
    try:
        return get_type_hints(holder, getattr(inspect.unwrap(handler), "__globals__", {}))["event"]
    except NameError:
        return Any


def _has_model(kind: Any) -> bool:
    if dataclasses.is_dataclass(kind) or hasattr(kind, "model_validate_json"):
        return True
    return any(map(_has_model, get_args(kind)))
