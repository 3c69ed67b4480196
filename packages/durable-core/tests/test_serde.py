import enum
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durable_core import Json, SerializationError
from durable_core.extend.hosts import DEFAULT_SERDE
from support import result_of

dumps, loads = DEFAULT_SERDE.dumps, DEFAULT_SERDE.loads


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: object
    y: object = 0


@dataclass(frozen=True, slots=True)
class Box:
    content: object


@dataclass
class Price:
    cents: int
    notes: list = field(default_factory=list)

    def __post_init__(self):
        self.cents *= 100


class Order(pydantic.BaseModel):
    id: int = pydantic.Field(alias="orderId")
    total: Decimal = Decimal(0)
    extra: object = None


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl


def fingerprint(value):
    """Equal only if the values and all their types are."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(fingerprint, value)))
    if isinstance(value, dict):
        return type(value), [(fingerprint(k), fingerprint(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [fingerprint(each) for each in value]
    if isinstance(value, Box):
        return Box, fingerprint(value.content)
    return type(value), hex(value) if type(value) is int else repr(value)


zones = st.none() | st.sampled_from([UTC, ZoneInfo("Europe/Berlin"), timezone(timedelta(hours=-3))])
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(st.characters(), max_size=5),
    st.sampled_from(["$t", "v", Colour.RED, Access.READ | Access.WRITE, Access(0), Path("a/b")]),
    st.binary(max_size=5),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.complex_numbers(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times(timezones=zones),
    st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=zones),
    st.timedeltas(),
)
values = st.recursive(
    keys | st.floats() | st.sets(keys) | st.frozensets(keys),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(deque),
        st.dictionaries(keys, inner),
        st.dictionaries(st.sampled_from(["$t", "v", "a"]), inner),
        st.builds(Point, inner, inner),
        st.builds(Box, inner),
    ),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=4 * settings().max_examples)
@given(values)
def test_a_value_comes_back_equal_and_of_the_same_type(value):
    assert fingerprint(loads(dumps(value).encode().decode())) == fingerprint(value)


@pytest.mark.parametrize(
    "value",
    [
        {1: 2},
        Point(1, (2,)),
        {"$t": "tuple", "v": [1]},
        pytest.param(10**5000, id="a long int"),
        bytearray(b"a"),
        range(1, 9, 2),
        PureWindowsPath("C:/a"),
        OrderedDict(b=1, a=2),
        Counter("aab"),
        defaultdict(list, a=[1]),
        Price(3),
        Order(orderId=1, total=Decimal("1.10"), extra=(1, 2)),
        Link(url="https://example.com/a"),
    ],
)
def test_a_step_gives_the_same_value_on_first_run_and_replay(value):
    seen = []

    def body(ctx):
        seen.append(ctx.step(lambda: value))
        ctx.wait(1)

    result_of(body)
    assert [fingerprint(each) for each in seen] == [fingerprint(value)] * 2


def test_json_values_are_stored_as_compact_json():
    assert dumps({"a": [1, 2.5, None, True, "é"]}) == '{"a":[1,2.5,null,true,"é"]}'


def local_instance():
    @dataclass
    class Local:
        pass

    return Local()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (object(), "cannot store a builtins.object"),
        (type("Text", (str,), {})("a"), "cannot store"),
        (type("Table", (dict,), {})(), "cannot store"),
        (defaultdict(lambda: 1), "factory"),
        (local_instance(), "defined inside a function"),
        (nested(101), "may nest 100 deep"),
    ],
)
def test_what_would_change_is_refused(value, reason):
    with pytest.raises(SerializationError, match=reason):
        dumps(value)


def test_a_value_that_contains_itself_is_refused():
    (loop := []).append(loop)
    with pytest.raises(SerializationError, match="contain itself"):
        dumps(loop)
    assert loads(dumps(nested(100))) == nested(100)


@pytest.mark.parametrize(
    ("tag", "name", "reason"),
    [
        ("dataclass", "this:Zen", "Add `import this`"),
        ("dataclass", "subprocess:Popen", "is not one"),
        ("enum", "builtins:eval", "the class eval is gone from builtins"),
        ("pickle", "builtins:int", "tag 'pickle' is unknown"),
    ],
)
def test_decoding_imports_nothing_and_builds_only_known_kinds(tag, name, reason):
    with pytest.raises(SerializationError, match=reason):
        loads(json.dumps({"$t": tag, "v": [name, {}]}))
    assert "this" not in sys.modules


def test_a_renamed_class_is_reported_as_gone():
    stored = dumps(Price(1)).replace("Price", "Quote")
    with pytest.raises(SerializationError, match="the class Quote is gone from") as caught:
        loads(stored)
    assert "import" not in str(caught.value)


def test_a_field_added_since_gets_its_default():
    stored = json.loads(dumps(Price(1)))
    del stored["v"][1]["notes"]
    assert loads(json.dumps(stored)) == Price(1)
    del stored["v"][1]["cents"]
    with pytest.raises(SerializationError, match="has no cents"):
        loads(json.dumps(stored))


def test_json_of_a_type_is_untagged_and_validated():
    serde = Json(list[Order])
    text = serde.dumps([Order(orderId=1, total=Decimal("2.50"))])
    assert json.loads(text) == [{"orderId": 1, "total": "2.50", "extra": None}]
    assert serde.loads(text)[0].total == Decimal("2.50")
    with pytest.raises(SerializationError, match=r"0\.orderId: Field required"):
        serde.loads("[{}]")


def test_the_handlers_result_is_plain_json():
    value = [
        Box(Decimal("1.10")),
        {3, 1},
        Point(b"a"),
        Colour.RED,
        Order(orderId=1),
        {1: Path("a")},
    ]
    assert result_of(lambda ctx: value) == [
        {"content": "1.10"},
        [1, 3],
        ["YQ==", 0],
        "red",
        {"orderId": 1, "total": "0", "extra": None},
        {"1": "a"},
    ]
