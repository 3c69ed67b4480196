"""How users' functions are called: some take an optional last argument."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def takes_extra(fn: Callable[..., Any], given: int) -> bool:
    """Whether `fn` requires more than `given` arguments."""
    # The usual kinds are answered here: inspect.signature takes longer than the rest of a step.
    if type(fn) is partial and not fn.keywords and not fn.__dict__:
        return takes_extra(fn.func, given + len(fn.args))
    if type(fn) is MethodType:
        return takes_extra(fn.__func__, given + 1)
    if type(fn) is FunctionType and not fn.__dict__:
        return fn.__code__.co_argcount - len(fn.__defaults__ or ()) > given
    return any(len(_required(each(fn))) > given for each in (_parameters, _own_parameters))


def accepts_argument(fn: Callable[..., Any]) -> bool:
    """Whether `fn` can be given an argument, though it may not require one."""
    return any(each.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL) for each in _parameters(fn))


def takes_info(fn: Callable[..., Any], given: int) -> bool:
    """Whether a step's function wants a `StepInfo` after its `given` arguments."""
    if not takes_extra(fn, given):
        return False
    if not given:
        return True
    if len(_required(_own_parameters(fn))) > given:
        return True
    # Behind a decorator's *args, a further parameter may be one that the decorator fills in.
    extra = _required(_parameters(fn))[given]
    return extra.name == "info" or "StepInfo" in str(extra.annotation)


def bind(fn: Callable[..., Any], *given: Any, extra: Any) -> Callable[[], Any]:
    """Bind the arguments, with `extra` as the last one if `fn` requires it."""
    if takes_extra(fn, len(given)):
        return partial(fn, *given, extra)
    return partial(fn, *given)


def require_callable(fn: object, what: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{what} takes a function, but got a {type(fn).__name__}. "
            "Pass the function itself, or wrap the call in a lambda."
        )


def signature(fn: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Annotations are evaluated here, and may name what only a type checker imports.
        lenient = Format.FORWARDREF
        return inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=lenient)
    return inspect.signature(fn, follow_wrapped=follow_wrapped)


def receiver(fn: Callable[..., Any]) -> Callable[..., Any]:
    """What takes `fn`'s arguments: the first function, from outside, that does not pass them on."""
    if type(fn) is partial and not fn.__dict__:
        return partial(receiver(fn.func), *fn.args, **fn.keywords)
    if type(fn) is MethodType:
        return MethodType(receiver(fn.__func__), fn.__self__)
    if not isinstance(fn, type) and hasattr(type(fn).__call__, "__wrapped__"):
        return receiver(MethodType(type(fn).__call__, fn))
    found: Callable[..., Any] = inspect.unwrap(fn, stop=_names_its_parameters)
    return found


def _names_its_parameters(fn: Callable[..., Any]) -> bool:
    try:
        parameters = signature(fn, follow_wrapped=False).parameters.values()
    except ValueError:
        return False
    return all(each.kind is not Parameter.VAR_POSITIONAL for each in parameters)


def _parameters(fn: Callable[..., Any]) -> list[Parameter]:
    return _own_parameters(receiver(fn))


def _own_parameters(fn: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(signature(fn, follow_wrapped=False).parameters.values())
    except ValueError:  # a builtin with no readable signature
        return []


def _required(parameters: list[Parameter]) -> list[Parameter]:
    return [each for each in parameters if each.kind in _POSITIONAL and each.default is each.empty]
