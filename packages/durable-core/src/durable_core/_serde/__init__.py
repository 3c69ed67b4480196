"""Serdes turn values into the text that a checkpoint stores, and back."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Serde(Protocol[T]):
    """Turns a value into text for the history, and that text back into a value.

    Any object with these two methods is a serde, as the `json` module is. If either raises for an
    operation's result, the execution fails with `SerializationError`.
    """

    def dumps(self, value: T, /) -> str:
        """Return the text to store.

        Args:
            value: The result or the payload of an operation.
        """

    def loads(self, text: str, /) -> T:
        """Return the value that a text stands for.

        Args:
            text: What `dumps` returned, perhaps in an earlier invocation or another process.
        """


class _Text:
    """The serde that leaves text as it is."""

    def dumps(self, value: str) -> str:
        return value

    def loads(self, text: str) -> str:
        return text


TEXT: Serde[str] = _Text()
