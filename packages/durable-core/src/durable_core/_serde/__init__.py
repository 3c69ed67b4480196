"""Serdes turn values into the text that a checkpoint stores, and back."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Serde(Protocol[T]):
    def dumps(self, value: T, /) -> str: ...

    def loads(self, text: str, /) -> T: ...


class _Text:
    def dumps(self, value: str) -> str:
        return value

    def loads(self, text: str) -> str:
        return text


TEXT: Serde[str] = _Text()
