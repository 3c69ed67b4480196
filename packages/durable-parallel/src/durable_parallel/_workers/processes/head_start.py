"""Starts a job's first workers while its runner is still being imported, on a guess.

A worker takes about as long to start as the runner does, so the two should overlap. The guess is
that a handler which names `Processes` will soon run a map on all the cores. The pool checks it when
the first map begins, and kills workers that differ from those which that map would have started.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any


@contextmanager
def head_start(handler: Callable[..., Any]) -> Iterator[None]:
    """Start workers if `handler` seems to need them. Those still unused end with the block."""
    code = getattr(getattr(handler, "__wrapped__", handler), "__code__", None)
    if not isinstance(code, CodeType) or "Processes" not in code.co_names:
        yield
        return

    # This import is late, since a job without processes does not need the pool.
    from durable_parallel._workers.processes.pool import pool

    try:
        pool.start_on_a_guess()
        yield
    finally:
        pool.settle_guess(None)
