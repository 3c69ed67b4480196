"""An instance of a user's class is equal in another process, or is refused when it is stored."""

import dataclasses
import json
import os
import time
from collections import namedtuple
from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar
from weakref import WeakKeyDictionary

import pydantic
import pytest
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st

from durable_core import Json, SerializationError, StepError
from durable_core.extend.hosts import DEFAULT_SERDE, PLAIN_JSON
from support.processes import python, write

dumps, loads = DEFAULT_SERDE.dumps, DEFAULT_SERDE.loads
T = TypeVar("T")

PRELUDE = """
import dataclasses, datetime, decimal, enum, json, sys, typing, pydantic
from typing import Generic, Literal, NamedTuple, TypeVar
from durable_core.extend.hosts import DEFAULT_SERDE as serde
T = TypeVar("T")

def view(v):
    if isinstance(v, pydantic.BaseModel):
        return type(v).__name__, view(vars(v)), sorted(v.model_fields_set), v.__pydantic_private__
    if isinstance(v, dict):
        return {k: view(each) for k, each in v.items()}
    if isinstance(v, list | tuple):
        return type(v).__name__, [view(each) for each in v], view(getattr(v, "__dict__", None))
    if dataclasses.is_dataclass(v):
        return type(v).__name__, view(v.a), getattr(v, "extra", None), getattr(v, "calls", None)
    return repr(v)
"""
# For each kind of class: its definition, and how to make one around the value `{0}`.
KINDS = {
    "dataclass": ("@dataclasses.dataclass\nclass C:\n a: object", "C({0})"),
    "frozen": ("@dataclasses.dataclass(frozen=True, slots=True)\nclass C:\n a: object", "C({0})"),
    "post_init": (
        "@dataclasses.dataclass\nclass C:\n a: object\n def __post_init__(s): s.a = [s.a]",
        "C({0})",
    ),
    "slotted subclass": (
        "@dataclasses.dataclass\nclass C_:\n a: object\nclass C(C_):\n __slots__ = ['extra']\n"
        " def __init__(s, a): s.a, s.extra = a, 7",
        "C({0})",
    ),
    "namedtuple subclass": (
        "class C_(NamedTuple):\n a: object\nclass C(C_):\n def __init__(s, a): s.extra = 7",
        "C({0})",
    ),
    "enum": ("class C(enum.IntFlag):\n X = 1\n Y = 2", "[C.X | C.Y, {0}]"),
    "model": (
        "class C(pydantic.BaseModel):\n a: object\n b: list = []\n _p: int = 0\n"
        " def model_post_init(s, _): s.b.append(1); s._p += 1",
        "C(a={0})",
    ),
    "root model": ("class C(pydantic.RootModel[object]): pass", "C({0})"),
    "generic": ("class C(pydantic.BaseModel, Generic[T]):\n a: T", "C[object](a={0})"),
    "generic of generic": (
        "class C(pydantic.BaseModel, Generic[T]):\n a: T\n b: object = None",
        "C[list[C[int | None]]](a=[{{'a': 1}}], b={0})",
    ),
    "with a URL": (
        "class C(pydantic.BaseModel, Generic[T]):\n a: pydantic.HttpUrl\n b: T | None = None",
        "[C[Literal['x']](a='http://a.b'), {0}]",
    ),
}
leaves = st.sampled_from(["1", "'x'", "(1.5, None)", "decimal.Decimal('1.10')", "{'k': b'v'}"])
chains = st.tuples(st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=4), leaves)


@pytest.mark.slow
@settings(max_examples=max(3, settings().max_examples // 30))
@given(st.lists(chains, min_size=25, max_size=25))
def test_generated_classes_are_equal_in_another_process(tmp_path_factory, chains):
    source, values = PRELUDE, []
    for kinds, value in [*chains, (sorted(KINDS), "0")]:
        for kind in kinds:
            name = f"K{len(source)}"
            definition, make = (text.replace("C", name) for text in KINDS[kind])
            source += definition + "\n"
            value = make.format(value)
        values.append(value)
    source += f"def make(): return [{', '.join(values)}]\n"
    write((folder := tmp_path_factory.mktemp("classes")) / "app.py", source)

    store = "from app import *; open('stored', 'w').write(serde.dumps(v := make())); print(view(v))"
    read = "from app import *; print(view(serde.loads(open('stored').read())))"
    writer, reader = (python("-c", program, cwd=folder) for program in (store, read))
    assert (reader.returncode, reader.stdout) == (0, writer.stdout), writer.stderr + reader.stderr


class Page(pydantic.BaseModel, Generic[T]):
    rows: list[T]


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr


def test_a_parametrised_model_of_the_first_format_is_read():
    state = {"fields": {"rows": []}, "set": ["rows"], "extra": None, "private": None}
    stored = {"$t": "model", "v": [f"{__name__}:Page[dict[str, Union[Login, NoneType]]]", state]}
    assert loads(json.dumps(stored)) == Page(rows=[])
    stored["v"][0] = f"{__name__}:Page[Login]"
    assert type(loads(json.dumps(stored))) is Page[Login]


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: Page[Annotated[int, pydantic.Field(gt=5)]](rows=[]), "Give it a name"),
        (lambda: Page[pydantic.create_model("Lost")](rows=[]), "top of its module"),
        (lambda: namedtuple("Lost", "a")(1), "top of its module"),
        (lambda: dataclasses.make_dataclass("Lost", ["a"])(1), "top of its module"),
    ],
)
def test_a_class_that_no_other_process_could_find_is_refused(make, remedy):
    with pytest.raises(SerializationError, match=remedy):
        dumps(make())


Row = namedtuple("Record", "a")


def test_a_class_under_another_name_is_found():
    assert loads(f'{{"$t":"namedtuple","v":["{__name__}:Record",{{"a":1}}]}}') == Row(1)
    assert type(loads(dumps(Page[Literal[1]](rows=[1])))) is Page[Literal[1]]


class Cents:
    def __init__(self, where):
        self.where = where

    def __get__(self, instance, owner=None):
        return 0 if instance is None else self.where(instance)["price"]

    def __set__(self, instance, value):
        self.where(instance)["price"] = 100 * value


ELSEWHERE = WeakKeyDictionary()


@dataclasses.dataclass
class Item:
    price: Cents = Cents(vars)


@dataclasses.dataclass(eq=False)
class OddItem:
    price: Cents = Cents(lambda item: ELSEWHERE.setdefault(item, {}))


def test_a_descriptor_does_not_change_its_field_again():
    assert loads(dumps(Item(2))).price == 200
    with pytest.raises(SerializationError, match="has a descriptor"):
        dumps(OddItem(2))


class Declined(StepError):
    pass


def test_an_errors_own_attributes_are_kept():
    (error := Declined("no")).code = 402
    assert loads(dumps(error)).code == 402


class Grown(pydantic.BaseModel):
    old: int
    optional: list = pydantic.Field(default_factory=list)
    _cache: dict = pydantic.PrivateAttr(default_factory=dict)
    _double: int

    def model_post_init(self, _):
        self._double = 2 * self.old


class Wanting(pydantic.BaseModel):
    _client: object


@dataclasses.dataclass
class Derived:
    total: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.total = 1


def test_a_class_that_has_grown_gives_a_whole_object_or_a_clear_error():
    def read(name, **fields):
        state = {"fields": fields, "set": list(fields), "extra": None, "private": None}
        return loads(json.dumps({"$t": "model", "v": [f"{__name__}:{name}", state]}))

    assert read("Grown", old=2) == Grown(old=2)
    with pytest.raises(SerializationError, match="Grown has no old"):
        read("Grown")
    with pytest.raises(SerializationError, match="Wanting has no _client"):
        read("Wanting")
    with pytest.raises(SerializationError, match="Derived has no total"):
        loads(json.dumps({"$t": "dataclass", "v": [f"{__name__}:Derived", {}]}))


class OpenLogin(Login):
    @pydantic.field_serializer("token")
    def reveal(self, token):
        return token.get_secret_value()


@pytest.mark.parametrize("serde", [Json(list[Login]), PLAIN_JSON, DEFAULT_SERDE])
def test_a_secret_is_never_stored_as_asterisks(serde):
    with pytest.raises(SerializationError, match="SecretStr"):
        serde.dumps([Login(token="dummy")])


def test_the_remedy_for_a_secret_works():
    for serde in (Json(OpenLogin), PLAIN_JSON):
        assert serde.dumps(OpenLogin(token="du**y")) == '{"token":"du**y"}'


def test_a_time_in_a_zone_from_dateutil_is_stored(monkeypatch):
    monkeypatch.setitem(os.environ, "TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    try:
        for zone in (tz.tzlocal(), tz.gettz("Europe/Berlin"), tz.tzstr("EST5EDT")):
            moment = datetime(2026, 7, 1, 12, tzinfo=zone)
            assert loads(dumps(moment)).isoformat() == moment.isoformat()
    finally:
        monkeypatch.undo()
        time.tzset()
