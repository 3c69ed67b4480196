"""Cached functions that take a batch of items, or are async, or both."""

import asyncio
import random
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import durable_parallel as dp
from durable_core import Retry, StepTimeoutError
from durable_local import cached_imap, cached_map
from durable_local._cache.call_state import samples_given
from support import PATIENCE
from support.processes import python

ON_BOTH = pytest.mark.parametrize("workers", [dp.Threads(2), dp.Processes(2)], ids=repr)
ONE_THREAD = dp.Threads(1)
AT_ONCE = Retry(max_attempts=2, initial_delay=0.01)
SEEN = []
"""What items on threads have done. Calls `ignore` it."""


@pytest.fixture(autouse=True)
def nothing_seen(in_an_empty_folder):
    SEEN.clear()


def with_its_batch(items):
    return [(item, list(items)) for item in items]


@ON_BOTH
@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_batches_are_full_and_hold_only_missing_items(workers, timeout):
    run = partial(cached_map, with_its_batch, workers=workers, timeout=timeout)
    run([1, 3], batched=2)
    results = run(range(9), batched=3)
    assert [item for item, _ in results] == list(range(9))
    assert {tuple(batch) for _, batch in results} == {(1, 3), (0, 2, 4), (5, 6, 7), (8,)}


def test_many_quick_batches_are_all_full():
    results = cached_map(with_its_batch, range(7000), batched=7)
    assert results == [(n, list(range(n - n % 7, n - n % 7 + 7))) for n in range(7000)]


def test_a_stream_shares_its_batched_results_with_a_map():
    streamed = list(cached_imap(with_its_batch, range(100), batched=10))
    assert {len(batch) for _, batch in streamed} == {10}
    assert cached_map(with_its_batch, range(100), batched=3) == streamed


@pytest.mark.parametrize("allow_stale", [False, True])
def test_batched_and_plain_calls_share_no_results(allow_stale):
    run = partial(cached_map, sorted, [(2, 1)], workers=dp.Threads(1), allow_stale=allow_stale)
    assert run() == [[1, 2]]
    assert run(batched=1) == [(2, 1)]
    assert run() == [[1, 2]]


def wide_rows(items):
    return np.outer(items, np.ones(10_000))


@pytest.mark.slow
def test_large_rows_of_an_array_are_stored_each_on_its_own():
    cached_map(wide_rows, [1, 2, 3], batched=3)
    rows = cached_map(wide_rows, [3, 1], batched=3)
    assert np.array_equal(rows, wide_rows([3, 1]))


@pytest.mark.parametrize(
    ("returned", "error", "words"),
    [
        ([1], ValueError, "given 2 and returned 1"),
        ("ab", TypeError, "returned str"),
        ({0: 1, 1: 2}, TypeError, "returned dict"),
        (None, TypeError, "returned NoneType"),
        (np.float64(1), TypeError, "returned float64"),
        (pd.DataFrame({"a": [1, 2], "b": [3, 4]}), TypeError, "returned DataFrame"),
    ],
)
def test_a_batch_must_return_one_result_for_each_item(returned, error, words):
    with pytest.raises(error, match=words):
        cached_map(lambda items: returned, [0, 1], batched=2, workers=dp.Threads(1))


def add_up_files(names):
    return [sum(int(Path(name).read_text()) for name in names)] * len(names)


@pytest.mark.slow
@ON_BOTH
def test_a_result_depends_on_all_that_its_batch_read(workers):
    Path("a").write_text("1")
    Path("b").write_text("2")
    assert cached_map(add_up_files, "ab", batched=2, workers=workers) == [3, 3]
    Path("b").write_text("5")
    assert cached_map(add_up_files, "a", batched=2, workers=workers) == [1]


def test_a_result_depends_on_the_inputs_of_its_whole_batch():
    run = partial(cached_map, with_its_batch, batched=2, inputs=lambda name: [name])
    run("ab")
    assert run("a") == [("a", ["a", "b"])]
    Path("b").touch()
    assert run("a") == [("a", ["a"])]


def refuse_three(items):
    SEEN.append(items)
    if 3 in items:
        raise KeyError("secret token")
    return items


def test_a_failed_batch_fails_all_of_its_items_and_no_others():
    run = partial(cached_map, refuse_three, range(6), workers=dp.Threads(1), ignore=["SEEN"])
    with pytest.raises(KeyError):
        run(batched=2)
    SEEN.clear()
    with pytest.raises(KeyError):
        run(batched=1)
    assert SEEN == [[2], [3]]


@pytest.mark.slow
def test_each_item_of_a_failed_batch_is_given_the_error():
    results = cached_map(refuse_three, range(6), batched=2, errors="return", ignore=["SEEN"])
    assert [type(result) for result in results] == [int, int, KeyError, KeyError, int, int]


def test_a_failed_batch_is_retried_together():
    delays = iter([0.05 * number for number in range(8)])

    def retry(error, attempt):
        return next(delays) if attempt == 1 else None

    with pytest.raises(KeyError):
        cached_map(
            refuse_three, range(8), batched=8, retry=retry, workers=ONE_THREAD, ignore="SEEN"
        )
    assert [sorted(batch) for batch in SEEN] == [list(range(8))] * 2


def test_max_failures_counts_the_items_of_a_batch():
    options = {"workers": ONE_THREAD, "ignore": "SEEN", "errors": "return"}
    with pytest.raises(KeyError):
        cached_map(refuse_three, range(20), batched=2, max_failures=1, **options)
    assert SEEN == [[0, 1], [2, 3]]


def start_times(items):
    return [time.monotonic()] * len(items)


async def start_time(_):
    return time.monotonic()


@pytest.mark.parametrize(
    ("fn", "count", "batched"), [(start_times, 30_000, 10_000), (start_time, 3, None)]
)
def test_one_call_of_the_function_is_one_turn_of_the_rate(fn, count, batched):
    # At a turn for each item, the batches would take fifty minutes.
    began = time.monotonic()
    times = cached_map(fn, range(count), batched=batched, rate=10, workers=dp.Threads(3))
    assert max(times) - began >= 0.2


def stall_on_zero(items):
    if 0 in items:
        threading.Event().wait(PATIENCE)
    return items


@pytest.mark.slow
def test_a_timeout_is_for_the_whole_batch():
    with pytest.raises(StepTimeoutError) as raised:
        cached_map(stall_on_zero, range(6), batched=3, timeout=0.5)
    assert "2 more failed, and 3 succeeded" in raised.value.__notes__[-1]


def draw_for_each(items):
    return [random.random() for _ in items]


@pytest.mark.slow
def test_batches_that_begin_alike_get_different_draws():
    state = random.getstate()
    random.seed(0)
    try:
        run = partial(cached_map, draw_for_each, batched=2, workers=dp.Processes(1))
        _, draw_of_b = run("ab", store="one.db")
        samples_given.clear()  # So it is in a new program.
        _, draw_of_c = run("ac", store="two.db")
    finally:
        random.setstate(state)
    assert draw_of_b != draw_of_c


async def multiply(factor, number):
    await asyncio.sleep(0)
    return factor * number


class Doubler:
    async def __call__(self, number):
        return await multiply(2, number)


async def double_all(numbers):
    return await asyncio.gather(*(multiply(2, number) for number in numbers))


@pytest.mark.parametrize("workers", [None, dp.Processes(2)], ids=repr)
@pytest.mark.parametrize(
    ("fn", "batched"),
    [
        (partial(multiply, 2), None),
        (Doubler(), None),
        (lambda number: multiply(2, number), None),
        (double_all, 2),
    ],
)
def test_an_async_function_is_awaited_and_reused(fn, batched, workers, capsys):
    run = partial(cached_map, fn, [1, 2, 3], batched=batched, workers=workers)

    async def as_in_a_notebook():
        return run()

    assert asyncio.run(as_in_a_notebook()) == [2, 4, 6]
    assert run() == [2, 4, 6]
    assert "reused 3 of 3" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "count"), [(None, 64), (dp.Threads(100), 100)])
def test_async_items_run_at_once_on_one_loop(workers, count):
    barrier = asyncio.Barrier(count)

    async def meet(_):
        await barrier.wait()
        return id(asyncio.get_running_loop())

    run = partial(cached_map, meet, workers=workers, ignore=["barrier"], timeout=PATIENCE)
    # The barrier belongs to the first loop that uses it, so the second call needs the same one.
    assert len({*run(range(count)), *run(range(count, 2 * count))}) == 1


async def hang_on_zero(number):
    try:
        if number == 0:
            await asyncio.Event().wait()
    except asyncio.CancelledError:
        SEEN.append("cancelled")
        raise
    return number


def test_a_timeout_cancels_its_own_item_alone():
    with pytest.raises(StepTimeoutError) as raised:
        cached_map(hang_on_zero, range(3), timeout=0.5, ignore=["SEEN"])
    assert SEEN == ["cancelled"]
    assert "2 succeeded" in raised.value.__notes__[-1]


async def always_fail(item):
    SEEN.append(item)
    raise PermissionError


def test_max_failures_stops_async_items():
    with pytest.raises(PermissionError):
        cached_map(always_fail, range(100), max_failures=2, workers=dp.Threads(4), ignore="SEEN")
    assert len(SEEN) <= 2 + 4


def test_a_slow_async_item_holds_up_no_other():
    released = asyncio.Event()

    async def wait_for_the_last(number):
        if number == 0:
            await released.wait()
        if number == 49:
            released.set()
        return number

    options = {"workers": dp.Threads(2), "ignore": "released", "timeout": PATIENCE}
    assert cached_map(wait_for_the_last, range(50), **options) == list(range(50))


@pytest.fixture
def ctrl_c_that_restarts_waits():
    """Handle SIGINT as Python does once Polars is imported, whatever earlier tests have set."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.siginterrupt(signal.SIGINT, False)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.usefixtures("ctrl_c_that_restarts_waits")
def test_an_interrupt_cancels_the_running_async_items():
    cancelled = threading.Event()

    async def interrupt(_):
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        cached_map(interrupt, [0], ignore="cancelled")
    assert cancelled.wait(PATIENCE)


async def fail_at_first(item):
    SEEN.append(item)
    if SEEN.count(item) == 1:
        raise ConnectionError
    return item


@pytest.mark.slow
def test_an_async_item_is_retried():
    assert cached_map(fail_at_first, "ab", retry=AT_ONCE, ignore=["SEEN"]) == ["a", "b"]


def test_an_async_items_traceback_begins_in_its_function():
    with pytest.raises(ConnectionError) as raised:
        cached_map(fail_at_first, "a", ignore=["SEEN"])
    files = [Path(entry.path).name for entry in raised.traceback]
    assert raised.traceback[-1].name == "fail_at_first"
    assert "awaiting.py" not in files


async def cancel_itself(_):
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


def test_an_item_that_is_cancelled_fails():
    with pytest.raises(RuntimeError, match="was cancelled"):
        cached_map(cancel_itself, [0])


async def map_inside(number):
    return sum(cached_map(partial(multiply, number), [1, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, dp.Processes(1)], ids=repr)
def test_an_async_item_may_block_on_another_async_map(workers):
    assert cached_map(map_inside, [1, 2], workers=workers, timeout=PATIENCE) == [3, 6]


async def draw(_):
    await asyncio.sleep(0)
    return random.random()


async def draw_with_seed(seed):
    await asyncio.sleep(0)
    return random.Random(seed).random()


@pytest.mark.slow
def test_async_draws_are_samples_unless_the_item_seeds_them(capsys):
    assert len({*cached_map(draw, range(5)), *cached_map(draw, range(5))}) == 10
    assert cached_map(draw_with_seed, range(5)) == cached_map(draw_with_seed, range(5))
    assert "draw_with_seed: reused 5 of 5" in capsys.readouterr().err


async def read_on_a_thread(name):
    return await asyncio.create_task(asyncio.to_thread(Path(name).read_text))


def test_a_file_that_another_task_reads_for_an_item_counts():
    for text in ["old", "newer"]:
        Path("a").write_text(text)
        assert cached_map(read_on_a_thread, "a") == [text]


SHARING = """
import asyncio, threading, time
from pathlib import Path
import durable_local, durable_parallel as dp
from durable_local._cache import attempt

LOADED = {}
make_observers = attempt.make_observers
first = threading.Lock()
loading = threading.Lock()
loading.acquire()

def make_second_worker_late(*arguments):
    if not first.acquire(blocking=False):
        with loading:
            pass
    return make_observers(*arguments)

def is_done(item):
    if not LOADED:
        LOADED.update(text=Path("data").read_text(), loader=item)
        if loading.locked():
            loading.release()
    if item == 3:
        LOADED["is_over"] = True
    return item > 1 or item != LOADED["loader"] or "is_over" in LOADED

async def on_the_loop(item):
    while not is_done(item):
        await asyncio.sleep(0.01)
    return LOADED["text"]

def on_a_thread(item):
    while not is_done(item):
        time.sleep(0.01)
    return LOADED["text"]

attempt.make_observers = make_second_worker_late
print(durable_local.cached_map(FUNCTION, range(4), workers=dp.Threads(2), inputs=[]))
"""


@pytest.mark.parametrize("function", ["on_the_loop", "on_a_thread"])
def test_a_file_counts_for_an_item_that_begins_and_ends_while_its_reader_runs(function):
    Path("job.py").write_text(SHARING.replace("FUNCTION", function))
    Path("data").write_text("old")
    assert python("job.py").stdout == "['old', 'old', 'old', 'old']\n"
    Path("data").write_text("new")
    Path("job.py").write_text(Path("job.py").read_text().replace("range(4)", "[2, 3]"))
    assert python("job.py").stdout == "['new', 'new']\n"


KILLED = """
import asyncio, os, signal, sys
import durable_local
from durable_parallel import Threads

IS_FIRST = "first" in sys.argv

def note(item):
    open(f"{item}.out", "w").close()  # Items with no effect may be stored in groups.
    print("ran", item, flush=True)
    return item

async def slow_first(item):
    if IS_FIRST and item == 0:
        await asyncio.Event().wait()
    return note(item) if item < 6 else die(item)

def in_pairs(items):
    return [note(item) if item < 6 else die(item) for item in items]

def die(item):
    if IS_FIRST:
        os.kill(os.getpid(), signal.SIGKILL)
    return note(item)

print(durable_local.cached_map(CALL, ignore=["IS_FIRST"], inputs=[]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "repeated"),
    [
        ("slow_first, range(7), workers=Threads(2)", [0, 6]),
        ("in_pairs, range(7), workers=Threads(1), batched=2", [6]),
    ],
)
def test_a_kill_loses_only_what_was_running(call, repeated):
    Path("job.py").write_text(KILLED.replace("CALL", call))
    assert python("job.py", "first").returncode == -9
    *lines, results = python("job.py").stdout.splitlines()
    assert sorted(lines) == [f"ran {item}" for item in repeated]
    assert results == str(list(range(7)))


@pytest.mark.parametrize("change", [list.sort, list.reverse, list.pop])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_that_changes_its_list_fails(change, is_async):
    def lengths(words):
        change(words)
        return [len(word) for word in words]

    async def lengths_later(words):
        return lengths(words)

    fn = lengths_later if is_async else lengths
    with pytest.raises(ValueError, match="must not change the list"):
        cached_map(fn, ["ccc", "a", "bb"], batched=3, workers=ONE_THREAD)
