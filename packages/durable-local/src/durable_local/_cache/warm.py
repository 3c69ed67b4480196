"""Keeps a function from warm workers whose memory has gone stale.

A worker process serves one function, and stays warm between calls. It may hold a file's content or
a server's reply from an earlier call. So we remember what the workers of each function may hold.
When any of it has changed, the function gets a new *purpose*, which no warm worker has.
"""

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from durable_local._cache.dependencies import AGE, NETWORK, States, kind_of

if TYPE_CHECKING:
    from durable_local._cache.validity import Validator


class WarmWorkers:
    """The worker processes that serve one function."""

    def __init__(self, function_name: str) -> None:
        self._function_name = function_name
        self._held: States = {}
        self._generation = 0

    @property
    def current_purpose(self) -> str:
        return f"{self._function_name} {self._generation}"

    def purpose(self, validator: "Validator", max_age: float | None) -> str:
        """Return the purpose of the workers that are fit to use now."""
        if self._holds_old_reply(max_age) or validator.check(self._held).change is not None:
            self.replace()
        return self.current_purpose

    def note_held(self, all_states: Iterable[States]) -> None:
        for states in all_states:
            for key, state in states.items():
                self._held.setdefault(key, state)  # The oldest state is the one that goes stale.

    def replace(self) -> None:
        self._held = {}
        self._generation += 1

    def _holds_old_reply(self, max_age: float | None) -> bool:
        if max_age is None:
            return any(kind_of(key) == NETWORK for key in self._held)
        times = [state for key, state in self._held.items() if kind_of(key) in (AGE, NETWORK)]
        return any(time.time() - float(state) > max_age for state in times)


_by_function: dict[str, WarmWorkers] = {}
os.register_at_fork(after_in_child=_by_function.clear)


def warm_workers_of(function_name: str) -> WarmWorkers:
    return _by_function.setdefault(function_name, WarmWorkers(function_name))
