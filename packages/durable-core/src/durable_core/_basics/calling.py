"""How users' functions are called: some take an optional last argument."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def takes_extra(fn: Callable[..., Any], count: int) -> bool:
    """Return whether `fn` requires more than `count` positional arguments."""
    # The usual kinds are answered here: inspect.signature takes longer than the rest of a step.
    if type(fn) is partial and not fn.keywords and not fn.__dict__:
        return takes_extra(fn.func, count + len(fn.args))
    if type(fn) is MethodType:
        return takes_extra(fn.__func__, count + 1)
    if type(fn) is FunctionType and not fn.__dict__:
        return fn.__code__.co_argcount - len(fn.__defaults__ or ()) > count
    if len(_required(_parameters(fn))) > count:
        return True
    return len(_required(_own_parameters(fn))) > count


def accepts_argument(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` can be given an argument, though it may not require one."""
    return any(
        parameter.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL) for parameter in _parameters(fn)
    )


def takes_info(fn: Callable[..., Any], count: int) -> bool:
    """Return whether a step's function wants a `StepInfo` after its first `count` arguments."""
    if not takes_extra(fn, count):
        return False
    if not count:
        return True
    if len(_required(_own_parameters(fn))) > count:
        return True
    # Behind a decorator's *args, a further parameter may be one that the decorator fills in.
    extra = _required(_parameters(fn))[count]
    return extra.name == "info" or "StepInfo" in str(extra.annotation)


def bind(fn: Callable[..., Any], *arguments: Any, extra: Any) -> Callable[[], Any]:
    """Bind the arguments, with `extra` as the last one if `fn` requires it."""
    if takes_extra(fn, len(arguments)):
        return partial(fn, *arguments, extra)
    return partial(fn, *arguments)


def require_callable(fn: object, what: str) -> None:
    """Raise `TypeError` unless `fn` is callable. `what` names the operation in the message."""
    if not callable(fn):
        raise TypeError(
            f"{what} takes a function, but got a {type(fn).__name__}. "
            "Pass the function itself, or wrap the call in a lambda."
        )


def signature(fn: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Return a function's signature, even if its annotations name things that are not imported."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Annotations are evaluated here, and may name what only a type checker imports.
        lenient = Format.FORWARDREF
        return inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=lenient)
    return inspect.signature(fn, follow_wrapped=follow_wrapped)


def receiver(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that really takes `fn`'s arguments.

    Decorators whose wrappers only pass `*args` on are looked through, from the outside in.
    """
    if type(fn) is partial and not fn.__dict__:
        return partial(receiver(fn.func), *fn.args, **fn.keywords)
    if type(fn) is MethodType:
        return MethodType(receiver(fn.__func__), fn.__self__)
    if not isinstance(fn, type) and hasattr(type(fn).__call__, "__wrapped__"):
        return receiver(MethodType(type(fn).__call__, fn))
    unwrapped: Callable[..., Any] = inspect.unwrap(fn, stop=_names_its_parameters)
    return unwrapped


def _names_its_parameters(fn: Callable[..., Any]) -> bool:
    try:
        parameters = signature(fn, follow_wrapped=False).parameters.values()
    except ValueError:
        return False
    return all(parameter.kind is not Parameter.VAR_POSITIONAL for parameter in parameters)


def _parameters(fn: Callable[..., Any]) -> list[Parameter]:
    """Return the parameters of the function behind any decorators that pass `*args` on."""
    return _own_parameters(receiver(fn))


def _own_parameters(fn: Callable[..., Any]) -> list[Parameter]:
    """Return the parameters of `fn` itself, even if it only wraps another function."""
    try:
        return list(signature(fn, follow_wrapped=False).parameters.values())
    except ValueError:  # Some builtins have no readable signature.
        return []


def _required(parameters: list[Parameter]) -> list[Parameter]:
    return [
        parameter
        for parameter in parameters
        if parameter.kind in _POSITIONAL and parameter.default is parameter.empty
    ]
