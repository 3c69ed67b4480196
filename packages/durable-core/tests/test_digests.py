"""Unequal items never get the same digest, and equal ones do, in any process."""

import copyreg
import hashlib
import json
import random
import sqlite3
import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from durable_core.extend.operations import Digester, digest_all
from support.processes import output_of, python
from support.sample_objects import MAKERS, build, draw_recipe, nested, with_one_change

Point = namedtuple("Point", "x y")


def digest(item):
    described = Digester().describe([item])
    assert described.problem is None
    return digest_all(described.texts)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_digest_follows_value(make):
    assert len({digest(make(2)) for _ in range(6)}) == 1
    assert digest(make(2)) != digest(make(3))


DIGEST_ELSEWHERE = """
import json, sys
from durable_core.extend.operations import Digester, digest_all
from support.sample_objects import build
for recipe in json.load(open(sys.argv[1])):
    print(digest_all(Digester().describe([build(recipe)]).texts))
"""


@pytest.mark.slow
def test_drawn_objects_have_distinct_digests_that_another_process_finds_too(tmp_path):
    chance = random.Random(1)
    recipes = [(kind, 1) for kind in MAKERS] + [draw_recipe(chance) for _ in range(150)]
    recipes += [with_one_change(recipe, chance) for recipe in recipes]
    recipes = list(dict.fromkeys(recipes))

    recipe_by_digest = {}
    for recipe in recipes:
        assert recipe_by_digest.setdefault(digest(build(recipe)), recipe) == recipe

    (tmp_path / "recipes.json").write_text(json.dumps(recipes))
    done = python("-c", DIGEST_ELSEWHERE, "recipes.json", cwd=tmp_path, env={"PYTHONHASHSEED": "7"})
    assert done.returncode == 0, done.stderr
    assert [recipe_by_digest.get(found) for found in done.stdout.split()] == recipes


SHARED = ["shared"]
EQUAL = [
    (1, 1.0, True, np.int32(1), np.float32(1), Decimal("1.00"), Fraction(1)),
    (0.5, Decimal("0.5"), Fraction(1, 2), np.float64(0.5)),
    ("a", np.str_("a")),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(b=2, a=1)),
    ((1, 2), Point(1, 2)),
    ({1}, frozenset({1})),
    ([SHARED, SHARED], [["shared"], ["shared"]]),
    (
        datetime(2026, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
        datetime(2026, 1, 1, tzinfo=UTC),
    ),
    (np.eye(3)[:, :2], np.asfortranarray(np.eye(3)[:, :2])),
    (pa.chunked_array([[1], [2]]), pa.chunked_array([[1, 2]])),
    (threading.Lock(), threading.Lock()),
]


@pytest.mark.parametrize("values", EQUAL, ids=lambda values: type(values[0]).__name__)
def test_equal_items_never_differ(values):
    assert len(set(map(digest, values))) == 1


def test_items_that_only_look_alike_differ():
    items = ["a,b", ("a", "b"), ["a", "b"], ("a,b",), "1", 1, None, "None", b"1", {1}, (1,), {1: 1}]
    items += [Path("a"), ("path", "a")]
    assert len(set(map(digest, items))) == len(items)


def test_classes_of_one_name_in_two_modules_differ(new_module):
    first = new_module("first_plugin", "class Plugin: pass")
    second = new_module("second_plugin", "class Plugin: pass")
    texts = Digester().describe([first.Plugin(), second.Plugin()]).texts
    assert texts[0] != texts[1]


def test_a_class_may_move_to_another_module(new_module):
    before = new_module("old_home", "class Plugin: pass")
    after = new_module("new_home", "class Plugin: pass")
    assert digest(before.Plugin()) == digest(after.Plugin())


UNREADABLE = {
    "generator": lambda: [(n for n in range(3))],
    "HASH": hashlib.sha256,
    "Connection": lambda: sqlite3.connect(":memory:"),
    "Cursor": lambda: [sqlite3.connect(":memory:").cursor()],
    "levels deep": lambda: nested(1, 500),
}


@pytest.mark.parametrize("phrase", UNREADABLE)
def test_an_item_that_cannot_be_read_is_reported(phrase):
    described = Digester().describe([0, UNREADABLE[phrase]()])
    assert len(described.texts) == 1
    assert phrase in described.problem


def test_an_exceptions_digest_does_not_depend_on_a_registered_reducer(monkeypatch):
    before = digest(ValueError(1))
    monkeypatch.setitem(copyreg.dispatch_table, ValueError, lambda error: (str, ("other",)))
    assert digest(ValueError(1)) == before


def test_a_memory_map_is_its_place_in_its_file(tmp_path):
    array = np.memmap(tmp_path / "a", mode="w+", shape=(2, 4))
    before = digest(array[1])
    array[:] = 7
    assert digest(array[1]) == before
    assert digest(array[0]) != before


VECTOR = """
    import datetime, decimal, pathlib, numpy
    from durable_core.extend.operations import Digester, digest_all
    class Plain:
        def __init__(self):
            self.tags, self.me = set("abcdef"), self
    items = [1, 2.5, "a", b"b", None, {"k": frozenset("xyz")}, Plain(), pathlib.Path("a/b")]
    items += [datetime.date(2026, 1, 1), decimal.Decimal("0.1"), numpy.arange(3.0), print]
    described = Digester().describe(items)
    print(digest_all(described.format_2_texts), digest_all(described.texts))
"""


def test_digests_are_a_stored_format(tmp_path):
    of_format_2, of_today = output_of(tmp_path, VECTOR).split()
    assert of_format_2 == "edc41ed4d5b5f946"
    assert of_today == "90d9fb4aee2aa986"


# The state of these does not depend on the version of Python or of a library.
PINNED_KINDS = [
    *["int", "huge", "float", "text", "surrogate", "bytes", "decimal", "fraction", "complex"],
    *["uuid", "path", "date", "datetime", "timedelta", "range", "dict", "set", "counter", "enum"],
    *["sqlite row", "buffer", "logger", "error", "dataclass", "slots", "own ==", "== by function"],
    *["supplied", "closable", "subclass of list", "deep", "partial", "closure", "array", "record"],
    *["masked", "frame", "series", "nullable", "polars", "arrow", "model", "sqlalchemy row"],
]


def test_the_digests_of_objects_are_a_stored_format():
    described = Digester().describe([MAKERS[kind](1) for kind in PINNED_KINDS])
    assert digest_all(described.format_2_texts) == "e398157fa1029b4d"
    assert digest_all(described.texts) == "1c0614e216984f0a"


def test_items_that_differ_only_in_their_connection_are_reported():
    first = sqlite3.connect(":memory:")
    second = sqlite3.connect(":memory:")
    assert Digester().describe([(first, "a"), (first, "a"), (second, "b")]).problem is None
    described = Digester().describe([(first, "a"), (first, "b"), (second, "a")])
    assert "only in a connection" in described.problem
    assert len(described.texts) == 2


@dataclass
class PickledAsEmpty:
    value: int

    def __reduce__(self):
        return list, ()


def test_items_that_recur_are_described_as_they_are_now():
    record = {"id": 1, "tags": ["a"]}
    holder = PickledAsEmpty(1)
    assert digest(holder) != digest(PickledAsEmpty(2))
    for number in range(3):
        record["tags"].append(number)
        holder.value = number
        for items in ([record, "text"], [record, "text"], [holder]):
            assert Digester().describe(items, True).texts == Digester().describe(items).texts


def test_items_that_recur_are_refused_each_time():
    too_deep = []
    for _ in range(150):
        too_deep = [too_deep]
    for _ in range(2):
        assert "nested" in Digester().describe([too_deep], will_recur=True).problem
