"""Gives a handler the execution's input, as the type that its annotation asks for.

Decorators may stand between `@durable` and the annotated function:

    @durable
    @log_event                       reads the raw event, and passes it on
    @unwrap_envelope                 passes on an Order that it builds from event["detail"]
    def handler(event: Order, ctx)

The annotation says what the function at the bottom takes. It says nothing of what the decorators
take, although `functools.wraps` copies it to them, and we cannot tell what they will pass on. So
they get the raw event, as they would on Lambda, and we convert whatever reaches the function if it
is still plain JSON. To stand in that place, we call a copy of each wrapper, whose closure holds our
converter instead of the function. The user's own objects are not changed.

A decorator that is not a closure, such as an instance of a class, cannot be copied without
splitting its state. The event is converted before it reaches such a decorator.
"""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, get_args, get_type_hints

from durable_core import Context, Json, SerializationError
from durable_core.extend.hosts import signature

Handler = Callable[..., Any]
Loads = Callable[[str], Any]


class InputReader:
    """Calls one handler with the input of its executions."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._load_model: Loads | None = None
        annotation = _event_annotation(handler)
        if _has_model(annotation):
            self._load_model = Json(annotation).loads

    def call_handler(self, input_text: str, ctx: Context) -> object:
        """Call the handler with an execution's input, which is JSON text, and return its result.

        Raises `SerializationError` if the input does not fit the handler's annotation.
        """
        handler = self._handler
        if self._load_model is None:
            return handler(_read(json.loads, input_text), ctx)
        if not hasattr(handler, "__wrapped__"):
            return handler(_read(self._load_model, input_text), ctx)
        convert = functools.partial(_convert, self._load_model, input_text)
        handler = _convert_below_wrappers(handler, convert)
        return handler(_read(json.loads, input_text), ctx)


def _read(loads: Loads, text: str) -> Any:
    try:
        return loads(text)
    except (SerializationError, ValueError, RecursionError) as error:
        raise SerializationError(f"The handler cannot take its input: {error}") from None


def _convert(load_model: Loads, input_text: str, event: object) -> object:
    """Return the model for what a decorator has passed on, unless it has built one itself."""
    if not _is_plain_json(event):
        return event
    if event == json.loads(input_text):
        # The text may have more digits than the floats that were read from it.
        return _read(load_model, input_text)
    return _read(load_model, json.dumps(event))


def _is_plain_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain_json(item) for key, item in value.items())
    if type(value) is list:
        return all(_is_plain_json(item) for item in value)
    return value is None or type(value) in (str, int, float, bool)


def _convert_below_wrappers(handler: Handler, convert: Callable[[object], object]) -> Handler:
    """Return a callable that acts as `handler` does, but converts the event below its wrappers."""
    wrapped = getattr(handler, "__wrapped__", None)
    if wrapped is None or type(handler) is not FunctionType:
        return _converting_first(handler, convert)
    cells = handler.__closure__ or ()
    if not any(_holds(cell, wrapped) for cell in cells):
        return _converting_first(handler, convert)

    # The other cells are shared with the original, so that the wrapper keeps its state.
    new_cell = CellType(_convert_below_wrappers(wrapped, convert))
    closure = tuple(new_cell if _holds(cell, wrapped) else cell for cell in cells)
    copy = FunctionType(handler.__code__, handler.__globals__, None, handler.__defaults__, closure)
    copy.__kwdefaults__ = handler.__kwdefaults__
    functools.update_wrapper(copy, handler)
    copy.__dict__ = handler.__dict__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    """Return whether a cell of a closure holds this very object."""
    try:
        return cell.cell_contents is value
    except ValueError:  # The variable has not been assigned.
        return False


def _converting_first(handler: Handler, convert: Callable[[object], object]) -> Handler:
    """Return a function that converts its first argument, and then calls `handler`."""
    event_name = next(iter(signature(handler).parameters))

    def convert_event(event: object) -> object:
        try:
            return convert(event)
        except SerializationError as error:
            if not hasattr(handler, "__wrapped__"):
                raise
            raise SerializationError(
                f"{error} The event is validated before it reaches a decorator that is not a plain "
                f"closure. If that decorator unwraps it, annotate {event_name} with Any."
            ) from None

    def call(*args: Any, **kwargs: Any) -> Any:
        if args:
            args = (convert_event(args[0]), *args[1:])
        elif event_name in kwargs:
            kwargs[event_name] = convert_event(kwargs[event_name])
        return handler(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    # A wrapper may look at the function that it calls, to see whether it must await the result.
    if inspect.iscoroutinefunction(handler):
        return functools.update_wrapper(call_async, handler)
    return functools.update_wrapper(call, handler)


def _event_annotation(handler: Handler) -> Any:
    """Return the annotation of the first parameter of the function below all wrappers."""
    parameters = list(signature(handler).parameters.values())
    if not parameters:
        return Any
    # Only this annotation is evaluated, since the others may name what only type checkers import.
    holder = SimpleNamespace(__annotations__={"event": parameters[0].annotation})
    namespace = getattr(inspect.unwrap(handler), "__globals__", {})
    try:
        return get_type_hints(holder, namespace)["event"]
    except NameError:
        return Any


def _has_model(annotation: Any) -> bool:
    """Return whether an annotation mentions a dataclass or a pydantic model."""
    if dataclasses.is_dataclass(annotation) or hasattr(annotation, "model_validate_json"):
        return True
    return any(_has_model(argument) for argument in get_args(annotation))
