"""Programs are drawn and edited at random. The cache must agree with a plain loop after every
edit, and a harmless edit must recompute nothing.

A test's id holds its seed, and a failure shows what was drawn. `--hypothesis-profile long` draws
fifty times as many programs. Importing a library costs far more than a map does, so most programs
run in this process, where importing their modules afresh stands in for a restart.
"""

import importlib
import os
import shutil
import sys
import time
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path
from random import Random

import pytest
from hypothesis import settings

import durable_parallel as dp
from durable_local import cached_imap, cached_map, explain
from durable_local._cache.watch import launch
from support.cached_project_parts import READERS
from support.processes import python
from support.random_cached_projects import Project

SCALE = max(1, settings().max_examples // settings.get_profile("quick").max_examples)
CAN_WATCH = sys.platform == "linux"


def seeds(quick_count):
    return pytest.mark.parametrize("seed", range(quick_count * SCALE))


@pytest.fixture
def random(request):
    return Random(request.node.name)


@pytest.fixture
def project(seed, random, tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    # Python takes bytecode for current if an edit keeps the source's size and second.
    (folder / "__pycache__").touch()
    reader = list(READERS)[seed % len(READERS)]  # Even a few seeds meet every reader.
    name = f"drawn{random.getrandbits(32)}"
    return Project(name, random, reader, monkeypatch.setenv)


@contextmanager
def imported_afresh(project):
    """Yield the function of the project in the working directory, as a new program finds it."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        # PyArrow changes the filters in a way that can leak when threads overlap.
        with warnings.catch_warnings():
            yield importlib.import_module(project.job).work
    finally:
        sys.path.remove(folder)
        sys.modules.pop(project.job, None)
        sys.modules.pop(project.helpers, None)
        if "duckdb" in sys.modules:
            sys.modules["duckdb"].default_connection().close()  # Its next use opens a new one.


def shown(answer):
    """Return text that tells types apart, as `==` does not."""
    return repr([sorted(part) if isinstance(part, set) else part for part in answer])


def outputs():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def plain_loop(project):
    """Return the answers and outputs of a loop over a copy, so that it repairs nothing here."""
    copy = Path("../copy").resolve()
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(".", copy, symlinks=True, ignore=shutil.ignore_patterns(".durable*"))
    with chdir(copy), imported_afresh(project) as work:
        answers = [shown(work(item)[0]) for item in project.items]
        return answers, outputs()


def check_edits(project, random, run, must_reuse, rounds):
    """`run()` returns each item's answer as text, with the time at which it was computed."""
    history = [str(project)]

    def run_and_compare():
        expected_answers, expected_outputs = plain_loop(project)
        results = run()
        story = "\n".join(history)
        assert [answer for answer, _ in results] == expected_answers, story
        assert outputs() == expected_outputs, story
        return {computed_at for _, computed_at in results}

    def apply(edits):
        for edit in edits:
            history.append(edit.__name__)
            edit()
        project.save()

    times = run_and_compare()
    for _ in range(rounds):
        apply(random.sample(project.harmless_edits(), 3))
        later_times = run_and_compare()
        if must_reuse:
            assert later_times == times, "\n".join([*history, "These edits were harmless."])
        apply([random.choice(project.changing_edits())])
        times = run_and_compare()


def as_generator(work, items, **options):
    return cached_map(work, (item for item in items), **options)


def as_stream(work, items, **options):
    return list(cached_imap(work, items, **options))


def as_unordered_stream(work, items, **options):
    by_index = dict(cached_imap(work, items, ordered=False, **options))
    return [by_index[index] for index in range(len(items))]


def with_limits(work, items, **options):
    """Also check that `explain` has counted just the results that the call then reuses."""
    options |= {"errors": "return", "max_failures": 0, "rate": 500, "retry": 2}
    explanation = explain(work, items, **options)
    began = time.time_ns()
    results = cached_map(work, items, **options)
    assert explanation.reused == sum(computed_at < began for _, computed_at in results)
    return results


def refreshed_at_first(work, items, **options):
    is_first = not Path(".durable").exists()
    if is_first:
        cached_map(work, items, **options)
    return cached_map(work, items, refresh=is_first, **options)


OTHER_MAPS = [as_stream, with_limits, as_unordered_stream, as_generator, refreshed_at_first]


def check_in_this_process(project, random, workers, is_watched, rounds, run_map=cached_map):
    inputs = None
    if not is_watched and random.random() < 0.6:
        inputs = ["data"]
        if project.output == "Polars":  # Nobody sees native code write there.
            project.output = "renamed into place"
            project.save()
    print(f"inputs={inputs}, workers={workers}")

    def run():
        with imported_afresh(project) as work:
            results = run_map(work, project.items, workers=workers, inputs=inputs)
        return [(shown(answer), computed_at) for answer, computed_at in results]

    must_reuse = is_watched or inputs is not None or project.only_computes
    is_stream = run_map in (as_stream, as_unordered_stream)
    # Code that uses `import_module` reaches more data once it has loaded a module.
    changes_its_data = project.changes_its_globals or project.uses_import_module
    if is_stream and isinstance(workers, dp.Threads) and changes_its_data:
        # The consumer runs beside the items, and could have made the same change. The call says so.
        must_reuse = False
    check_edits(project, random, run, must_reuse, rounds)


@pytest.mark.slow
@seeds(7)
def test_on_threads(project, random):
    workers = dp.Threads(random.randint(1, 3))
    check_in_this_process(project, random, workers, is_watched=False, rounds=2)


@pytest.mark.slow
@seeds(7)
def test_on_watched_processes(project, random):
    workers = dp.Processes(random.choice([1, 1, 2]))
    check_in_this_process(project, random, workers, is_watched=CAN_WATCH, rounds=1)


@pytest.mark.slow
@seeds(2)
def test_on_unwatched_processes(project, random, monkeypatch):
    monkeypatch.setattr(launch, "_PROGRAM", "")  # So it is when the SDK lies in a zip file.
    workers = dp.Processes(random.choice([1, 1, 2]))
    check_in_this_process(project, random, workers, is_watched=False, rounds=2)


@pytest.mark.slow
@seeds(len(OTHER_MAPS))
def test_other_maps_on_processes(project, random, seed):
    run_map = OTHER_MAPS[seed % len(OTHER_MAPS)]
    check_in_this_process(project, random, dp.Processes(1), CAN_WATCH, 1, run_map)


@pytest.mark.slow
@seeds(3)
def test_other_maps_on_threads(project, random, seed):
    run_map = OTHER_MAPS[seed % len(OTHER_MAPS)]
    check_in_this_process(project, random, dp.Threads(2), False, 1, run_map)


PROGRAM = """
import durable_local, durable_parallel as dp, {job}
for answer, computed_at in durable_local.cached_map({job}.work, {items}, workers=dp.Processes(1)):
    parts = [sorted(part) if isinstance(part, set) else part for part in answer]
    print(computed_at, parts, end="\\0")
"""


@pytest.mark.slow
@seeds(1)
def test_in_new_programs(project, random):
    def run():
        done = python("-c", PROGRAM.format(job=project.job, items=project.items))
        assert done.returncode == 0, done.stderr
        print(done.stderr)
        records = [record.partition(" ") for record in done.stdout.split("\0")[:-1]]
        return [(answer, computed_at) for computed_at, _, answer in records]

    check_edits(project, random, run, must_reuse=CAN_WATCH, rounds=2)
