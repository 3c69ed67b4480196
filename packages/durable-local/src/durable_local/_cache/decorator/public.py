"""The `cached` decorator. Importing this module loads nothing else of the cache."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from durable_local._cache.mapping import Options, require_parallel

if TYPE_CHECKING:
    from collections.abc import Coroutine

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
Instance = TypeVar("Instance")
Result = TypeVar("Result")


class Cached(Protocol[P, Result]):
    """A cached function, as a type checker sees it."""

    __name__: str
    __qualname__: str

    @property
    def __wrapped__(self) -> Callable[P, Result]: ...

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...

    @overload
    def map(
        self: "Cached[..., Coroutine[Any, Any, T]]",
        items: Iterable[Any],
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def map(self, items: Iterable[Any], **options: Unpack[Options]) -> list[Result]: ...

    # A type checker does not tell us of `classmethod` and `staticmethod`. So the parameters are
    # checked only where an instance fits the first one.
    @overload
    def __get__(self, instance: None, owner: type, /) -> "Cached[..., Result]": ...
    @overload
    def __get__(
        self: "Cached[Concatenate[Instance, Q], T]", instance: Instance, owner: type, /
    ) -> "Cached[Q, T]": ...
    @overload
    def __get__(self, instance: object, owner: type, /) -> "Cached[..., Result]": ...


class Decorator(Protocol):
    """What `cached(**options)` returns, as a type checker sees it."""

    def __call__(self, fn: Callable[P, T], /) -> Cached[P, T]: ...


@overload
def cached(fn: Callable[P, T], /, **options: Unpack[Options]) -> Cached[P, T]: ...
@overload
def cached(**options: Unpack[Options]) -> Decorator: ...
def cached(fn: Any = None, /, **options: Unpack[Options]) -> Any:
    """Make each call of a function run in a worker, or come from the cache.

    Write `@cached`, or give options as in `@cached(max_age=3600)`. A stored result is reused only
    if everything that it was seen to depend on is unchanged: the arguments, the code, its data,
    and the files and environment variables that it used. `fn.map(items)` is
    `cached_map(fn, items)`, and shares its results with the calls `fn(item)`.

    Args:
        fn: A function or a method, which may be `async def`. What it changes in its arguments
            stays in the worker.
        **options: Any keywords of `cached_map`. They also hold for maps of the function, unless
            the map gives others.

    Returns:
        The cached function or, if only options are given, a decorator that makes one.

    Raises:
        TypeError: `fn` is not a function, or is a generator function, or an option is unknown.
        ValueError: An option has a bad value.
        RunnerError: durable-parallel is not installed.
    """
    require_parallel("cached")
    from durable_local._cache.decorator.wrapper import check_options, decorate

    given = check_options(options)
    if fn is None:
        return partial(decorate, given_options=given)
    return decorate(fn, given)
