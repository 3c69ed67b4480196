"""Items that the kernel cannot watch, and the surroundings that any item may read."""

import decimal
import os
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_map
from durable_local._cache.dependencies import CallInfo
from durable_local._cache.events import Action
from durable_local._cache.running import item_threads
from durable_local._cache.watch import audit

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
BOTH_KINDS = pytest.mark.parametrize(
    "workers", [dp.Threads(2), dp.Processes(1)], ids=["threads", "processes"]
)


@pytest.fixture
def define(new_module):
    """Return a maker of functions whose results tell when they were computed."""

    def make(expression, setup=""):
        header = "import os, sys, time\nfrom pathlib import Path\n"
        body = f"def f(item):\n    return {expression}, time.time_ns()\n"
        return new_module("subject", f"{header}{setup}\n{body}").f

    return make


def run(fn, workers=None, item="a", **options):
    [result] = cached_map(fn, [item], workers=workers or dp.Threads(2), **options)
    return result


@pytest.fixture
def reader():
    """Return a reader for which the test's own thread is running an item."""
    opened = audit.open_reader(CallInfo("test", "/store", os.getcwd(), "", "threads", ()))
    audit.file_tests.release("test")
    item_threads.add(threading.get_ident())
    yield opened
    item_threads.clear()


def actions_on(name, reader):
    return [event.action for event in reader.take() if event.path.endswith(f"/{name}")]


def test_each_use_of_a_file_is_reported(reader):
    for mode in ("w", "a", "r+", "r"):
        open("x", mode).close()
    os.truncate("x", 0)
    os.chmod("x", 0o600)
    os.link("x", "y")
    os.rename("x", "z")
    os.symlink("z", "x")
    os.remove("x")
    os.mkdir("x")
    os.listdir("x")
    expected = """REPLACE APPEND UPDATE READ UPDATE SET_METADATA HARD_LINK RENAME MAKE_SPECIAL
        REMOVE MAKE_FOLDER LIST"""
    assert [action.name for action in actions_on("x", reader)] == expected.split()


@pytest.mark.parametrize("is_item", [True, False])
def test_only_another_items_thread_is_concurrent(reader, is_item):
    def touch():
        if is_item:
            item_threads.add(threading.get_ident())
        open("x", "w").close()

    thread = threading.Thread(target=touch)
    thread.start()
    thread.join()
    [event] = [event for event in reader.take() if event.path.endswith("/x")]
    assert event.is_concurrent is is_item


def test_an_import_reports_only_what_top_level_code_does(monkeypatch, reader):
    Path("loads_data.py").write_text("open('x', 'w').close()")
    monkeypatch.syspath_prepend(os.getcwd())
    reader.take()
    __import__("loads_data")
    del sys.modules["loads_data"]
    [event] = reader.take()
    assert event.path.endswith("/x")
    assert event.is_importing


def test_a_connection_is_reported(reader):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reader.take()
        socket.create_connection(server.getsockname()).close()
    assert Action.NETWORK in [event.action for event in reader.take()]


@pytest.mark.slow
def test_a_file_that_python_reads_on_a_thread_counts(define):
    fn = define("Path(item).read_text()")
    Path("a").write_text("1")
    assert run(fn) == run(fn)
    Path("a").write_text("22")
    assert run(fn)[0] == "22"


UNSEEN = {
    "calls os.path.exists": ("os.path.exists(item)", ""),
    "calls pathlib.Path.is_file": ("Path(item).is_file()", ""),
    "calls os.stat": ("ask('.').st_mode", "from os import stat as ask"),
    "calls os.system": ("os.system('true')", ""),
    "uses sqlite3": ("g()", "def g():\n    import sqlite3"),
    "uses pytest": ("pytest.__name__", "import pytest"),
}


@pytest.mark.parametrize("phrase", UNSEEN)
def test_unseen_io_is_reused_only_under_inputs(define, capfd, phrase):
    fn = define(*UNSEEN[phrase])
    first = run(fn)
    assert f"it {phrase} where its reads cannot be watched" in capfd.readouterr().err
    second = run(fn)
    assert second != first
    assert run(fn, inputs=[]) == second


def test_an_items_own_library_counts(define):
    fn = define("1")
    assert run(fn, item=pytest.ExitCode.OK) != run(fn, item=pytest.ExitCode.OK)


def test_code_that_only_computes_needs_no_keyword(define):
    fn = define("float(numpy.linalg.norm([3, 4]))", "import numpy")
    assert run(fn) == run(fn)


@BOTH_KINDS
@pytest.mark.parametrize("read", ["os.getenv(item + 'B')", "os.environb.get(b'aB')"])
def test_only_the_variable_that_was_read_counts(define, monkeypatch, workers, read):
    fn = define(read)
    first = run(fn, workers)
    monkeypatch.setenv("UNRELATED", "1")
    assert run(fn, workers) == first
    monkeypatch.setenv("aB", "1")
    assert run(fn, workers, ignore=["aB"]) == first
    assert run(fn, workers)[0] in ("1", b"1")


@pytest.mark.parametrize("read", ["dict(os.environ).get('X')", "os.popen('echo $X').read()"])
def test_the_whole_environment_counts_but_for_terminal_and_threads(define, monkeypatch, read):
    fn = define(read)
    first = run(fn, dp.Processes(1))
    monkeypatch.setenv("TMUX_PANE", "%77")
    assert run(fn, dp.Processes(2)) == first
    monkeypatch.setenv("X", "new")
    assert "new" in run(fn, dp.Processes(1))[0]


def test_a_library_that_copies_the_environment_on_import_is_harmless(monkeypatch, define):
    fn = define("g()", "def g():\n    import numpy.testing")
    first = run(fn, dp.Processes(1))
    monkeypatch.setenv("UNRELATED", "1")
    assert run(fn, dp.Processes(1)) == first


def test_the_store_holds_no_value_of_a_variable(define, monkeypatch):
    monkeypatch.setenv("TOKEN", "very-secret")
    run(define("len(os.environ['TOKEN']), len(os.environ.copy())"))
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"TOKEN" in stored
    assert b"very-secret" not in stored


@BOTH_KINDS
def test_arguments_count_when_they_are_parsed(define, monkeypatch, workers):
    fn = define("argparse.ArgumentParser().parse_known_args()[1]", "import argparse")
    monkeypatch.setattr(sys, "argv", ["program", "1"])
    assert run(fn, workers) == run(fn, workers)
    sys.argv[1] = "2"
    assert run(fn, workers)[0] == ["2"]


def test_the_caller_is_left_as_it_was(define):
    def surroundings():
        return [sys.argv, os.stat, type(os.environ), *vars(type(os.environ)).values()]

    before = surroundings()
    run(define("sys.argv[0], os.getenv('X')"))
    assert list(map(id, surroundings())) == list(map(id, before))


@pytest.mark.slow
def test_only_settings_that_can_change_a_result_count(define, monkeypatch):
    fn = define("1")
    with warnings.catch_warnings():
        warnings.resetwarnings()
        first = run(fn)
        warnings.simplefilter("ignore", UserWarning)
        monkeypatch.setattr(sys, "argv", ["other", "words"])
        assert run(fn) == first
        warnings.simplefilter("error", RuntimeWarning)
        second = run(fn)
        assert second != first
        with decimal.localcontext(prec=5):
            assert run(fn) != second


@pytest.mark.slow
def test_a_variable_that_is_read_on_import_counts():
    Path("config.py").write_text("import os\nos.environ.get('MODE')\ndef f(item): return item")
    program = "import config, durable_local; durable_local.cached_map(config.f, [1])"

    def report(mode):
        command = [sys.executable, "-c", program]
        variables = os.environ | {"MODE": mode}
        return subprocess.run(command, env=variables, capture_output=True, text=True).stderr

    report("1")
    assert "the environment variable MODE changed" in report("2")


@pytest.mark.parametrize("test", ["os.path.exists(item)", "glob.glob(item)"])
def test_a_file_that_is_tested_for_and_may_be_read_unseen_counts_by_its_content(define, test):
    f = define(f"{test}, duckdb.__name__", "import duckdb, glob")
    Path("a").write_text("one")
    first = run(f, inputs=[])
    os.utime("a", (1, 1))
    assert run(f, inputs=[]) == first
    Path("a").write_text("two")
    os.utime("a", (1, 1))
    assert run(f, inputs=[]) != first


def test_another_threads_unfinished_output_does_not_count(new_module):
    source = """
import os, sqlite3, threading, time
BEGUN, WRITTEN, STORED = (threading.Event() for _ in range(3))
def f(item):
    if item == "writer":
        assert BEGUN.wait(60)
        open("partial", "w").close()
        WRITTEN.set()
        assert STORED.wait(60)
        os.replace("partial", "whole")
    elif item == "bystander":
        BEGUN.set()
        assert WRITTEN.wait(60)
    else:
        STORED.set()
    return sqlite3.__name__, time.time_ns()
"""
    f = new_module("subject", source).f
    items = ["writer", "bystander", "last"]
    options = {"workers": dp.Threads(2), "inputs": [], "ignore": ["BEGUN", "WRITTEN", "STORED"]}
    first = cached_map(f, items, **options)
    assert cached_map(f, items[1:2], **options) == first[1:2]


def test_a_lock_does_not_make_a_files_time_count(define):
    f = define("Path(item).read_text(), LOCK.locked()", "import threading\nLOCK = threading.Lock()")
    Path("a").write_text("one")
    first = run(f)
    os.utime("a", (1, 1))
    assert run(f) == first
