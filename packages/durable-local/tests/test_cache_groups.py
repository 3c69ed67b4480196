"""Quick items run and are stored in groups, and each still has its own result and dependencies."""

import os
import random
import re
import signal
import sqlite3
from array import array
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_map
from durable_local._cache.options import read_options
from durable_local._cache.session import Session
from durable_local._cache.table import Table
from durable_local._cache.tasks import EqualItems
from durable_local._changes.plain_items import encode_plain
from durable_parallel._batch.unrecorded import _GroupSizer
from support import ONE
from support.processes import python, script

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
STORE = ".durable/runs.db"
COUNT = 3000
RARE = range(1500, COUNT, 300)
"""These come late enough to lie inside large groups."""


def reused(capsys):
    """Return how many results the latest call has reused."""
    counts = re.findall(r"reused ([\d,]+) of", capsys.readouterr().err)
    return int(counts[-1].replace(",", ""))


def query(sql):
    with closing(sqlite3.connect(f"{STORE}.cache/results.db")) as database:
        return database.execute(sql).fetchall()


@pytest.mark.slow
def test_items_are_reused_in_any_order_and_any_selection(workers, capsys):
    words = [f"word {number}" for number in range(COUNT)]
    cached_map(str.upper, words, workers=workers)
    assert len(query("SELECT id FROM groups")) < COUNT / 5

    mixed = [*words[100:], "new", words[200]]
    random.Random(0).shuffle(mixed)
    for items, hits in [(mixed, COUNT - 100), (words[2000:2003], 3), (mixed, len(mixed))]:
        assert cached_map(str.upper, items, workers=workers) == [word.upper() for word in items]
        assert reused(capsys) == hits


def read_rarely(number):
    return Path(f"{number}.txt").read_text() if number in RARE else number


def test_a_file_counts_for_the_one_item_of_a_group_that_read_it(capsys):
    for number in RARE:
        Path(f"{number}.txt").write_text("old")
    cached_map(read_rarely, range(COUNT), workers=ONE)
    Path("1800.txt").write_text("edited")
    found = cached_map(read_rarely, range(COUNT), workers=ONE)
    assert found == list(map(read_rarely, range(COUNT)))
    assert reused(capsys) >= COUNT - 10


def read_variable_rarely(number):
    return os.environ["FLAVOUR"] if number == 2000 else number


@pytest.mark.slow
def test_a_variable_that_a_quiet_item_has_read_counts(monkeypatch):
    for flavour in ("sweet", "sour"):
        monkeypatch.setenv("FLAVOUR", flavour)
        assert cached_map(read_variable_rarely, range(COUNT), workers=ONE)[2000] == flavour


def draw_rarely(number):
    if number == 2000:
        return os.urandom(8)
    return random.random() if number in RARE else number


def test_only_the_items_of_a_group_that_drew_are_samples():
    first, second = (cached_map(draw_rarely, range(COUNT), workers=ONE) for _ in range(2))
    differing = [number for number in range(COUNT) if first[number] != second[number]]
    assert differing == sorted([*RARE, 2000])


def ask_inner_rarely(number):
    if number == 2000:
        return cached_map(read_rarely, [1800], workers=dp.Threads(1))
    return number


@pytest.mark.slow
def test_an_inner_hit_counts_for_its_item_in_a_group():
    for text in ("old", "edited"):
        Path("1800.txt").write_text(text)
        cached_map(read_rarely, [1800], workers=dp.Threads(1))
        assert cached_map(ask_inner_rarely, range(COUNT), workers=ONE)[2000] == [text]


def fail_rarely(number):
    if number in RARE:
        raise ValueError("a secret".upper())
    return [number]


def test_a_failing_item_leaves_its_group_stored_and_its_error_unstored(capsys):
    with pytest.raises(ValueError, match="A SECRET") as raised:
        cached_map(fail_rarely, range(COUNT), workers=ONE)
    assert "item 1500 " in raised.value.__notes__[-1]
    others = [number for number in range(COUNT) if number not in RARE]
    assert cached_map(fail_rarely, others, workers=ONE) == [[number] for number in others]
    assert reused(capsys) == len(others)

    storage = Table(STORE).storage
    for (text,) in query("SELECT CAST(report AS TEXT) FROM groups"):
        assert b"A SECRET" not in storage.read(storage.serde, text)[2]


SCRATCH = [0]


def refill(number):
    SCRATCH[0] = number
    return SCRATCH


def test_a_result_is_taken_before_the_next_item_can_change_it():
    assert cached_map(refill, range(COUNT), workers=ONE) == [[number] for number in range(COUNT)]


KILLED_AFTER_EFFECT = """
    import durable_local

    CALLER = os.getpid()

    def item(n):
        if n == 2000:
            with open("effects", "a") as effects:
                print(n, file=effects)
        if n == 2001 and not os.path.exists("spared"):
            os.kill(CALLER, 9)
            Flag("never").wait()
        return n

    print(sum(durable_local.cached_map(item, range(2010), workers=ONE, ignore=["CALLER"])))
"""


def test_the_first_effect_in_a_group_is_stored_before_the_next_item_runs(tmp_path):
    os.mkfifo("never")
    assert python(script(tmp_path, KILLED_AFTER_EFFECT)).returncode == -signal.SIGKILL
    Path("spared").touch()
    assert python("script.py").stdout == f"{sum(range(2010))}\n"
    assert Path("effects").read_text() == "2000\n"


def test_each_item_of_a_group_has_its_own_declared_inputs(capsys):
    def inputs(number):
        return [f"{number}.txt"]

    cached_map(abs, range(COUNT), workers=ONE, inputs=inputs)
    Path("2000.txt").touch()
    cached_map(abs, range(COUNT), workers=ONE, inputs=inputs)
    assert reused(capsys) == COUNT - 1


def test_results_that_newer_ones_have_replaced_do_not_pile_up():
    for text in "abcde":
        Path("input").write_text(text)
        cached_map(abs, range(5), workers=ONE, inputs=["input"])
    assert query("SELECT sum(live), min(live) > 0 FROM groups") == [(5, 1)]


def test_a_later_version_finds_how_long_each_item_took():
    def total(scale):
        return lambda count: scale * sum(range(count))

    items = [1, 3_000_000, 2]
    cached_map(total(1), items[:2], workers=ONE)
    session = Session(Table(STORE), read_options(), ONE, EqualItems())
    found = session.look_up(session.tasks(total(2), items))
    assert found.misses == [0, 1, 2]
    assert found.reasons.keys() == found.earlier_seconds.keys() == {0, 1}
    assert min(found.earlier_seconds.values()) > 0


def test_plain_items_are_encoded_by_their_value_and_type_alone():
    word = "".join(["wo", "rd"])
    assert encode_plain([(word, word)]) == encode_plain([("word", "".join(["w", "ord"]))])
    assert encode_plain(["word"]) == encode_plain(["word", object()])[:1]

    distinct = [0, 0.0, -0.0, False, None, "", b"", (), [], {}, {1: 2, 3: 4}, {3: 4, 1: 2}]
    assert len(set(encode_plain(distinct))) == len(distinct)

    shared = []
    cyclic = []
    cyclic.append(cyclic)
    others = [array("b"), bytearray(), {1}, Counter(), [shared, shared], cyclic]
    for value in others:
        assert encode_plain([value, [(value,)], {"key": value}]) == [None] * 3


@pytest.mark.parametrize(
    ("sending_once", "sending_each", "work_each", "sizes"),
    [
        pytest.param(0.05, 0, 1e-6, range(1000, 5000), id="a shared large object"),
        pytest.param(0, 0.05, 1e-6, range(1, 4), id="large items"),
        pytest.param(0.05, 0, 0.05, range(1, 2), id="slow items"),
    ],
)
def test_groups_grow_only_while_that_saves_time(sending_once, sending_each, work_each, sizes):
    sizer = _GroupSizer()
    for _ in range(20):
        size = sizer.next_size(left=100_000, workers=2)
        sizer.note(size, size * work_each)
        sizer.note_trip(size, sending_once + size * (sending_each + work_each))
    assert size in sizes
