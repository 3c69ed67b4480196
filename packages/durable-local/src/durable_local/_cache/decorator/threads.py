"""The threads on which awaited calls of cached functions wait for their results.

A loop's own executor would not do. Its threads are joined as the loop closes and as the program
exits, so Ctrl-C would wait for the worker to finish.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_MAX_THREADS = min(32, (os.cpu_count() or 1) + 4)
"""Each miss has a worker process to itself, so this limits those too."""


class CallThreads:
    """A pool of daemon threads, each of which ends once no call is waiting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._thread_count = 0

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        with self._lock:
            if self._thread_count < _MAX_THREADS:
                threading.Thread(target=self._serve, name="durable-cache", daemon=True).start()
                self._thread_count += 1
            self._waiting.append((call, outcome))
        return outcome

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread_count -= 1
                    return
                call, outcome = self._waiting.popleft()
            if not outcome.set_running_or_notify_cancel():
                continue
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)
