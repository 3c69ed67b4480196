"""Where another package may take over, without core importing it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from durable_core._engine.bridge import Bridge


class Extensions:
    claim_input: Callable[[str], Callable[[str, Any], Any] | None] | None = None
    """Given an execution's input, it may return a handler to run in place of the user's."""

    async_bridge: Bridge | None = None
    """What makes async handlers possible."""

    is_serving: ContextVar[bool] = ContextVar("is_serving", default=False)
    """Whether the caller runs inside a handler, and not while its module is imported."""
