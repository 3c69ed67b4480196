"""A result that lies in a blob store is fetched when it is first read, and then kept."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

D = TypeVar("D", bound="Deferred")


class Deferred:
    """A base for a frozen dataclass, one of whose fields may be filled in late."""

    __slots__ = ("_deferred",)

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name != "_deferred" and (deferred := getattr(self, "_deferred", None)):
                field, load = deferred
                if name == field:
                    object.__setattr__(self, name, load())
                    with suppress(AttributeError):  # another thread has read it too
                        object.__delattr__(self, "_deferred")
            return object.__getattribute__(self, name)

    def __getstate__(self) -> object:
        load_now([self])
        return super().__getstate__()


def defer(holder: D, field: str, load: Callable[[], Any]) -> D:
    object.__delattr__(holder, field)
    object.__setattr__(holder, "_deferred", (field, load))
    return holder


def load_now(holders: Iterable[Deferred]) -> None:
    for holder in holders:
        if deferred := getattr(holder, "_deferred", None):
            getattr(holder, deferred[0])
