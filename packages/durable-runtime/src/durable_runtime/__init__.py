"""The `@durable` decorator, which makes a workflow a Lambda handler."""

from durable_runtime._handler import DurableHandler, durable

__all__ = ["DurableHandler", "durable"]
