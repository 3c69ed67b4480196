"""Which files a cached result depends on, and which edits leave it alone."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import joblib
import pytest

import durable_parallel as dp
from durable_local import RunnerError, cached_imap, cached_map, register_joblib
from durable_local._cache.dependencies import CallInfo, Observed, Work
from durable_local._cache.events import Action, Event, Identity
from durable_local._cache.files import hashes, sightings
from durable_local._cache.files.checker import FileChecker
from durable_local._cache.files.observer import FileObserver
from durable_local._cache.files.patterns import Ignored
from durable_local._cache.table import Table
from support import ONE

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
watched = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can watch a worker.")


def write(name, text="a"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def let_files_age():
    """Wait until the clock can tell the files that were just written from later versions."""
    with tempfile.NamedTemporaryFile() as newest:
        identity = Identity.of(newest.name)
    while sightings.is_young(identity, time.time_ns()):
        time.sleep(0.002)


def stamped(fn, item):
    return fn(item), time.time_ns()


class Map:
    """Runs one function again and again, and tells which items were computed."""

    def __init__(self, fn, items, **options):
        self.fn = partial(stamped, fn)
        self.items = items
        self.options = options
        self.stamps = {}
        self.computed()

    def computed(self):
        let_files_age()
        found = cached_map(self.fn, self.items, workers=ONE, **self.options)
        self.results = [result for result, _ in found]
        stamps = {item: stamp for item, (_, stamp) in zip(self.items, found, strict=True)}
        computed = [item for item in self.items if stamps[item] != self.stamps.get(item)]
        self.stamps |= stamps
        return computed


def read(name):
    return Path(name).read_text()


@watched
def test_a_file_counts_by_its_content(capsys):
    write("left", "L")
    write("right", "R")
    for name in ("left", "right"):
        os.utime(name, (1e9, 1e9))
    reads = Map(read, ["left", "right"])

    os.rename("left", "spare")
    os.rename("right", "left")
    os.rename("spare", "right")
    assert reads.computed() == ["left", "right"]
    assert reads.results == ["R", "L"]
    assert "left changed" in capsys.readouterr().err

    write("left", "R")
    assert reads.computed() == []


@watched
def test_a_test_for_existence_does_not_depend_on_the_content():
    tests = Map(lambda name: os.path.exists(name), ["flag"])
    write("flag")
    assert tests.computed() == ["flag"]
    write("flag", "longer")
    assert tests.computed() == []
    os.remove("flag")
    assert tests.computed() == ["flag"]


@watched
def test_times_count_where_the_code_asks_for_them():
    def read_with_time(name):
        with open(name) as file:
            return file.read(), os.fstat(file.fileno()).st_mtime

    write("a")
    reads = Map(read_with_time, ["a"])
    os.utime("a", (5, 5))
    assert reads.computed() == ["a"]
    assert reads.results == [("a", 5)]


@watched
def test_a_listing_counts_by_its_names_and_follows_a_link_to_its_folder():
    write("one/a")
    write("two/b")
    os.symlink("one", "current")
    lists = Map(os.listdir, ["current"])
    write("one/a", "edited")
    write("one/__pycache__/a.pyc")
    assert lists.computed() == []

    write("one/a.tmp")
    lists.options["ignore"] = ["*.tmp"]
    assert lists.computed() == []
    lists.options["ignore"] = []
    assert lists.computed() == ["current"]

    os.remove("current")
    os.symlink("two", "current")
    assert lists.computed() == ["current"]
    assert lists.results == [["b"]]


@watched
def test_another_project_that_shares_the_store_reads_its_own_files(tmp_path, monkeypatch):
    for project in ("first", "second"):
        write(tmp_path / project / "data", project)
        monkeypatch.chdir(tmp_path / project)
        assert cached_map(read, ["data"], workers=ONE, store=tmp_path / "runs.db") == [project]


def export(way):
    os.makedirs("out", exist_ok=True)
    if way == "renamed":
        with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
            file.write("a")
        os.replace(file.name, "out/renamed")
    elif way == "folder":
        shutil.rmtree("out/folder", ignore_errors=True)
        folder = tempfile.mkdtemp(dir="out")
        write(f"{folder}/part")
        os.rename(folder, "out/folder")
    elif way == "scratch":
        with tempfile.TemporaryDirectory() as folder:
            write(f"{folder}/scratch")
            read(f"{folder}/scratch")
    else:
        os.path.exists("out/plain")
        write("out/plain")
        read("out/plain")


@watched
def test_outputs_must_stay_as_they_were_left_however_they_were_written():
    exports = Map(export, ["plain", "renamed", "folder", "scratch"])
    assert exports.computed() == []
    write("out/plain", "edited")
    os.remove("out/renamed")
    assert exports.computed() == ["plain", "renamed"]
    os.remove("out/folder/part")
    assert exports.computed() == ["folder"]


@watched
def test_an_item_that_changes_what_it_has_read_runs_every_time():
    def count(name):
        write(name, str(int(read(name)) + 1))

    write("counter", "0")
    counts = Map(count, ["counter"])
    counts.computed()
    counts.computed()
    assert read("counter") == "3"


@watched
def test_an_output_that_items_share_must_be_as_the_last_call_left_it():
    writes = Map(lambda n: write("latest", str(n)), [1, 2])
    assert writes.computed() == []
    writes.items = [1, 2, 3]
    assert writes.computed() == [3]
    assert writes.computed() == []
    write("latest", "edited")
    assert writes.computed() == [1, 2, 3]


@watched
@pytest.mark.parametrize("items", ["a", "ab", "ac", "cba", "dabc"])
def test_an_output_that_items_share_is_written_again_in_a_call_with_other_items(items):
    def save(text):
        write("latest", text)

    cached_map(save, "abc", workers=1)
    cached_map(save, items, workers=1)
    assert read("latest") == items[-1]


def follow_orders(name):
    """Write the item's name as its file says: `w:latest` overwrites, and `a:latest` appends."""
    for order in read(name).split():
        mode, _, path = order.partition(":")
        with open(path, mode) as file:
            file.write(name)
    with open("ran", "a") as file:
        file.write(name)
    return name


def in_joblib(fn, items, workers, ignore):
    register_joblib()
    with joblib.parallel_config(backend="durable", n_jobs=workers, ignore=ignore):
        return joblib.Parallel()(joblib.delayed(fn)(item) for item in items)


def give_orders(run_map, items, **orders):
    """Change some items' orders, make a call, and return the items that ran."""
    for name, text in orders.items():
        write(name, text)
    write("ran", "")
    let_files_age()
    assert list(run_map(follow_orders, items, workers=1, ignore=["./ran"])) == list(items)
    return read("ran")


@watched
@pytest.mark.parametrize("run_map", [cached_map, cached_imap])
@pytest.mark.parametrize(
    ("orders", "ran", "content"),
    [
        ({"b": "w:latest "}, "bc", "c"),
        ({"c": "w:latest "}, "c", "c"),
        ({"c": ""}, "cb", "b"),
        ({"b": "a:latest"}, "bc", "c"),
    ],
    ids=["a middle writer", "the last writer", "the last writer stops", "an earlier one appends"],
)
def test_a_shared_output_is_left_as_a_loop_leaves_it(run_map, orders, ran, content):
    give_orders(run_map, "abc", a="w:latest", b="w:latest", c="w:latest")
    assert give_orders(run_map, "abc", **orders) == ran
    assert read("latest") == content


@watched
@pytest.mark.parametrize("run_map", [cached_map, cached_imap])
def test_a_reused_item_writes_again_after_a_new_item_before_it(run_map):
    give_orders(run_map, "b", b="w:latest")
    assert give_orders(run_map, "ab", a="w:latest") == "ab"
    assert read("latest") == "b"
    assert give_orders(run_map, "ab") == ""


@watched
def test_reused_items_append_again_after_an_earlier_item_has_emptied_their_log():
    give_orders(cached_map, "bc", b="a:log", c="a:log")
    assert give_orders(cached_map, "abc", a="w:log") == "abc"
    assert read("log") == "abc"


@watched
def test_a_call_is_refused_if_an_item_would_have_to_run_twice():
    give_orders(cached_map, "b", b="w:x w:y")
    with pytest.raises(RunnerError, match="y is not as item 2 left it"):
        give_orders(cached_map, "abc", a="w:x", c="w:y")
    assert sorted(read("ran")) == ["a", "b", "c"]
    give_orders(cached_map, "abc")
    assert read("x") == "b"
    assert read("y") == "c"


@watched
def test_joblib_does_not_return_with_a_reused_tasks_file_overwritten():
    give_orders(in_joblib, "b", b="w:latest")
    write("a", "w:latest")
    try:
        give_orders(in_joblib, "ab")
    except RunnerError:  # Task b may have been looked up before task a had written.
        give_orders(in_joblib, "ab")
    assert read("latest") == "b"


@watched
def test_an_outer_item_is_reused_although_its_inner_items_share_an_output():
    def save(text):
        write("latest", text)

    def save_all(_):
        cached_map(save, "abc")

    outer = Map(save_all, [1])
    outer.items = [2]
    assert outer.computed() == [2]
    assert outer.computed() == []
    write("latest", "edited")
    assert outer.computed() == [2]


@watched
def test_a_log_may_grow_but_must_keep_its_beginning():
    def log(n):
        with open("log", "a") as file:
            file.write(str(n) * 20_000)

    logs = Map(log, [1, 2])
    log(3)
    assert logs.computed() == []
    write("log", "1" * 20_000 + "x" * 40_000)
    assert logs.computed() == [2]


def total(name):
    with closing(sqlite3.connect(name)) as database:
        return database.execute("SELECT sum(n) FROM numbers").fetchone()[0]


@pytest.mark.slow
@watched
@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_a_database_that_is_only_read_is_a_plain_input(journal_mode):
    with closing(sqlite3.connect("data.db", isolation_level=None)) as database:
        database.execute(f"PRAGMA journal_mode = {journal_mode}")
        database.execute("CREATE TABLE numbers AS SELECT 1 AS n")
    totals = Map(total, ["data.db"])
    assert totals.computed() == []

    # While the writer stays connected, its row may lie only in the -wal file.
    with closing(sqlite3.connect("data.db", isolation_level=None)) as database:
        database.execute("INSERT INTO numbers VALUES (2)")
        assert totals.computed() == ["data.db"]
        assert totals.results == [3]


@watched
def test_a_program_counts_with_the_files_that_it_reads():
    write("tool", "#!/bin/sh\ncat data")
    write("data")
    os.chmod("tool", 0o700)
    runs = Map(lambda name: subprocess.check_output([name]), ["./tool"])
    assert runs.computed() == []
    write("data", "b")
    assert runs.computed() == ["./tool"]
    write("tool", "#!/bin/sh\ncat data data")
    assert runs.computed() == ["./tool"]
    assert runs.results == [b"bb"]


@watched
def test_a_path_that_begins_like_the_stores_counts_until_it_is_ignored():
    write("sweep.csv")
    reads = Map(read, ["sweep.csv"], store="sweep")
    write("sweep.csv", "b")
    assert reads.computed() == ["sweep.csv"]
    write("sweep.csv", "c")
    reads.options["ignore"] = ["sweep.csv"]
    assert reads.computed() == []


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [["data"], ["data/**/*.csv"], ["~/data"], lambda n: ["data"]])
def test_declared_inputs_count_by_their_contents_and_their_matches(inputs, monkeypatch, capsys):
    def is_reused():
        cached_map(abs, [1], inputs=inputs, workers=dp.Threads(1))
        return "reused 1 of 1" in capsys.readouterr().err

    monkeypatch.setenv("HOME", os.getcwd())
    write("data/deep/a.csv")
    assert not is_reused()
    write("data/deep/a.csv")
    assert is_reused()
    write("data/deep/a.csv", "b")
    assert not is_reused()
    write("data/b.csv")
    assert not is_reused()


@pytest.mark.parametrize(
    ("entry", "path", "is_covered"),
    [
        ("logs", "/tmp/project/logs/a/b", True),
        ("logs", "/tmp/project/logs2", False),
        ("*.log", "/tmp/project/deep/a.log", True),
        ("*.log", "/var/a.log", True),
        ("tmp*", "/tmp/project/data", False),
        ("data/*.csv", "/tmp/project/data/deep/a.csv", False),
        ("data/**/[a-c].csv", "/tmp/project/data/deep/a.csv", True),
        ("../other/?", "/tmp/other/a", True),
        ("[z-a]", "/tmp/project/b", False),
        ("", "/tmp/project/a", False),
    ],
)
def test_what_an_entry_of_ignore_covers(entry, path, is_covered):
    call = CallInfo("id", "/store", "/tmp/project", "here", "threads", (entry,))
    assert Ignored(call).covers(path) == is_covered


# The tests below construct their events, to reach moments that a real item cannot be stopped at.

NO_CODE = SimpleNamespace(libraries=(), attribute_names=(), global_names=(), codes=(), variables={})


def new_checker():
    table = Table("runs.db")
    call = CallInfo("id", table.store, os.getcwd(), os.uname().nodename, "threads", ())
    return FileChecker(call, table)


def event(action, name):
    return Event(action, os.path.abspath(name), Identity.of(name), time.time_ns())


def observe(*events, machine=None):
    call = CallInfo("id", "/store", "/elsewhere", machine or os.uname().nodename, "threads", ())
    batches = [[], list(events)]
    reader = SimpleNamespace(take=lambda: batches.pop(0), sees_everything=True)
    observer = FileObserver(call, abs, reader)
    observed = Observed()
    observer.begin_item(Work(0, ""))
    observer.end_item(Work(0, ""), observed)
    return observed


def stored(observed, checker=None):
    checker = checker or new_checker()
    checker.review(observed, NO_CODE)
    checker.end_call()
    return observed.inputs


def changes(states):
    checker = new_checker()
    found = [checker.why_changed(key, state) for key, state in states.items()]
    checker.end_call()
    return [change for change in found if change]


def test_a_file_that_is_edited_before_it_is_hashed_never_matches():
    write("a")
    let_files_age()
    observed = observe(event(Action.READ, "a"))
    write("a", "b")
    states = stored(observed)
    assert changes(states) == ["a changed while it was in use"]
    write("a")
    assert changes(states) == ["a changed while it was in use"]


def test_a_file_that_was_read_in_the_tick_in_which_it_was_written_never_matches():
    checker = new_checker()
    let_files_age()
    write("a")
    reading = event(Action.READ, "a")
    observed = observe(reading._replace(seen_at_ns=reading.before.changed_ns))
    assert changes(stored(observed, checker)) == ["a changed while it was in use"]


@pytest.fixture
def calls(monkeypatch):
    """Counts how often the file `a` is stat-ed and opened."""
    counts = Counter()

    def counted(function, path, *arguments, **options):
        if str(path).endswith("/a"):
            counts[function.__name__] += 1
        return function(path, *arguments, **options)

    monkeypatch.setattr(os, "stat", partial(counted, os.stat))
    monkeypatch.setattr(os, "open", partial(counted, os.open))
    return counts


def test_an_unchanged_file_costs_one_stat_even_after_a_rewrite(calls):
    write("a")
    let_files_age()
    states = stored(observe(event(Action.READ, "a")))
    calls.clear()
    assert changes(states) == []
    assert calls == {"stat": 1}

    write("a")
    let_files_age()
    assert changes(states) == []
    calls.clear()
    assert changes(states) == []
    assert calls == {"stat": 1}


def test_a_young_files_hash_is_not_remembered(calls, monkeypatch):
    monkeypatch.setattr(sightings, "_KERNEL_TICK_NS", 10**12)
    write("a")
    states = stored(observe(event(Action.READ, "a")))
    calls.clear()
    assert changes(states) == []
    assert calls["open"] == 1


def test_a_very_large_file_counts_by_its_identity(calls, monkeypatch):
    monkeypatch.setattr(hashes, "MAX_HASHED_BYTES", 0)
    write("a")
    let_files_age()
    states = stored(observe(event(Action.READ, "a")))
    assert changes(states) == []
    write("a")
    assert changes(states) == ["a changed"]
    assert calls["open"] == 0


def test_a_file_that_is_missing_on_another_machine_never_matches():
    states = stored(observe(event(Action.READ, "a"), machine="another"))
    assert changes(states) == ["a was missing on another machine"]


def test_the_first_use_of_the_network_and_what_went_unseen_are_lasting():
    observed = observe(
        Event(Action.NETWORK, "127.0.0.1:1", seen_at_ns=5 * 10**9),
        Event(Action.NETWORK, "127.0.0.1:2", seen_at_ns=6 * 10**9),
        Event(Action.UNSEEN, "uses pandas"),
    )
    assert observed.lasting == {"network:127.0.0.1:1": "5.0", "unwatched:uses pandas": ""}


def test_a_fifo_is_like_a_socket_and_the_systems_own_files_do_not_count():
    os.mkfifo("pipe")
    names = ["pipe", "/dev/null", "/proc/self/status", "/etc/hosts", "/store.cache/results.db"]
    observed = observe(*(event(Action.READ, name) for name in names))
    assert list(observed.lasting) == [f"network:{os.path.abspath('pipe')}"]
    assert observed.inputs == {}


def test_a_file_of_a_distribution_counts_by_its_version():
    observed = observe(event(Action.READ, pytest.__file__), event(Action.READ, os.__file__))
    assert observed.lasting == {"distribution:pytest": pytest.__version__}
    assert observed.inputs == {}


def test_a_name_in_ignore_that_is_a_variable_does_not_hide_a_folder(new_module):
    source = "data = [1]\ndef read(n):\n    return open('data/a').read() * len(data)"
    module = new_module("reading", source)
    os.mkdir("data")
    for text in ("old", "newer"):
        Path("data/a").write_text(text)
        assert cached_map(module.read, [0], ignore=["data"], workers=dp.Threads(1)) == [text]


def sum_of_rows(_):
    with closing(sqlite3.connect("live.db")) as database:
        return database.execute("select sum(n) from rows").fetchone()[0]


@pytest.mark.slow
@pytest.mark.parametrize("can_ask_about_locks", [True, False])
def test_hashing_a_database_leaves_the_callers_locks_on_it(can_ask_about_locks, monkeypatch):
    if not can_ask_about_locks:
        monkeypatch.delattr("fcntl.F_OFD_GETLK")
    with closing(sqlite3.connect("live.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode = wal; create table rows (n)")
        for count in range(1, 5):
            database.execute("insert into rows values (1)")
            assert cached_map(sum_of_rows, [0], workers=dp.Processes(1)) == [count]
