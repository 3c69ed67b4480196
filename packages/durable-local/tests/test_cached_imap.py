"""cached_imap, and cached_map of a generator: items that are drawn while the call runs."""

import itertools
import os
import signal
import socket
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_imap, cached_map, explain
from durable_local._cache import collecting
from support import ONE, PATIENCE
from support.processes import python, script

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
on_both = pytest.mark.parametrize(
    "pool", [dp.Processes(2), dp.Threads(2)], ids=["cores", "threads"]
)


def logged(n):
    with open("log", "a") as log:
        print(n, file=log)
    return n


def log():
    return [int(line) for line in Path("log").read_text().split()]


def await_fifo(n):
    if n == 0:
        with open("fifo") as fifo:
            fifo.read()
    return n


@pytest.mark.slow
@on_both
def test_a_stream_shares_its_results_with_a_map(pool):
    items = [1, 2, 2, 3]
    assert list(cached_imap(logged, items[:3], workers=pool)) == items[:3]
    assert cached_map(logged, iter(items), workers=pool) == items
    assert sorted(cached_imap(logged, items, workers=pool, ordered=False)) == [*enumerate(items)]
    assert sorted(log()) == items


@on_both
def test_endless_items_are_drawn_only_a_little_ahead_and_closing_stores_what_ran(pool):
    items = itertools.count()
    with closing(cached_imap(logged, items, workers=pool)) as stream:
        assert [next(stream), next(stream)] == [0, 1]
    assert next(items) <= 40
    assert explain(logged, log(), workers=pool).missing == 0


@pytest.mark.slow
@on_both
def test_many_windows_keep_their_order(pool):
    count = 3000
    for _ in range(2):
        assert list(cached_imap(str, range(count), workers=pool)) == [*map(str, range(count))]


@on_both
def test_a_blocked_generator_does_not_hold_back_a_finished_result(pool):
    may_go_on = threading.Semaphore(0)

    def items():
        for n in range(3):
            yield -n
            assert may_go_on.acquire(timeout=PATIENCE)

    for _ in ("computed", "reused"):
        results = []
        for result in cached_imap(abs, items(), workers=pool):
            results.append(result)
            may_go_on.release()
        assert results == [0, 1, 2]


def test_unordered_results_pass_a_slow_item():
    os.mkfifo("fifo")
    stream = cached_imap(await_fifo, range(2), workers=dp.Processes(2), ordered=False)
    assert next(stream) == (1, 1)
    Path("fifo").write_text("")
    assert list(stream) == [(0, 0)]


def test_a_map_runs_items_while_its_generator_goes_on_in_the_callers_thread():
    os.mkfifo("fifo")
    caller = threading.current_thread()

    def items():
        yield 0
        assert threading.current_thread() is caller
        Path("fifo").write_text("")  # This waits for the item to open it.
        yield 1

    assert cached_map(await_fifo, items(), workers=ONE) == [0, 1]


@on_both
def test_a_failure_is_raised_in_its_turn(pool):
    stream = cached_imap(int, ["1", "2", "x", "4"], workers=pool)
    assert [next(stream), next(stream)] == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        next(stream)


@pytest.mark.parametrize("run", [cached_map, cached_imap])
def test_a_generators_error_comes_after_its_items_are_stored(run):
    def items():
        yield from range(3)
        raise KeyError("the source")

    with pytest.raises(KeyError, match="the source"):
        list(run(logged, items(), workers=ONE))
    assert explain(logged, range(3), workers=ONE).reused == 3


def in_turns(fn, items, pool, between):
    """Stream the items, calling `between` after each result and before the next is drawn."""
    may_go_on = threading.Semaphore(0)

    def drawn():
        for item in items:
            yield item
            assert may_go_on.acquire(timeout=PATIENCE)

    results = []
    for result in cached_imap(fn, drawn(), workers=pool):
        results.append(result)
        between()
        may_go_on.release()
    return results


def scaled(settings, n):
    return settings["scale"] * n


@on_both
def test_data_that_the_consumer_changes_counts_for_the_later_items(pool):
    settings = {"scale": 1}
    fn = partial(scaled, settings)
    assert in_turns(fn, [1, 2], pool, lambda: settings.update(scale=10)) == [1, 20]
    settings["scale"] = 1
    assert cached_map(fn, [1, 2], workers=pool) == [1, 2]


def read_with(n):
    return Path("data").read_text(), n


def test_a_file_that_the_consumer_edits_counts_for_the_later_items():
    Path("data").write_text("old")
    os.utime("data", (0, 0))
    cached_map(read_with, [1, 2], workers=ONE)
    cached_map(read_with, [1, 2], workers=ONE)
    results = in_turns(read_with, [1, 2], ONE, lambda: Path("data").write_text("newer"))
    assert results == [("old", 1), ("newer", 2)]


def total_after_pause(numbers):
    if numbers == [0] and os.path.exists("fifo"):
        await_fifo(0)
    return sum(numbers)


def test_an_item_that_changes_while_it_waits_is_computed_as_it_was_drawn():
    os.mkfifo("fifo")
    later = [1]

    def items():
        yield [0]
        yield later
        with open("fifo", "w"):  # Both have been looked up, since the first is running.
            later[0] = 5

    assert cached_map(total_after_pause, items(), workers=ONE, ignore="fifo") == [0, 1]
    assert cached_map(total_after_pause, [[1]], workers=ONE, ignore="fifo", max_age=60) == [1]


def connect(port):
    socket.create_connection(("127.0.0.1", port)).close()


def test_a_closed_stream_is_a_finished_call_whose_network_results_are_not_reused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with closing(cached_imap(connect, itertools.repeat(port), workers=ONE)) as stream:
            next(stream)
    assert explain(connect, [port], workers=ONE).reused == 0
    assert explain(connect, [port], workers=ONE, max_age=60).reused == 1


def test_a_frequent_item_keeps_its_count_while_rare_ones_are_forgotten(monkeypatch):
    monkeypatch.setattr(collecting, "_DISTINCT_ITEMS_REMEMBERED", 5)
    items = [n if n % 2 else 0 for n in range(40)]
    assert in_turns(logged, items, ONE, bool) == items
    assert explain(logged, items, workers=ONE).missing == 0


def with_batch_size(batch):
    return [(n, len(batch)) for n in batch]


def test_a_stream_gives_the_function_batches():
    results = list(cached_imap(with_batch_size, range(200), workers=ONE, batched=10))
    assert [n for n, _ in results] == [*range(200)]
    assert max(size for _, size in results) == 10


@pytest.mark.slow
def test_a_stream_runs_an_async_function():
    async def double(n):
        return 2 * n

    assert list(cached_imap(double, range(5))) == [0, 2, 4, 6, 8]
    assert explain(double, range(6)).reused == 5


def inner_total(count):
    return sum(cached_imap(lambda n: len(Path("data").read_text()) * n, range(count)))


@pytest.mark.slow
def test_a_stream_inside_an_item_counts_for_that_item():
    Path("data").write_text("a")
    assert cached_map(inner_total, [3, 4], workers=ONE) == [3, 6]
    Path("data").write_text("aa")
    assert cached_map(inner_total, [3, 4], workers=ONE) == [6, 12]


KILLED = """
    import durable_local

    CALLER = os.getpid()

    def item(n):
        with open("tally", "a") as tally:
            print(n, file=tally)
        if n == 33 and Tally("tally")[n] == 1:
            os.kill(CALLER, {signal})
            Flag("never").wait()
        return n

    items = (n for n in range(50))
    results = durable_local.{call}, workers=ONE, ignore=["CALLER"])
    print(len(list(results)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "number"),
    [
        ("cached_imap(item, items", signal.SIGKILL),
        ("cached_imap(item, items, ordered=False, rate=1000", signal.SIGINT),
        ("cached_map(item, items, errors='return', max_failures=1, retry=2", signal.SIGKILL),
    ],
)
def test_a_kill_loses_only_the_running_item(tmp_path, call, number):
    os.mkfifo("never")
    program = script(tmp_path, KILLED.format(call=call, signal=int(number)))
    assert python(program).returncode == -number
    assert python(program).stdout == "50\n"
    assert Path("tally").read_text().split() == [*map(str, range(34)), *map(str, range(33, 50))]


LOADED = {}


def load_once(n):
    return LOADED.setdefault("model", 10) * n


def test_a_stream_on_threads_says_why_it_does_not_store_what_changed_a_global(capfd):
    LOADED.clear()
    assert list(cached_imap(load_once, [1, 2], workers=dp.Threads(1))) == [10, 20]
    assert "cannot tell whether an item or your loop did that" in capfd.readouterr().err
