"""For a context of one's own that offers `continue_as_new`. Few handlers need to import this."""

from durable_core._operations.continuing import ask_to_continue

__all__ = ["ask_to_continue"]
