"""cached_map: what it reuses, what it says, and how it fails."""

import functools
import gc
import importlib
import os
import re
import signal
import sqlite3
import traceback
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import durable_parallel as dp
from durable_core import StepError, StepTimeoutError
from durable_local import RunnerError, StoreError, cached_map
from support import ONE, PATIENCE
from support.command_line import cli
from support.processes import python, script, started

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREAD = dp.Threads(1)
CACHE = Path(".durable/runs.db.cache")
watched_and_not = pytest.mark.parametrize("worker", [ONE, THREAD], ids=["watched", "unwatched"])


def note(tally, mark):
    """Only append. Calling the tally also reads it, and such an item is never reused."""
    with tally.path.open("a") as file:
        file.write(f"{mark}\n")


def noted(tally, n):
    note(tally, n)
    return n


@pytest.mark.slow
def test_only_new_items_run_and_equal_ones_each_have_a_result(tally, workers):
    for items in ([0, 0, 1], [1, 2, 0, 0, 0], [1.0, True]):
        found = cached_map(partial(noted, tally), items, workers=workers)
        assert repr(found) == repr(items)
    assert tally.counts == {"0": 3, "1": 1, "2": 1, "1.0": 1, "True": 1}


@pytest.mark.slow
def test_it_says_what_has_changed_and_allow_stale_keeps_all_but_what_failed(
    new_module, tally, capsys
):
    source = "RATE = {}\ndef score(tally, n):\n    tally(n)\n    return RATE * 6 // {}"

    def attempt(rate, divisor, **options):
        module = new_module("scoring", source.format(rate, divisor))
        importlib.reload(module)
        score = partial(module.score, tally)
        return cached_map(score, [1, 0, 2], workers=THREAD, ignore=[tally.path], **options)

    with pytest.raises(ZeroDivisionError):
        attempt(1, "n")
    assert attempt(1, "(n or -1)", allow_stale=True) == [6, -6, 3]
    assert tally.counts == {"1": 1, "0": 2, "2": 1}
    attempt(1, "(n or -1)")
    assert tally.counts == {"1": 2, "0": 2, "2": 2}
    assert attempt(2, "(n or -1)", allow_stale=True) == [12, -12, 6]
    attempt(2, "(n or -2)")
    assert re.findall("results: (.* changed)", capsys.readouterr().err) == [
        "score changed",
        "RATE changed",
        "score changed",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "edits",
    [
        ["s[1:]", "s[2:]", "s[:2]", "s[True:]"],
        ["0.0", "-0.0", "0", "False", "0j"],
        ["(1, (2,))", "(1, (2.0,))"],
        ["s in {'abc', 1}", "s in {'abd', 1}"],
        ["...", "None", "b'a'", "'a'", "'\\ud800'"],
    ],
)
def test_each_kind_of_constant_counts(edits, new_module, workers):
    for edit in edits:
        module = importlib.reload(new_module("constant", f"def fn(s):\n    return ascii({edit})"))
        assert cached_map(module.fn, ["abc"], workers=workers) == [module.fn("abc")]


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def fail_on_odd(tally, n):
    if n % 2 and tally(n) < 3:
        raise Picky(n, "odd")
    return n


def test_the_others_end_and_the_first_failure_is_raised_as_itself(tally, workers, capsys):
    with pytest.raises(Picky) as caught:
        cached_map(partial(fail_on_odd, tally), range(5), workers=workers)
    shown = "".join(traceback.format_exception(caught.value))
    assert (caught.value.code, "in fail_on_odd" in shown, "1 more failed" in shown) == (
        1,
        True,
        True,
    )
    retry = lambda error, attempt: 0 if isinstance(error, Picky) else None  # noqa: E731
    assert cached_map(partial(fail_on_odd, tally), range(5), workers=workers, retry=retry) == [
        *range(5)
    ]
    assert "reused 3 of 5" in capsys.readouterr().err


@pytest.mark.slow
def test_an_item_that_hangs_or_kills_its_worker_fails_alone(capsys):
    item = lambda n: signal.pause() if n == "hang" else os._exit(1) if n == "die" else n  # noqa: E731
    with pytest.raises(StepTimeoutError):
        cached_map(item, ["hang", "a"], workers=ONE, timeout=1)
    with pytest.raises(Exception, match="its worker died"):
        cached_map(item, ["die", "a"], workers=ONE)
    assert "reused 1 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fn", [lambda n: int.__subclasses__() and n, partial(lambda _, n: n, (n for n in [1]))]
)
def test_what_cannot_be_followed_or_compared_is_never_reused(fn, capsys):
    assert cached_map(fn, [1], workers=THREAD) == cached_map(fn, [1], workers=THREAD) == [1]
    assert len(re.findall("reused 0 of 1 .* is not cached", capsys.readouterr().err)) == 2


def test_a_working_directory_that_is_gone_is_named(tmp_path, monkeypatch):
    (tmp_path / "doomed").mkdir()
    monkeypatch.chdir(tmp_path / "doomed")
    (tmp_path / "doomed").rmdir()
    with pytest.raises(RunnerError, match=r"working directory .* has been deleted"):
        cached_map(str, ["."])


def export(tally, folder, n):
    note(tally, n)
    (folder / f"{n}.txt").write_text(str(n))


@pytest.mark.slow
def test_a_file_that_an_item_wrote_must_be_as_it_left_it(tally, tmp_path, workers):
    (folder := tmp_path / "out").mkdir()
    for damage in (
        int,
        (folder / "1.txt").unlink,
        partial((folder / "2.txt").write_text, "no"),
        int,
    ):
        damage()
        cached_map(partial(export, tally, folder), range(3), workers=workers)
    assert (tally.counts, (folder / "2.txt").read_text()) == ({"0": 1, "1": 2, "2": 2}, "2")


@watched_and_not
def test_a_file_that_appears_or_is_edited_while_it_is_read_is_noticed(worker):
    def look(n):
        return os.path.exists("flag")

    def read_then_lose_the_race(n):
        text = Path("in" + n).read_text()
        os.system("echo more >> in0; true")
        return text

    assert cached_map(look, [0], workers=worker) == [False]
    Path("flag").touch()
    assert cached_map(look, [0], workers=worker) == [True]
    Path("in0").touch()
    found = [cached_map(read_then_lose_the_race, "0", workers=worker) for _ in range(2)]
    assert found == [[""], ["more\n"]]


@functools.cache
def read_once(name):
    return Path(f"{name}.txt").read_text()


@pytest.mark.slow
def test_a_file_counts_for_the_items_that_read_it_or_may_have_kept_it():
    item = lambda n: read_once("all") + Path(f"{n}.txt").read_text()  # noqa: E731
    for name in ("all", 0, 1):
        Path(f"{name}.txt").write_text("a")
    assert cached_map(item, [0, 1], workers=ONE) == ["aa", "aa"]
    Path("all.txt").write_text("bb")
    assert cached_map(item, [1], workers=ONE) == ["bba"]
    Path("2.txt").write_text("a")
    assert cached_map(item, [0, 2], workers=ONE) == ["bba", "bba"]
    Path("2.txt").write_text("cc")
    assert cached_map(item, [0, 2], workers=ONE) == ["bba", "bbcc"]


def test_on_threads_a_cache_that_the_caller_has_filled_is_not_trusted():
    Path("all.txt").write_text("a")
    read_once.cache_clear()
    read_once("all")
    assert cached_map(read_once, ["all"], workers=THREAD) == ["a"]
    Path("all.txt").write_text("bb")
    read_once.cache_clear()
    assert cached_map(read_once, ["all"], workers=THREAD) == ["bb"]


def test_a_row_that_reads_well_but_is_anothers_is_computed_again():
    cached_map(abs, [-1, -2], workers=THREAD)
    with closing(sqlite3.connect(CACHE / "results.db")) as database, database:
        database.execute("UPDATE groups SET report = (SELECT max(report) FROM groups)")
    assert cached_map(abs, [-1, -2], workers=THREAD) == [1, 2]


def test_an_open_archive_stands_for_its_file():
    for number in (1, 2):
        np.savez("data.npz", a=np.arange(number))
        with np.load("data.npz") as data:
            assert cached_map(lambda key: len(data[key]), "a", workers=THREAD) == [number]


def test_an_inner_map_that_is_a_hit_still_counts_its_files_for_the_outer():
    inner = lambda n: Path(f"{n}.txt").read_text()  # noqa: E731
    outer = lambda n: cached_map(inner, [n], workers=THREAD)  # noqa: E731
    for text in ("a", "bb"):
        Path("0.txt").write_text(text)
        cached_map(inner, [0], workers=THREAD)
        assert cached_map(outer, [0], workers=ONE) == [[text]]


def damage_rows():
    with closing(sqlite3.connect(CACHE / "results.db")) as db, db:
        db.execute("UPDATE groups SET report = replace(report, 'A', 'B')")


def overwrite(pattern):
    gc.collect()  # closes the table
    for file in CACHE.glob(pattern):
        file.write_bytes(b"!" * file.stat().st_size)


@pytest.mark.parametrize(
    "damage", [damage_rows, partial(overwrite, "blobs/*"), partial(overwrite, "*.db*")]
)
def test_a_damaged_result_is_computed_again(damage, tally):
    fn = lambda n: np.full(100_000, noted(tally, n))  # noqa: E731
    cached_map(fn, [7], workers=THREAD)
    damage()
    for _ in range(2):
        (found,) = cached_map(fn, [7], workers=THREAD)
        found += 1
        assert found.tolist() == [8] * 100_000
    assert tally[7] == 2


def test_a_cache_that_others_can_write_is_refused_and_prune_frees_its_space():
    cached_map(np.ones, [500_000], workers=THREAD)
    assert "Cached results take 4 MiB" in cli("list").stderr
    assert "Removed 0" in cli("prune", "--cache", "--older-than", "1h").stderr
    assert len(os.listdir(CACHE / "blobs")) == 1
    assert "Removed 1 cached result." in cli("prune", "--cache").stderr
    assert os.listdir(CACHE / "blobs") == []
    CACHE.chmod(0o777)
    with pytest.raises(StoreError, match="Others can write"):
        cached_map(abs, [1])


KILLED = """
    import dataclasses, durable_local, sys

    @dataclasses.dataclass
    class Box:
        side: int

    CALLER = os.getpid()

    def item(n):
        with open("tally", "a") as tally:
            print(n, file=tally)
        if n == 213 and Tally("tally")[n] == 1 and not os.getenv("SPARED"):
            os.kill(CALLER, 9)
            Flag("never").wait()
        return Box(n)

    boxes = durable_local.cached_map(item, range(240), workers=ONE, ignore=["CALLER"])
    print(boxes == [*map(Box, range(240))])
"""


@pytest.mark.slow
def test_a_kill_loses_only_what_was_running_and_a_scripts_class_stays_its_own(tmp_path):
    os.mkfifo("never")
    assert python(script(tmp_path, KILLED)).returncode == -signal.SIGKILL
    assert python("script.py").stdout == "True\n"
    assert Path("tally").read_text().split() == [*map(str, range(214)), *map(str, range(213, 240))]


@pytest.mark.slow
def test_among_tiny_items_only_the_one_that_kills_its_worker_fails():
    def fragile(n):
        return os._exit(1) if n == 700 else n

    with pytest.raises(StepError, match=r"fragile\[700\] was tried 3 times") as raised:
        cached_map(fragile, range(1000), workers=ONE)
    assert "0 more failed, and 999 succeeded" in raised.value.__notes__[-1]
    spared = [n for n in range(1000) if n != 700]
    assert cached_map(fragile, spared, workers=ONE) == spared


@pytest.mark.slow
def test_two_programs_share_a_new_store_at_once(tmp_path):
    file, env = script(tmp_path, KILLED), {"SPARED": "1"}
    with started(file, env=env) as first, started(file, env=env) as second:
        assert [each.communicate()[0] for each in (first, second)] == ["True\n"] * 2


@pytest.mark.slow
def test_a_notebooks_cell_computes_nothing_when_it_is_run_again(tally):
    cell = f"""
import durable_local, durable_parallel as dp
class Scale:
    factor = FACTOR
def score(n):
    open({str(tally.path)!r}, "a").write("ran\\n")
    return n * Scale.factor
assert durable_local.cached_map(score, [1, 2], workers=dp.Processes(1)) == [FACTOR, 2 * FACTOR]
"""
    manager, kernel = start_new_kernel()
    try:
        for factor, runs in [("3", 2), ("3", 2), ("4", 4), ("3", 4)]:
            reply = kernel.execute_interactive(cell.replace("FACTOR", factor), timeout=PATIENCE)
            assert (reply["content"]["status"], tally["ran"]) == ("ok", runs)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_an_item_that_kills_its_worker_runs_three_times_without_retry():
    def send(text):
        with open("sent", "a") as file:
            file.write(text)
        os._exit(1)

    [error] = cached_map(send, ["x"], errors="return")
    assert error.caused_by(dp.WorkerDiedError)
    assert Path("sent").read_text() == "xxx"
