"""How many workers a batch with no given count should have.

A worker idles while its step is being stored. Spare workers use that time.
"""

import math
from collections.abc import Sequence

from durable_parallel._workers.machine import free_memory, peak_memory

_ADD_ABOVE = 0.1  # the share of their time that workers spend on waiting
_DROP_BELOW = 0.05
_EVIDENCE_WAITED = 0.1  # seconds
_EVIDENCE_TOTAL = 2.0
_MEMORY_MARGIN = 4  # times the largest worker, for each one that is added


class Spares:
    def __init__(self, cores: int) -> None:
        self.wanted = self._cores = cores
        self._total = self._waited = 0.0

    def note_task(self, seconds: float, seconds_storing: float) -> bool:
        """Returns whether there is enough to `judge` by."""
        self._total += seconds
        self._waited += seconds_storing
        return self._waited >= _EVIDENCE_WAITED or self._total >= _EVIDENCE_TOTAL

    def judge(self, workers: Sequence[int]) -> None:
        """`workers` are the process ids of those at work."""
        share = self._waited / self._total
        self._total = self._waited = 0.0
        if share < _DROP_BELOW:
            self.wanted = self._cores
        elif share > _ADD_ABOVE and len(workers) >= self.wanted:
            more = min(math.ceil(self.wanted * share), 2 * self._cores - self.wanted)
            if more:
                self.wanted += min(more, _room_for(workers))


def _room_for(workers: Sequence[int]) -> int:
    largest = max(peak_memory(pid) or 0 for pid in workers)
    if not largest:
        return 0
    return max(0, free_memory(workers) // (_MEMORY_MARGIN * largest))
