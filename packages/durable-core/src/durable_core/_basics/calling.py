"""How users' functions are called: some take an optional last argument."""

import inspect
from collections.abc import Callable
from contextlib import suppress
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
    return len(_required(_parameters(fn))) > given


def accepts_argument(fn: Callable[..., Any]) -> bool:
    """Whether `fn` can be given an argument, though it may not require one."""
    return any(each.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL) for each in _parameters(fn))


def takes_info(fn: Callable[..., Any], given: int) -> bool:
    """Whether a step's function wants a `StepInfo` after its `given` arguments."""
    if not takes_extra(fn, given):
        return False
    if not given:
        return True
    with suppress(ValueError):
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


def _parameters(fn: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # a builtin with no readable signature
        return []


def _own_parameters(fn: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(fn, follow_wrapped=False).parameters.values())


def _required(parameters: list[Parameter]) -> list[Parameter]:
    return [each for each in parameters if each.kind in _POSITIONAL and each.default is each.empty]
