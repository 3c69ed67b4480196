"""A cached call inside an item: what each of the two results depends on."""

import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached, cached_imap, cached_map
from durable_local._cache.nesting import OuterItems
from support import ONE
from support.processes import python, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREAD = dp.Threads(1)
watched_and_not = pytest.mark.parametrize("worker", [ONE, THREAD], ids=["watched", "unwatched"])


def run(source):
    write(Path("program.py"), source)
    done = python("-B", "program.py")
    assert done.returncode == 0, done.stderr
    return done


def draw(_):
    return random.random()


def now(_):
    return time.time()


def read(name):
    return Path(name).read_text()


def pass_time(monkeypatch, seconds):
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + seconds)


@pytest.mark.slow
@watched_and_not
def test_each_outer_item_and_call_gets_its_own_inner_draws(worker):
    def trial(_):
        return cached_map(draw, [0], workers=THREAD)[0]

    draws = cached_map(draw, [0], workers=THREAD)
    draws += cached_map(trial, [0, 1], workers=worker)
    draws += cached_map(trial, [0, 1], workers=worker)
    assert len(set(draws)) == 5


@watched_and_not
def test_an_inner_max_age_limits_the_outer_result(worker, monkeypatch, capsys):
    def outer(n):
        return cached_map(now, [n], workers=THREAD, max_age=100)

    first = cached_map(outer, [0], workers=worker)
    assert cached_map(outer, [0], workers=worker) == first
    assert "outer: reused 1 of 1" in capsys.readouterr().err
    pass_time(monkeypatch, 200)
    cached_map(outer, [0], workers=worker)
    assert "an inner result is older than its max_age" in capsys.readouterr().err


@pytest.mark.slow
def test_an_outer_max_age_counts_from_the_inner_result(monkeypatch, capsys):
    def outer(n):
        return cached_map(now, [n], workers=THREAD)

    cached_map(now, [0], workers=THREAD)
    pass_time(monkeypatch, 200)
    cached_map(outer, [0], workers=THREAD)
    cached_map(outer, [0], workers=THREAD, max_age=100)
    assert "outer: reused 0 of 1 results: older than max_age" in capsys.readouterr().err


def test_an_outer_max_age_refuses_an_older_inner_result(monkeypatch):
    def outer(n):
        return cached_map(now, [n], workers=THREAD, max_age=3600)

    old = cached_map(now, [0], workers=THREAD)
    pass_time(monkeypatch, 200)
    assert cached_map(outer, [0], workers=THREAD, max_age=100) != [old]


@pytest.mark.slow
def test_an_inner_failure_that_is_caught_counts():
    def outer(name):
        try:
            return cached_map(read, [name], workers=THREAD)
        except FileNotFoundError:
            return None

    assert cached_map(outer, ["late"], workers=THREAD) == [None]
    Path("late").write_text("here")
    assert cached_map(outer, ["late"], workers=THREAD) == [["here"]]


@pytest.mark.slow
@watched_and_not
def test_an_inner_hit_on_a_helper_thread_counts(worker):
    def outer(name):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(cached_map, read, [name], workers=THREAD).result()

    for text in ("old", "newer"):
        Path("data").write_text(text)
        cached_map(read, ["data"], workers=THREAD)
        assert cached_map(outer, ["data"], workers=worker) == [[text]]


@pytest.mark.slow
def test_an_inner_result_counts_what_the_outer_item_has_loaded():
    write(
        Path("model.py"),
        """
        import functools, durable_local
        @functools.cache
        def load():
            with open("weights") as file:
                return file.read()
        def inner(n):
            return load()
        def outer(n):
            load()
            return durable_local.cached_map(inner, [0], inputs=[])
        """,
    )
    source = "import durable_local, model\nprint(durable_local.cached_map(model.outer, [{}]))"
    Path("weights").write_text("old")
    run(source.format(1))
    assert "inner: reused 1 of 1" in run(source.format(2)).stderr
    Path("weights").write_text("new")
    assert run(source.format(3)).stdout == "[['new']]\n"


@cached(workers=THREAD)
def depth_below(levels):
    return 0 if levels == 0 else depth_below(levels - 1) + 1


@pytest.mark.slow
def test_a_recursion_that_hides_no_data_never_asks_what_its_outer_levels_hold(monkeypatch):
    questions = []
    monkeypatch.setattr(OuterItems, "loaded", lambda _: questions.append(1) or {})
    assert depth_below(5) == 5
    assert questions == []


@pytest.mark.slow
def test_the_code_of_an_inner_hit_counts_if_the_outer_function_does_not_name_it():
    source = """
        import importlib, durable_local, durable_parallel as dp
        def outer(n):
            return durable_local.cached_map(importlib.import_module("plugin").work, [n])
        print(durable_local.cached_map(outer, [1]))
    """
    write(Path("plugin.py"), "def work(n): return n + 1")
    run("import durable_local, plugin\ndurable_local.cached_map(plugin.work, [1])")
    assert "work: reused 1 of 1" in run(source).stderr
    write(Path("plugin.py"), "def work(n): return n + 20")
    assert run(source).stdout == "[[21]]\n"


@pytest.mark.slow
def test_a_scripts_function_is_watched_in_a_worker_and_shares_its_results():
    done = run("""
        import contextlib, os, pathlib, sqlite3, durable_local
        class Scale:
            factor = 2
        def inner(n):
            with contextlib.closing(sqlite3.connect(":memory:")):
                return os.path.exists("flag") + n * Scale.factor
        def outer(n):
            return durable_local.cached_map(inner, [1, 2])
        durable_local.cached_map(inner, [1])
        durable_local.cached_map(outer, [0])
        durable_local.cached_map(inner, [1, 2])
        pathlib.Path("flag").touch()
        print(durable_local.cached_map(inner, [2]))
    """)
    assert "inner: reused 1 of 2" in done.stderr
    assert "inner: reused 2 of 2" in done.stderr
    assert done.stdout == "[5]\n"


def test_a_variable_that_the_outer_item_has_set_counts_by_its_new_value(monkeypatch):
    def inner(_):
        return os.environ["COLOUR"]

    def outer(n):
        os.environ["COLOUR"] = os.environ["COLOUR"].upper()
        return cached_map(inner, [n])

    monkeypatch.setenv("COLOUR", "red")
    assert cached_map(outer, [0], workers=ONE) == [["RED"]]
    assert cached_map(inner, [0], workers=ONE) == ["red"]


def test_the_inner_store_does_not_make_an_outer_item_unwatched(capsys):
    def outer(n):
        return cached_map(abs, [n], workers=THREAD)

    cached_map(outer, [1], workers=THREAD)
    cached_map(outer, [1], workers=THREAD)
    assert "outer: reused 1 of 1" in capsys.readouterr().err


def large_result(_):
    return bytes(2**21)  # It is stored as a blob.


@pytest.mark.parametrize("inner_store", [".durable/runs.db", "stores/inner/runs.db"])
def test_the_inner_store_is_no_dependency_of_the_outer_item(inner_store):
    def outer(n):
        # With this name in the code, the time of every folder that the item asks about counts.
        modified_at = os.path.getmtime("data.txt")
        cached_map(large_result, [n], workers=THREAD, store=inner_store)
        list(cached_imap(now, [n], workers=THREAD, store=inner_store))
        return modified_at, time.time()

    Path("data.txt").touch()
    os.utime("data.txt", (1, 1))
    first = cached_map(outer, [0], workers=ONE)
    for folder in Path(inner_store).parents:
        (folder / "unrelated.txt").touch()
    assert cached_map(outer, [0], workers=ONE) == first
    shutil.rmtree("stores", ignore_errors=True)
    assert cached_map(outer, [0], workers=ONE) == first
