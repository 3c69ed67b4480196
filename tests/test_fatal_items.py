"""When one item ends the run with a fatal error, a retry repeats none of the others."""

import asyncio
import os
import signal
import threading
import time
from collections import Counter
from functools import partial

import pytest

import durable_parallel as dp
from durable_local import LocalRunner
from durable_parallel._branches.spans import Sizer
from durable_runtime import durable
from support.cluster import local_cluster

COUNT = 12
BAD_ITEM = 4
WORKERS = pytest.mark.parametrize("workers", [dp.Threads(2), dp.Processes(2)], ids=repr)


def wait_for_file(path):
    deadline = time.monotonic() + 30
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def note(folder, item):
    with (folder / "sent").open("a") as file:
        file.write(f"{item}\n")
    return item


def send(folder, flaw, item):
    if item == BAD_ITEM and not (folder / "fixed").exists():
        return "x" * 2_000_000 if flaw == "large" else {}.keys()
    return note(folder, item)


def send_beside_bad_item(folder, item):
    """Item 0 has had its effect, and is still running, when item 1 returns a bad result."""
    if (folder / "fixed").exists() or item > 1:
        return note(folder, item)
    if item == 1:
        wait_for_file(folder / "sent")
        (folder / "failed").touch()
        return {}.keys()
    note(folder, item)
    wait_for_file(folder / "failed")
    time.sleep(0.1)  # Nothing tells an item that the batch has heard of the error.
    return item


def check_retry_repeats_nothing(folder, run_map):
    check_handler(folder, durable(lambda event, ctx: run_map(ctx).results()))


def check_handler(folder, handler):
    run = LocalRunner(handler).run()
    assert run.status == "FAILED"
    assert "SerializationError" in run.tree()
    (folder / "fixed").touch()
    assert run.retry().result == list(range(COUNT)), run.tree()
    assert sorted(map(int, (folder / "sent").read_text().split())) == list(range(COUNT))


@pytest.fixture(autouse=True)
def spans_of_six(monkeypatch):
    monkeypatch.setattr(Sizer, "next_size", lambda *_: 6)


@WORKERS
@pytest.mark.parametrize("batch_size", [6, "auto"])
@pytest.mark.parametrize("flaw", ["large", "unstorable"])
def test_the_finished_items_of_a_chunk_are_stored(tmp_path, workers, batch_size, flaw):
    function = partial(send, tmp_path, flaw)
    options = {"workers": workers, "batch_size": batch_size}
    check_retry_repeats_nothing(
        tmp_path, lambda ctx: dp.map_steps(ctx, function, range(COUNT), **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize("processes", [False, True])
def test_the_finished_items_of_a_chunk_on_dask_are_stored(tmp_path, processes):
    function = partial(send, tmp_path, "unstorable")
    with local_cluster(workers=1, threads=2, processes=processes) as client:
        options = {"workers": dp.Dask(client), "batch_size": 6}
        check_retry_repeats_nothing(
            tmp_path, lambda ctx: dp.map_steps(ctx, function, range(COUNT), **options)
        )


@WORKERS
def test_a_running_item_is_stored(tmp_path, workers):
    function = partial(send_beside_bad_item, tmp_path)
    check_retry_repeats_nothing(
        tmp_path, lambda ctx: dp.map_steps(ctx, function, range(COUNT), workers=workers)
    )


@WORKERS
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_running_step_of_another_branch_is_stored(tmp_path, workers, is_nested):
    def branch(ctx, item):
        function = partial(send_beside_bad_item, tmp_path)
        if is_nested:
            return dp.map_steps(ctx, function, [item]).results()[0]
        return ctx.step(partial(function, item))

    check_retry_repeats_nothing(
        tmp_path, lambda ctx: dp.map(ctx, branch, range(COUNT), workers=workers)
    )


@pytest.mark.parametrize("has_branches", [False, True])
def test_a_running_async_item_is_stored(tmp_path, has_branches):
    async def send_async(item):
        return await asyncio.to_thread(send_beside_bad_item, tmp_path, item)

    async def branch(ctx, item):
        return await ctx.step(partial(send_async, item))

    @durable
    async def handler(event, ctx):
        run_map, function = (dp.map, branch) if has_branches else (dp.map_steps, send_async)
        return (await run_map(ctx, function, range(COUNT), max_concurrency=2)).results()

    check_handler(tmp_path, handler)


@pytest.mark.parametrize("batch_size", [1, 6, "auto"])
def test_an_item_that_cannot_be_sent_spares_the_running_ones(tmp_path, batch_size):
    def run_map(ctx):
        items = [[index] for index in range(COUNT)]
        if not (tmp_path / "fixed").exists():
            items[7].append(threading.Lock())
        return dp.map_steps(
            ctx,
            lambda item: note(tmp_path, item[0]),
            items,
            item_key=lambda item: item[0],
            workers=dp.Processes(2),
            batch_size=batch_size,
        )

    check_retry_repeats_nothing(tmp_path, run_map)


def test_an_item_that_kills_its_worker_fails_alone_in_a_fixed_chunk(tmp_path):
    def send_or_die(item):
        if item == BAD_ITEM:
            os.kill(os.getpid(), signal.SIGKILL)
        return note(tmp_path, item)

    @durable
    def handler(event, ctx):
        options = {"batch_size": 6, "completion": dp.Completion.all_completed()}
        batch = dp.map_steps(ctx, send_or_die, range(6), workers=dp.Processes(1), **options)
        return batch.results(skip_failed=True)

    assert LocalRunner(handler).run().result == [0, 1, 2, 3, 5]
    runs = Counter((tmp_path / "sent").read_text().split())
    assert runs == {"0": 2, "1": 2, "2": 2, "3": 2, "5": 1}
