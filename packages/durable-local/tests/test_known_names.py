"""A known name never mixes the results of other code or data. And load, prune and sizes."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import durable_local
import durable_parallel as dp
from durable_core import Pickle, SerializationError, StepError
from durable_local import RunnerError
from support import ALL, NEVER, ROOT, run
from support.command_line import cli

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def score(data, c):
    with open("calls", "a") as log:
        log.write(f"{c}\n")
    if Path(f"stop at {c}").exists():
        raise KeyboardInterrupt
    return float(data.sum()) / c


def job(event, ctx):
    items = json.loads(Path("items").read_text())
    fn = partial(score, np.loadtxt("data"))
    return dp.map_steps(ctx, fn, items, name="m", workers=dp.Threads(1), retry=NEVER).results()


def attempt(data, items="[1, 2]", **options):
    Path("data").write_text(data)
    Path("items").write_text(items)
    return durable_local.run(job, name="r", **options)


def calls():
    return Path("calls").read_text().split()


@pytest.mark.slow
def test_other_data_under_a_map_is_refused_whether_or_not_the_run_has_ended():
    Path("stop at 2").touch()
    with pytest.raises(KeyboardInterrupt):
        attempt("2 2")
    Path("stop at 2").unlink()
    before = cli("history", "r").stdout
    with pytest.raises(
        RunnerError, match=r"in m, argument 1 of score changed.*fresh=True.*retry=True"
    ):
        attempt("4 4")
    assert cli("history", "r").stdout == before
    assert attempt("4 4", retry=True) == attempt("4 4") == [4, 4]
    for options in (
        {"data": "1 1"},
        {"data": "1 1", "retry": True},
        {"data": "4 4", "items": "[2, 1]"},
    ):
        with pytest.raises(RunnerError, match="other code or data"):
            attempt(**options)
    assert calls() == ["1", "2", "2"]
    assert attempt("1 1", fresh=True) == [2, 1]


@pytest.mark.slow
def test_retry_takes_a_failed_run_on():
    with pytest.raises(dp.BatchError):
        attempt("2 2", "[1, 0]")
    assert (attempt("2 2", "[1, 4]", retry=True), calls()) == ([4, 1], ["1", "0", "4"])


def test_what_the_run_itself_changes_is_no_edit():
    seen = []

    def handler(event, ctx):
        seen.append("handler")
        return dp.map_steps(ctx, lambda n: seen.append(n), [1]).success_count

    assert [durable_local.run(handler, name="r") for _ in range(3)] == [1, 1, 1]
    assert seen.count(1) == 1


@pytest.mark.slow
def test_the_command_names_an_edit_and_each_way_on_works(job):
    source = """
    def helper():  # {}
        return {}

    @durable
    def handler(event, ctx):
        return ctx.step(helper), ctx.wait_for_callback(lambda id: None, name="go")
    """
    cli("run", job(source.format("one", 1)), "--name", "r", code=3)
    cli("run", job(source.format("two", 1)), "--name", "r", code=3)
    refusal = cli("run", job(source.format("two", 2)), "--name", "r", code=2).stderr
    assert re.search("helper changed.*--fresh.*durable resume r", refusal)
    cli("resume", "r", code=2)
    cli("resume", "r", "--keep", code=3)
    cli("run", "job.py", "--name", "r", code=3)
    assert cli("show", "r", "step#1").stdout == "1\n"
    cli("run", "job.py", "--name", "r", "--fresh", code=3)
    assert cli("show", "r", "step#1").stdout == "2\n"


class Model:
    def __init__(self, n):
        self.n = n


@dp.remote
def ones(n):
    return np.ones(1 // bool(n) * n)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 20_000], ids=["small", "large"])
def test_load_gives_a_batchs_result_in_every_layout(size):
    items = [size, 0, size, size]

    def handler(event, ctx):
        steps = partial(dp.map_steps, ctx, ones, items, retry=NEVER, completion=ALL)
        steps(name="steps")
        steps(name="chunks", batch_size=3)
        steps(name="auto", batch_size="auto")
        steps(name="parts", workers=dp.Lambdas(2, inside=dp.Threads()))
        dp.map(ctx, lambda _, n: ones(n), items, name="nested", completion=ALL)
        list(dp.imap(ctx, abs, range(5), window=2, name="stream"))
        ctx.step(lambda: Model(3), name="model", serde=Pickle())

    durable_local.run(handler, name="r")
    load = partial(durable_local.load, "r")
    for name in ("steps", "chunks", "auto", "parts", "nested"):
        assert [each.sum() for each in load(name).results(skip_failed=True)] == [size] * 3
        assert (load(name).errors()[0].path, load(f"{name}[2]").sum()) == (f"{name}[1]", size)
    assert (load("stream").results(), load("model").n) == ([0, 1, 2, 3, 4], 3)
    with pytest.raises(StepError):
        load("steps[1]")
    with pytest.raises(RunnerError, match="no run named"):
        durable_local.load("other", "steps")


def test_a_tests_map_reads_as_its_batch_result_too():
    finished = run(lambda ctx: dp.map_steps(ctx, abs, [-1, -2], name="m") and None)
    assert finished.operation("m").result.results() == [1, 2]


@pytest.mark.slow
def test_prune_removes_only_what_has_ended_and_frees_an_older_stores_space():
    durable_local.run(lambda event, ctx: len(ctx.step(lambda: "x" * 2**21)), name="done")
    with pytest.raises(RunnerError, match="callback"):
        durable_local.run(lambda event, ctx: ctx.create_callback().result(), name="waiting")
    assert re.search(r"done .* 2 MiB", cli("list").stdout)
    assert "Removed 0 runs" in cli("prune", "--older-than", "30d").stderr
    assert "Removed 1 run." in cli("prune").stderr
    assert [each["name"] for each in json.loads(cli("list", "--json").stdout)] == ["waiting"]
    old = Path(shutil.copy(ROOT / "tests/saved/format-1/runs.db", "old.db"))
    size = old.stat().st_size
    cli("prune", "--store", old)
    assert old.stat().st_size < size * 0.75


@pytest.mark.parametrize("event", [float("nan"), "x" * 7_000_000], ids=["no JSON", "too large"])
def test_fresh_keeps_the_old_run_if_the_input_is_refused(event):
    durable_local.run(lambda event, ctx: ctx.step(lambda: "work", name="s"), name="r")
    with pytest.raises((RunnerError, SerializationError)):
        durable_local.run(lambda event, ctx: None, event, name="r", fresh=True)
    assert durable_local.load("r", "s") == "work"


@pytest.mark.slow
def test_prune_keeps_a_run_until_its_requested_retry_has_happened():
    def handler(event, ctx):
        return ctx.step(Path("fixed").read_text, retry=NEVER)

    with pytest.raises(StepError):
        durable_local.run(handler, name="r")
    cli("retry", "r")
    assert "Kept r: a retry" in cli("prune").stderr
    Path("fixed").touch()
    durable_local.run(handler, name="r")
    assert "Removed 1 run" in cli("prune").stderr
