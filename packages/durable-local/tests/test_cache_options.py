"""The options that say how a cached call runs, and `explain`."""

import os
import random
import threading
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_core import SerializationError, StepError
from durable_local import cached_imap, cached_map, explain
from durable_local._cache.misses import longest_first
from support import ONE

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
on_both = pytest.mark.parametrize("worker", [ONE, dp.Threads(1)], ids=["cores", "threads"])
for_both = pytest.mark.parametrize("run", [cached_map, cached_imap])


def logged(n):
    with open("log", "a") as log:
        print(n, file=log)
    if n < 0:
        raise ValueError(n)
    return n


def log():
    return [int(line) for line in Path("log").read_text().split()]


def up_to_three_times(error, attempt):
    return 0.01 if attempt < 3 else None


@pytest.mark.parametrize("run", [cached_map, cached_imap, explain])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("errors", "skip"),
        ("max_failures", -1),
        ("max_failures", True),
        ("rate", 0),
        ("batched", 0),
        ("refresh", "yes"),
        ("workers", 0),
        ("workers", "4"),
        ("retry", 0),
        ("timeout", 0),
        ("maxage", 1),
    ],
)
def test_a_bad_option_is_refused_by_name_before_anything_happens(run, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        run(logged, [1], **{name: value})
    assert os.listdir() == []


@for_both
def test_errors_are_returned_in_their_places_and_never_stored(run):
    for _ in range(2):
        first, error, last = run(logged, [1, -2, 3], workers=1, errors="return")
        assert (first, last) == (1, 3)
        assert repr(error) == "ValueError(-2)"
    assert log() == [1, -2, 3, -2]


@for_both
def test_refresh_computes_and_stores_everything(run):
    def now(n):
        return time.time_ns()

    old = cached_map(now, [1, 2], workers=1)
    new = list(run(now, [1, 2], workers=1, refresh=True))
    assert set(old).isdisjoint(new)
    assert cached_map(now, [1, 2], workers=1) == new


@on_both
@for_both
def test_nothing_starts_after_too_many_failures(run, worker):
    items = [1, -2, 3, -4, 5, 6]
    with pytest.raises(ValueError, match="-2") as raised:
        list(run(logged, items, workers=worker, errors="return", max_failures=1))
    assert log() == items[:4]
    assert "max_failures=1" in raised.value.__notes__[-1]


def test_quick_items_in_a_group_stop_at_too_many_failures():
    def fail_from_500(n):
        if n >= 500:
            raise ValueError(n)

    with pytest.raises(ValueError, match="500") as raised:
        cached_map(fail_from_500, range(5000), workers=1, max_failures=2)
    assert "2 more failed" in raised.value.__notes__[-1]


@on_both
def test_a_bad_token_with_retries_does_not_send_every_request(worker):
    items = range(-1, -100, -1)
    with pytest.raises(ValueError, match="-1"):
        cached_map(logged, items, workers=worker, retry=up_to_three_times, max_failures=1)
    assert sorted(log()) == [-2] * 3 + [-1] * 3


@on_both
def test_items_that_succeed_on_a_retry_are_no_failures(worker):
    def flaky(n):
        logged(n)
        if log().count(n) == 1:
            raise ValueError(n)
        return n

    options = {"workers": worker, "retry": up_to_three_times, "max_failures": 0}
    assert cached_map(flaky, range(4), **options) == [0, 1, 2, 3]


def test_too_many_failures_also_stop_the_items_that_wait_for_their_turn():
    with pytest.raises(ValueError, match="-1"):
        cached_map(logged, [-1, 2, 3], workers=dp.Threads(3), rate=1, max_failures=0)
    assert log() == [-1]


@on_both
def test_a_rate_spaces_the_attempts_and_reused_items_need_no_turn(worker):
    def now(n):
        return time.monotonic()

    before = time.monotonic()
    times = cached_map(now, range(4), workers=worker, rate=20)
    assert times[-1] - before >= 3 / 20
    assert all(earlier < later for earlier, later in pairwise(times))
    # Only the first turn of this rate comes within the day.
    assert cached_map(now, range(5), workers=worker, rate=1e-5)[:4] == times


def test_an_error_names_an_item_by_its_index_although_others_were_reused():
    def hang_on_text(item):
        if item == "hang":
            threading.Event().wait()

    cached_map(hang_on_text, [0, 1], workers=1)
    with pytest.raises(StepError, match=r"hang_on_text\[2\]"):
        cached_map(hang_on_text, [0, 1, "hang"], workers=1, timeout=0.2)
    with pytest.raises(SerializationError, match=r"hang_on_text\[2\]"):
        cached_map(hang_on_text, [0, 1, (n for n in [1])], workers=1)


@pytest.mark.slow
def test_after_an_edit_the_longest_items_start_first():
    def nap(version, seconds):
        began = time.monotonic()
        time.sleep(seconds)
        return began

    naps = [0.03, 0.03, 0.03, 0.3]
    for version in (1, 2):
        starts = cached_map(partial(nap, version), naps, workers=dp.Threads(2))
    assert starts[3] < sorted(starts)[2]


def test_a_new_item_is_taken_for_an_average_one_and_quick_items_keep_their_order():
    assert longest_first([0, 1, 2, 3, 4], {0: 0.001, 1: 0.002, 2: 0.1, 4: 9}) == [4, 3, 2, 0, 1]


def read(name):
    return Path(name).read_text()


def stored_bytes():
    files = [path for path in Path(".durable").rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if not path.name.endswith("-shm")}


def test_explain_counts_each_cause_and_writes_nothing():
    assert explain(read, "ab", workers=1).reasons == {"none is stored yet": 2}
    assert os.listdir() == []

    for name in "abcd":
        Path(name).write_text(name)
    cached_map(read, "ab", workers=1)
    Path("b").write_text("edited")
    before = stored_bytes()
    explanation = explain(read, "abcd", workers=1)
    assert stored_bytes() == before
    assert (explanation.reused, explanation.missing) == (1, 3)
    assert str(explanation).splitlines() == [
        "read: would reuse 1 of 4 results, and compute 3",
        "  2  the item is new",
        "  1  b changed",
    ]


def test_explain_leaves_a_damaged_cache_as_it_is():
    cached_map(abs, [1], workers=1)
    for path in Path(".durable/runs.db.cache").glob("results.db*"):
        path.unlink()
    Path(".durable/runs.db.cache/results.db").write_bytes(b"damaged" * 1000)
    before = stored_bytes()
    assert explain(abs, [1], workers=1).missing == 1
    assert stored_bytes() == before


def test_explain_does_not_use_up_a_sample():
    from durable_local._cache.call_state import samples_given

    def draw(n):
        return random.random()

    drawn = cached_map(draw, [1], workers=1)
    samples_given.clear()  # So it is in a new program.
    assert explain(draw, [1], workers=1).reused == 1
    assert cached_map(draw, [1], workers=1) == drawn
