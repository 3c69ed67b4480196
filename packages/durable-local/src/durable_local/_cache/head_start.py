"""Starts a program's first workers while it is still importing the rest of the cache.

That import and a worker's start take about as long as each other. So this module imports little.
"""

import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from durable_local._cache.options import CacheOptions
from durable_local._cache.running import is_async
from durable_local._cache.table import Table
from durable_local._cache.warm import warm_workers_of
from durable_local._cache.watch.launch import launcher_for
from durable_local._changes.names import name_of
from durable_parallel import Processes
from durable_parallel.extend.batches import warm_up


def give_head_start(
    fn: Callable[[Any], Any], items: Iterable[Any], options: CacheOptions
) -> Table | None:
    """Start a map's workers if its function is new. Return the table if that had to be opened."""
    # Once this is loaded there is no import left to wait for, and we may be inside a cached item.
    if "durable_local._cache.attempt" in sys.modules:
        return None
    # A refresh replaces the warm workers, and an async function usually needs none.
    if not isinstance(options.workers, Processes) or options.refresh or is_async(fn):
        return None
    if not isinstance(items, list | tuple | range) or not items:
        return None

    # A store that is still to be made can wait until the workers are starting.
    table = Table(options.store) if os.path.exists(options.store) else None
    name = name_of(fn)
    if table is None or table.last_version(name) is None:
        task_count = math.ceil(len(items) / (options.batched or 1))
        purpose = warm_workers_of(name).current_purpose
        warm_up(options.workers, task_count, purpose, launcher_for(name))
    return table
