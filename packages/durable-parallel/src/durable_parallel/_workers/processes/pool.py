"""The worker processes of this interpreter, started on first use and then kept warm.

    batch --reserve--> [queue] --> a permit --borrow--> an idle process, or a new one
      '--take_back, retire or discard; free_permit--> the next batch in the queue is woken

Batches that run side by side share the processes. A batch first reserves a permit, then borrows a
process for it, and gives both back together. What must stay true:

- No more permits are taken than there are cores, or than the widest open batch asks for.
- Permits go to the batches that wait in turn, so that none starves.
- Every process is in `_all` until it has been killed and closed, so that none outlives us.
- A process that was started on a guess is not idle until a batch has confirmed the guess.
- A launcher's group of workers makes room only among its own, and only a few groups stay warm.
"""

import atexit
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from durable_parallel._values.launcher import Launcher
from durable_parallel._workers.machine import free_memory, peak_memory, usable_cores
from durable_parallel._workers.processes.process import Launch, Process, inheritance, plan_launch

# Spares are added and dropped by the share of their time that workers spend waiting for storage.
_ADD_ABOVE = 0.1
_DROP_BELOW = 0.05
# That share is judged once workers have waited, or have run, for this many seconds.
_EVIDENCE_WAITED = 0.1
_EVIDENCE_TOTAL = 2.0
_MAX_WORKERS_PER_CORE = 4
# With this many workers for each core that are not waiting, another would only queue for a core.
_ENOUGH_BUSY_PER_CORE = 1.4
# Each spare needs this many times the largest worker's memory to be free.
_MEMORY_MARGIN = 4


class Spares:
    """Decides how many workers a batch with no given count should have.

    A worker idles while its step is being stored. Spare workers, beyond one for each core, use that
    time.
    """

    def __init__(self, cores: int) -> None:
        self.wanted = cores
        self._cores = cores
        self._total = 0.0
        self._waited = 0.0

    def note_task(self, seconds: float, seconds_storing: float) -> bool:
        """Note a task's times, and return whether there is now enough evidence to `judge` by."""
        self._total += seconds
        self._waited += seconds_storing
        return self._waited >= _EVIDENCE_WAITED or self._total >= _EVIDENCE_TOTAL

    def judge(self, workers: Sequence[int]) -> None:
        """Set `wanted` from the evidence so far. `workers` are the ids of the batch's processes."""
        share = self._waited / self._total
        self._total = 0.0
        self._waited = 0.0
        if share < _DROP_BELOW:
            self.wanted = self._cores
        elif share > _ADD_ABOVE and len(workers) >= self.wanted:
            more = min(
                math.ceil(self.wanted * share), _MAX_WORKERS_PER_CORE * self._cores - self.wanted
            )
            if more and len(workers) * (1 - share) < _ENOUGH_BUSY_PER_CORE * self._cores:
                self.wanted += min(more, _room_for(workers))


def _room_for(workers: Sequence[int]) -> int:
    """Return how many more workers like these would safely fit in memory."""
    largest = max(peak_memory(pid) or 0 for pid in workers)
    if not largest:
        return 0
    return max(0, free_memory(workers) // (_MEMORY_MARGIN * largest))


EXIT_SECONDS = 5.0  # A worker gets this long to run its exit hooks.
MAX_WARM_GROUPS = 4
MAX_GUESSED_WORKERS = 4


@dataclass(eq=False, repr=False)
class Borrower:
    """A batch that shares the pool, and the most processes that it may use at once."""

    limit: int
    wake: Callable[[], None]
    """Called, on any thread, when it may be this batch's turn for a permit."""


class Pool:
    """Lends worker processes to batches, and keeps the idle ones warm."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: set[Process] = set()
        self._idle: list[Process] = []
        self._leaving: set[Process] = set()
        self._borrowers: set[Borrower] = set()
        self._queue: deque[Borrower] = deque()
        self._permits_taken = 0
        self._guessed: list[Process] = []
        self._guessed_inheritance: object = None

    def reserve(self, borrower: Borrower) -> bool:
        """Take a permit and return True, or else join the queue and return False."""
        with self._lock:
            self._borrowers.add(borrower)
            if borrower not in self._queue:
                self._queue.append(borrower)
            if self._queue[0] is not borrower or self._permits_taken >= self._limit():
                return False
            self._queue.popleft()
            self._permits_taken += 1
            self._wake_next()
            return True

    def stop_waiting(self, borrower: Borrower) -> None:
        with self._lock:
            if borrower in self._queue:
                self._queue.remove(borrower)
                self._wake_next()

    def leave(self, borrower: Borrower) -> None:
        """Forget a batch that has ended."""
        self.stop_waiting(borrower)
        with self._lock:
            self._borrowers.discard(borrower)

    def has_others_waiting(self, borrower: Borrower) -> bool:
        if not self._queue:  # This is asked after every item, so we avoid the lock if we can.
            return False
        with self._lock:
            return any(waiting is not borrower for waiting in self._queue)

    def borrow(self, launch: Launch, max_items: float) -> Process:
        """Return a matching idle process, or start a new one. The caller must hold a permit."""
        with self._lock:
            for process in reversed(self._idle.copy()):
                if process.launch.code_version != launch.code_version or not process.is_alive():
                    self._idle.remove(process)
                    self._retire(process)
                elif process.launch == launch and process.items_run < max_items:
                    self._idle.remove(process)
                    return process
            self._make_room(launch)
            process = Process(launch)
            self._all.add(process)
            return process

    def warm_up(self, workers: int, tasks: int, purpose: str, launcher: Launcher | None) -> None:
        """Start the processes that a batch is about to ask for, if the pool has none yet."""
        if self._all and not self._guessed:
            return
        launch = plan_launch(workers, purpose, launcher, is_early=True)
        kept_count = self.settle_guess(launch)
        with self._lock:
            if len(self._all) == kept_count:
                wanted_count = min(workers, tasks, usable_cores())
                self._start(launch, wanted_count - kept_count, self._idle)

    def start_on_a_guess(self) -> None:
        """If there is no process yet, start a few as a batch on all the cores would."""
        with self._lock:
            if not self._all:
                cores = usable_cores()
                self._guessed_inheritance = inheritance()
                launch = plan_launch(cores, "", is_early=True)
                self._start(launch, min(cores, MAX_GUESSED_WORKERS), self._guessed)

    def settle_guess(self, launch: Launch | None) -> int:
        """Keep the guessed processes if `launch` would start the same now, and else kill them.

        Return how many were kept.
        """
        with self._lock:
            guessed = self._guessed
            self._guessed = []
            is_same_launch = bool(guessed) and guessed[0].launch == launch
            if is_same_launch and self._guessed_inheritance == inheritance():
                self._idle += guessed
                return len(guessed)
        for process in guessed:
            self.discard(process)
        return 0

    def free_permit(self) -> None:
        with self._lock:
            self._permits_taken -= 1
            self._wake_next()

    def take_back(self, process: Process) -> None:
        with self._lock:
            self._idle.append(process)

    def retire(self, process: Process) -> None:
        """Ask a process to exit cleanly, and do not wait for that."""
        with self._lock:
            self._retire(process)

    def discard(self, process: Process, patience: float = 0) -> None:
        """Kill a process, unless it exits within `patience` seconds, and forget it."""
        if patience > 0:
            process.await_exit(patience)
        process.kill()
        with self._lock:
            self._all.discard(process)
            self._leaving.discard(process)
            process.close()

    def shut_down(self) -> None:
        """End all workers. Idle ones get time to run their exit hooks, and busy ones are killed."""
        with self._lock:
            self._leaving.update(self._idle)
            self._idle.clear()
            leaving = set(self._leaving)
            busy = self._all - self._leaving
        for process in leaving:
            process.ask_to_exit()
        for process in busy:
            process.kill()
        give_up = time.monotonic() + EXIT_SECONDS
        for process in leaving:
            self.discard(process, give_up - time.monotonic())

    def forget(self) -> None:
        """Drop all workers in a forked child, whose copies of their pipes would keep them alive."""
        for process in self._all:
            process.close()
        Pool.__init__(self)

    def _start(self, launch: Launch, count: int, started: list[Process]) -> None:
        """Start processes ahead of their use, and add them to `started`."""
        with suppress(OSError):  # `borrow` will meet the same error, and report it.
            for _ in range(count):
                process = Process(launch)
                self._all.add(process)
                started.append(process)

    def _make_room(self, launch: Launch) -> None:
        """Retire the idle processes that a new one replaces."""
        staying = self._all - self._leaving
        group_size = sum(process.launch.group == launch.group for process in staying)
        idle_in_group = [process for process in self._idle if process.launch.group == launch.group]
        replaced = set()
        if group_size >= self._limit():
            replaced.update(idle_in_group[:1])

        if launch.group is not None:
            # A group that has a new purpose never returns to an earlier one.
            replaced.update(old for old in idle_in_group if old.launch.purpose != launch.purpose)
            newest_first = [launch.group] + [idle.launch.group for idle in reversed(self._idle)]
            groups = [group for group in dict.fromkeys(newest_first) if group is not None]
            oldest = groups[MAX_WARM_GROUPS:]
            replaced.update(idle for idle in self._idle if idle.launch.group in oldest)

        for process in replaced:
            self._idle.remove(process)
            self._retire(process)

    def _limit(self) -> int:
        return max((borrower.limit for borrower in self._borrowers), default=1)

    def _wake_next(self) -> None:
        if self._queue and self._permits_taken < self._limit():
            self._queue[0].wake()

    def _retire(self, process: Process) -> None:
        self._leaving.add(process)
        process.ask_to_exit()
        threading.Thread(
            target=self.discard, args=(process, EXIT_SECONDS), name="durable-exit", daemon=True
        ).start()


pool = Pool()
atexit.register(pool.shut_down)
os.register_at_fork(after_in_child=pool.forget)
