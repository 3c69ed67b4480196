"""The functions that take an exception from a worker to its parent, with class and traceback."""

from durable_parallel._wire.exceptions import receive_error, send_error

__all__ = ["receive_error", "send_error"]
