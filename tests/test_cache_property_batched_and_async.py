"""The programs and edits of test_cache_property.py, with functions that are batched or async."""

from functools import partial

import pytest

import durable_parallel as dp
from durable_local import cached_map
from support.calling_styles import in_async_batches, in_batches, on_the_loop
from test_cache_property import (  # noqa: F401 (some are fixtures)
    CAN_WATCH,
    check_edits,
    imported_afresh,
    project,
    random,
    seeds,
    shown,
)


def check(project, random, wrapper, workers, must_reuse, inputs=None):  # noqa: F811
    def run():
        # The size differs from call to call, which must recompute nothing.
        batched = None if wrapper is on_the_loop else random.randint(1, 4)
        with imported_afresh(project) as work:
            fn = partial(wrapper, work)
            results = cached_map(fn, project.items, workers=workers, batched=batched, inputs=inputs)
        return [(shown(answer), computed_at) for answer, computed_at in results]

    check_edits(project, random, run, must_reuse, rounds=1)


@pytest.mark.slow
@seeds(2)
@pytest.mark.parametrize("wrapper", [in_batches, on_the_loop])
def test_on_watched_processes(project, random, wrapper):  # noqa: F811
    check(project, random, wrapper, dp.Processes(random.choice([1, 2])), must_reuse=CAN_WATCH)


@pytest.mark.slow
@seeds(4)
@pytest.mark.parametrize("wrapper", [in_batches, on_the_loop, in_async_batches])
def test_in_this_process(project, random, wrapper, seed):  # noqa: F811
    inputs = random.choice([None, ["data"]])
    if inputs and project.output == "Polars":  # Nobody sees native code write there.
        project.output = "renamed into place"
        project.save()
    workers = dp.Threads(2) if wrapper is in_batches else None
    must_reuse = bool(inputs) or project.only_computes
    if wrapper is not in_batches and project.output != "none":
        # An async item depends on all that the others do meanwhile, which may be half of a write.
        # So those that write files must be reused only if they do not overlap.
        if seed % 2:
            workers = dp.Threads(1)
        else:
            must_reuse = False
    check(project, random, wrapper, workers, must_reuse, inputs)
