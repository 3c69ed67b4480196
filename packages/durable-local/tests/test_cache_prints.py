"""What counts for a function before it runs: its definitions, its data, and what it has open."""

import importlib
import marshal
import sqlite3
import sys
import textwrap
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_map
from durable_local._changes.description import Description
from durable_local._changes.items import ItemWalker
from support.processes import python

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREAD = dp.Threads(1)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that imports a text afresh, as the module `subject`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source, name="subject"):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in ("subject", "plugin"):
        sys.modules.pop(name, None)


def describe(fn, ignore=()):
    return Description(fn, {}, ignore)


# Each is a module, a text in it, that text's replacement, and the name of what then changes.
EDITS = {
    "validator": (
        """
        import pydantic
        class Row(pydantic.BaseModel):
            city: str
            land: str
            @pydantic.field_validator("city")
            def upper(cls, text): return text.upper()
        def f(n): return Row(city="a", land="b")
        """,
        '("city")',
        '("city", "land")',
        "Row",
    ),
    "enum order": (
        "import enum\nclass Size(enum.Enum):\n    S = 1; L = 2\ndef f(n): return list(Size)",
        "S = 1; L = 2",
        "L = 2; S = 1",
        "Size",
    ),
    "class annotation": ("class Row:\n    x: int\ndef f(n): return Row", "int", "str", "Row"),
    "special attribute": ("class Row:\n    __key__ = 1\ndef f(n): return Row", "1", "2", "Row"),
    "field metadata": (
        """
        import dataclasses
        @dataclasses.dataclass
        class Row:
            x: int = dataclasses.field(metadata={"unit": "m"})
        def f(n): return dataclasses.fields(Row)
        """,
        '"m"',
        '"km"',
        "Row",
    ),
    "annotation": ("def g(x: int): ...\ndef f(n): return g", "int", "str", "g"),
    "quoted annotation": ("Id = int\ndef f(n: 'Id'): ...", "int", "str", "Id"),
    "bare statement": (
        "import re\nre.compile('a')\ndef f(n): return n",
        "'a'",
        "'b'",
        "a top-level statement of subject",
    ),
    "prompt": ("def g(): 'ten'\ndef f(n): return g.__doc__", "ten", "six", "the docstring of g"),
    "query": ("LIMIT = 3\ndef f(df): return df.query('x < @LIMIT')", "3", "4", "LIMIT"),
    "query in a global": (
        "LIMIT = 3\nQUERIES = ['x < @LIMIT']\ndef f(df): return df.query(QUERIES[0])",
        "3",
        "4",
        "LIMIT",
    ),
    "replacement scan": (
        "import numpy\nsales = numpy.ones(3)\ndef f(db): return db.sql('FROM sales')",
        "3",
        "4",
        "sales",
    ),
    "formula": ("def g(x): return 3\ndef f(smf): return smf.ols('y ~ g(x)')", "3", "4", "g"),
    "eval": ("_LIMIT = 3\ndef f(text): return eval(text)", "3", "4", "_LIMIT"),
    "client": (
        "import httpx\nC = httpx.Client(base_url='http://127.0.0.1:9/a')\ndef f(n): return C",
        "9/a",
        "9/b",
        "C",
    ),
    "unreadable object": (
        "import zlib\nPACKER = zlib.compressobj(3)\ndef f(n): return PACKER",
        "3",
        "4",
        "the statement that makes PACKER",
    ),
    "argument of an unreadable object": (
        "import zlib\nLEVEL = 3\nPACKER = zlib.compressobj(LEVEL)\ndef f(n): return PACKER",
        "3",
        "4",
        "LEVEL",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EDITS)
def test_an_edit_is_named_and_a_comment_is_no_edit(case, load):
    source, old, new, name = EDITS[case]
    source = textwrap.dedent(source)
    before = describe(load(source).f)
    commented = describe(load(f"# A note.\n\ndef unrelated(): ...\n{source}").f)
    after = describe(load(source.replace(old, new)).f)
    if case != "eval":  # It could name any function.
        assert commented.names_changed(before.parts) == []
    assert name in after.shorten(after.names_changed(before.parts)).split(", ")


def test_a_docstring_that_nothing_reads_does_not_count(load):
    source = "def g(): 'one'\nclass Row: 'one'\ndef f(n):\n    'one'\n    return g(), Row()"
    assert describe(load(source).f).digest == describe(load(source.replace("one", "two")).f).digest


def test_the_order_of_functions_and_methods_does_not_count(load):
    first = "def g(): ...\nclass A:\n def a(s): ...\n def b(s): ...\ndef f(n): return g, A"
    second = "def f(n): return g, A\nclass A:\n def b(s): ...\n def a(s): ...\ndef g(): ..."
    assert describe(load(first).f).digest == describe(load(second).f).digest


def test_a_variable_of_a_module_that_is_looked_up_by_name_counts(load):
    plugin = load("LIMIT = 3", "plugin")
    f = load("import importlib\ndef f(name): return importlib.import_module(name).LIMIT").f
    before = describe(f)
    plugin.LIMIT = 4
    assert describe(f).names_changed(before.parts) == ["plugin.LIMIT"]


@pytest.mark.parametrize(
    "source",
    [
        "THING = (n for n in [1])",
        "import zlib\nTHING = {}\ndef fill(): THING[0] = zlib.compressobj()\nfill()",
        "import zlib\ndef make():\n global THING\n THING = zlib.compressobj()\nmake()",
    ],
)
def test_what_no_statement_explains_is_named_and_can_be_ignored(source, load):
    f = load(f"{source}\ndef f(n): return THING").f
    (doubt,) = describe(f).doubts
    assert "in THING" in doubt
    assert "ignore" in doubt
    assert describe(f, ["THING"]).doubts == set()
    assert describe(f, ["subject.THING"]).doubts == set()
    assert describe(f, ["other.THING"]).doubts == {doubt}


def test_ignored_parameters_do_not_count_however_they_are_bound():
    def make(value):
        def by_position(verbose, n):
            return n

        def by_default(n, verbose=value):
            return n

        def by_closure(n):
            return verbose

        verbose = value
        return [
            partial(by_position, value),
            partial(by_position, verbose=value),
            by_default,
            by_closure,
        ]

    for quiet, loud in zip(make(False), make(True), strict=True):
        assert describe(quiet).digest != describe(loud).digest
        assert describe(quiet, ["verbose"]).digest == describe(loud, ["verbose"]).digest


def test_the_content_of_an_open_file_counts_but_not_that_of_a_log():
    Path("in.txt").write_text("a")
    with open("in.txt") as source, open("log.txt", "a") as log:
        before = describe(lambda n: (source, log))
        Path("in.txt").write_text("b")
        print("more", file=log, flush=True)
        after = describe(lambda n: (source, log))
    assert after.names_changed(before.parts) == ["the file in.txt"]


@pytest.mark.parametrize("name", ["data.db", ":memory:"])
def test_the_database_of_an_open_connection_counts(name):
    with closing(sqlite3.connect(name, isolation_level=None)) as connection:
        connection.execute("CREATE TABLE t (x)")
        before = describe(lambda n: connection)
        assert before.doubts == set()
        assert describe(lambda n: connection).digest == before.digest
        connection.execute("INSERT INTO t VALUES (zeroblob(10000))")
        assert describe(lambda n: connection).digest != before.digest


def test_a_lock_holds_no_data():
    first, second = (partial(print, threading.Lock()) for _ in range(2))
    assert describe(first).digest == describe(second).digest
    assert describe(first).doubts == set()


class Counted:
    reads = 0

    def __reduce__(self):
        Counted.reads += 1
        return list, ([0] * 100,)


def test_an_object_that_items_share_is_read_once(monkeypatch):
    monkeypatch.setattr(Counted, "reads", 0)
    shared = Counted()
    walker = ItemWalker({})
    with walker.sharing():
        texts = [walker.describe_item((shared, n)) for n in range(3)]
    assert Counted.reads == 1
    assert texts == [walker.describe_item((shared, n)) for n in range(3)]


def test_plain_data_that_items_share_is_hashed_once(monkeypatch):
    hashed = []
    dumps = marshal.dumps
    monkeypatch.setattr(marshal, "dumps", lambda *given: hashed.append(1) or dumps(*given))
    shared = list(range(1000))
    walker = ItemWalker({})
    with walker.sharing():
        for n in range(3):
            walker.describe_item((shared, n))
    assert len(hashed) == 1


def test_every_item_that_shares_a_doubtful_object_is_in_doubt():
    shared = [(n for n in [1]), "x" * 60]
    walker = ItemWalker({})
    with walker.sharing():
        doubts = [walker.describe_item(item)[1] for item in [(shared, 0), (shared, 1), 2]]
    assert [bool(found) for found in doubts] == [True, True, False]


def test_a_list_that_is_handed_out_again_is_read_again():
    walker = ItemWalker({})
    numbers = list(range(100))
    before, _ = walker.describe_item(numbers)
    numbers[0] = -1
    assert walker.describe_item(numbers)[0] != before


def test_a_global_that_an_item_names_in_a_query_counts(load):
    module = load("LIMIT = 3\ndef f(text): return TABLE.query(text)")
    function = describe(module.f)
    before, _ = ItemWalker({}).describe_item("x < @LIMIT", function)
    module.LIMIT = 4
    assert ItemWalker({}).describe_item("x < @LIMIT", function)[0] != before


def logged(fn):
    def wrapper(word):
        return fn(word)

    return wrapper


@logged
def measure(word):
    return len(word)


@logged
def shout(word):
    return word.upper()


@pytest.mark.parametrize(
    ("first", "second"), [(measure, shout), (lambda word: len(word), lambda word: word.upper())]
)
def test_allow_stale_never_gives_one_function_the_results_of_another(first, second):
    cached_map(first, ["ab"], workers=THREAD, inputs=[])
    assert cached_map(second, ["ab"], workers=THREAD, inputs=[], allow_stale=True) == ["AB"]


def test_allow_stale_tells_two_scripts_apart():
    source = """
import durable_local, durable_parallel as dp
def f(n): return n + {}
print(durable_local.cached_map(f, [1], workers=dp.Threads(1), inputs=[], allow_stale=True))
"""
    Path("one.py").write_text(source.format(1))
    Path("two.py").write_text(source.format(2))
    assert python("one.py").stdout == "[2]\n"
    assert python("two.py").stdout == "[3]\n"


@pytest.mark.slow
def test_a_worker_gets_the_scripts_variable_that_a_query_names():
    source = """
import durable_local, pandas as pd
LIMIT = {}
def f(n): return len(pd.DataFrame({{"x": range(n)}}).query("x < @LIMIT"))
print(durable_local.cached_map(f, [10]))
"""
    for limit in (3, 7):
        Path("job.py").write_text(source.format(limit))
        assert python("job.py").stdout == f"[{limit}]\n"


def digest_with_plugin(load, source, value):
    load(f"import sys\nitself = sys.modules[__name__]\nused = 0\nother = {value}", "plugin")
    return describe(load(source).f).digest


def test_getattr_on_an_object_leaves_a_modules_other_variables_out(load):
    source = "import plugin\ndef f(row): return getattr(row, row.column) + plugin.used"
    assert digest_with_plugin(load, source, 1) == digest_with_plugin(load, source, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "import plugin\ndef f(n): return getattr(plugin, n)",
        "import plugin\ndef f(n): return getattr(plugin.itself, n)",
        "import plugin\ndef f(n): return getattr(getattr(plugin, 'itself'), n)",
        "def f(n):\n    import plugin as p\n    return getattr(p, n.name)",
        "def f(n):\n    from plugin import itself as p\n    return getattr(p, n)",
        "import plugin\nclass A:\n    m = plugin\ndef f(n): return getattr(getattr(A, n[0]), n[1])",
        "import plugin\nHELD = [plugin]\ndef f(n): return getattr(HELD[0], n)",
        "import sys\ndef f(n): return getattr(sys.modules[n[0]], n[1])",
    ],
)
def test_a_module_that_getattr_can_be_given_counts_whole(load, source):
    assert digest_with_plugin(load, source, 1) != digest_with_plugin(load, source, 2)


def test_a_compiled_function_brings_in_its_library(load):
    subject = load("from numpy.random import default_rng\ndef f(n): return default_rng(n)")
    assert "numpy" in describe(subject.f).libraries
