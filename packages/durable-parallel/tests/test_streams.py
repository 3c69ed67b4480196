"""imap, and large inputs."""

import gc
import itertools
import os
import sys
import weakref

import numpy as np
import pytest

import durable_parallel as dp
from durable_core import StepError
from durable_core._history.ids import operation_id
from durable_local import Faults
from durable_parallel._api import stream
from durable_parallel._wire import buffers
from support import NEVER, error_of, mapped, result_of, run


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_endless_stream_is_drawn_as_needed_and_replays(workers, batch_size, tally):
    def body(ctx):
        total, options = 0, {"workers": workers, "window": 4, "batch_size": batch_size}
        for n in dp.imap(ctx, lambda n: tally(n) and n, itertools.count(), **options):
            total += ctx.step(lambda n=n: n)
            if n == 9:
                break
            if n % 4 == 1:
                ctx.wait(1)
        return total

    assert (result_of(body), tally.counts) == (45, dict.fromkeys(map(str, range(12)), 1))


def test_a_stream_survives_a_fault_at_any_call():
    def body(ctx):
        return [ctx.step(lambda n=n: n) for n in dp.imap(ctx, abs, range(5), window=2)]

    for call in range(1, run(body).checkpoint_calls + 1):
        assert result_of(body, faults=Faults(fail_after_write=call)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_failed_item_raises_in_its_turn_and_the_stream_goes_on(batch_size):
    def body(ctx):
        options = {"name": "s", "window": 2, "retry": NEVER, "batch_size": batch_size}
        stream, seen = dp.imap(ctx, (6).__floordiv__, [1, 2, 3, 0, 6], **options), []
        try:
            seen.extend(stream)
        except StepError as error:
            seen.append(error.path)
        return [*seen, *stream]

    assert result_of(body) == [6, 3, 2, "s[3]", 1]


def test_streams_chain_and_an_error_of_the_items_comes_last(tally):
    def body(ctx):
        items = (6 // n for n in (1, 2, 0))
        for n in dp.imap(ctx, str, dp.imap(ctx, abs, items, window=1), window=4):
            tally(n)

    assert (error_of(body).error_type, tally.marks) == ("ZeroDivisionError", ["6", "3"])


def test_the_default_window_is_part_of_the_format():
    finished = run(lambda ctx: sum(dp.imap(ctx, abs, range(129), name="s")))
    windows = [each for each in finished.operations if each.subtype == "Map"]
    assert [each.id[:48] for each in windows] == [
        operation_id(operation_id("", 1), n)[:48] for n in (1, 2)
    ]
    assert finished.operation("s[128]").parent_id == windows[1].id


def test_a_stream_may_not_be_read_inside_a_step():
    def body(ctx):
        stream = dp.imap(ctx, abs, range(3))
        next(stream)
        ctx.step(lambda: next(stream))

    assert error_of(body).error_type == "UsageError"


def mapping_of(array):
    """The inode and the name of the file that the array's memory is mapped from."""
    address = array.ctypes.data
    with open("/proc/self/maps") as lines:
        for fields in map(str.split, lines):
            start, stop = (int(each, 16) for each in fields[0].split("-"))
            if start <= address < stop:
                return " ".join(fields[4:6])


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.parametrize("held_by", ["function", "items"])
def test_all_workers_map_one_copy_of_a_large_array(held_by):
    array = np.asfortranarray(np.ones((500, 500)))
    if held_by == "function":
        found = mapped(lambda _: mapping_of(array), range(6), dp.Processes(2))
    else:
        found = mapped(
            lambda each: mapping_of(each[0]), [(array, n) for n in range(6)], dp.Processes(2)
        )
    (one,) = set(found)
    assert "durable-buffer" in one


def test_an_items_array_is_as_writable_and_private_as_a_copy():
    def spoil(array):
        array += 1
        return array.sum()

    array = np.zeros(500_000)
    assert (mapped(spoil, [array] * 3), array.sum()) == ([500_000] * 3, 0)
    array.flags.writeable = False
    assert mapped(lambda each: each.flags.writeable, [array]) == [False]


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_buffers_are_let_go_as_items_pass(monkeypatch):
    def open_files(_):
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), os.getppid())]

    monkeypatch.setattr(buffers, "_MAX_SPARE_BYTES", 0)
    counts = mapped(open_files, [np.full(200_000, n) for n in range(20)])
    assert all(late <= early for early, late in zip(counts[2], counts[-1], strict=True))


@pytest.mark.slow
def test_an_item_of_many_arrays_gets_through():
    arrays = [np.full(150_000, n) for n in range(300)]
    assert mapped(lambda each: sum(a[-1] for a in each), [arrays] * 2) == [sum(range(300))] * 2


def test_spent_windows_are_freed_without_a_garbage_collection(workers):
    alive = weakref.WeakValueDictionary()
    counts = []

    def arrays():
        for number in range(40):
            counts.append(len(alive))
            array = np.full(10, number)
            alive[number] = array
            yield array

    gc.disable()
    try:
        run(lambda ctx: sum(dp.imap(ctx, len, arrays(), window=4, workers=workers)))
    finally:
        gc.enable()
    assert len(counts) >= 40
    assert max(counts) <= 12


@pytest.mark.parametrize(("seconds", "largest"), [(0.001, 1024), (10, 128)])
def test_windows_on_processes_grow_only_if_they_are_quick(monkeypatch, seconds, largest):
    clock = itertools.count(step=seconds)
    monkeypatch.setattr(stream, "real_monotonic", lambda: next(clock))

    def body(ctx):
        items = itertools.count()
        results = dp.imap(ctx, abs, items, workers=dp.Processes(2))
        first_results = list(itertools.islice(results, 129))
        return first_results[-1], next(items)

    last_result, items_read = result_of(body)
    assert last_result == 128
    assert items_read == 128 + largest
