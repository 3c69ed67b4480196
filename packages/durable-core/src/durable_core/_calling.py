"""How user callables are called: optional trailing arguments, and coroutines."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def takes_extra(fn: Callable[..., Any], given: int, *, if_optional: bool = False) -> bool:
    """Whether `fn` requires (or, with `if_optional`, accepts) more than `given` arguments."""
    # The usual kinds are answered here: inspect.signature takes longer than the rest of a step.
    if type(fn) is partial and not fn.keywords and not fn.__dict__:
        return takes_extra(fn.func, given + len(fn.args), if_optional=if_optional)
    if type(fn) is MethodType:
        return takes_extra(fn.__func__, given + 1, if_optional=if_optional)
    if type(fn) is FunctionType and not fn.__dict__ and not if_optional:
        return fn.__code__.co_argcount - len(fn.__defaults__ or ()) > given
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # a builtin with no readable signature
        return False
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    if if_optional:
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        return variadic or len(positional) > given
    return sum(each.default is each.empty for each in positional) > given


def bind(fn: Callable[..., Any], *given: Any, extra: Any) -> Callable[[], Any]:
    """Bind the arguments, with `extra` as the last one if `fn` requires it."""
    return partial(fn, *given, extra) if takes_extra(fn, len(given)) else partial(fn, *given)


def require_callable(fn: object, what: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{what} takes a function, but got a {type(fn).__name__}. "
            "Pass the function itself, or wrap the call in a lambda."
        )


def run_to_end(awaitable: Awaitable[Any]) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait() -> Any:
        return await awaitable

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook or an async test already has a loop on this thread, and loops do not nest.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, asyncio.run, wait()).result()
    return asyncio.run(wait())
