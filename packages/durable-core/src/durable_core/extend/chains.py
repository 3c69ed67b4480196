"""What another kind of context needs to offer `continue_as_new`. It is imported only on use."""

from durable_core._operations.continuing import ask_to_continue

__all__ = ["ask_to_continue"]
