"""A map on Lambdas, as the local runner shows it and retries it."""

import json
import re
from functools import partial
from pathlib import Path

import pytest

import durable_local
import durable_parallel as dp
from durable_core import Retry
from support import NEVER, Tally, run
from support.command_line import HEADER, cli
from support.processes import write

JOB = """
    @dp.remote
    def invert(n):
        return 60 // (n - 7 or os.path.exists("fixed"))

    @durable
    def handler(event, ctx):
        workers = dp.Lambdas(4, inside=dp.Threads(1))
        batch = dp.map_steps(ctx, invert, range(20), name="m", workers=workers, retry=Retry.never())
        return len(batch.results())
"""


@dp.remote
def fragile(folder, n, info):
    Tally(folder / "tally")(f"{n} {info.idempotency_key}")
    if (folder / f"break-{n}").exists():
        raise OSError(n)
    return object() if (folder / f"spoil-{n}").exists() else n


@dp.remote
def two_steps(folder, ctx, n):
    ctx.step(partial(fragile, folder, f"first-{n}"), name="first")
    return ctx.step(partial(fragile, folder, n), name="second", retry=NEVER)


def mapping(folder, ctx, retry=NEVER, **options):
    workers = dp.Lambdas(2, part_size=3, inside=dp.Threads(1))
    fn = partial(fragile, folder)
    return dp.map_steps(
        ctx, fn, range(9), name="m", workers=workers, retry=retry, **options
    ).results()


def retried(failed, tally, path=None):
    """What the retry ran, each with whether it had that key before."""
    assert failed.status == "FAILED"
    before = tally.marks
    for file in Path(tally.path).parent.glob("*-?"):
        file.unlink()
    assert failed.retry(path).status == "SUCCEEDED", failed.tree()
    return {mark.split()[0]: mark in before for mark in tally.marks[len(before) :]}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_retry_runs_only_failed_items_and_unstarted_parts(tmp_path, tally, batch_size):
    (tmp_path / "break-4").touch()
    failed = run(partial(mapping, tmp_path, batch_size=batch_size))
    assert retried(failed, tally) == {"4": True, "6": False, "7": False, "8": False}
    assert failed.result == list(range(9))


def test_a_part_that_failed_as_a_whole_keeps_what_it_had_stored(tmp_path, tally):
    (tmp_path / "spoil-7").touch()
    assert retried(run(partial(mapping, tmp_path)), tally) == {"7": True, "8": False}


def test_a_part_is_retried_with_todays_options(tmp_path, tally):
    (tmp_path / "break-8").touch()
    options = {}
    failed = run(lambda ctx: mapping(tmp_path, ctx, **options))
    options["retry"] = Retry(3)
    assert failed.retry().operation("m[8]").attempts == 3


@pytest.mark.parametrize(
    ("path", "again"), [(None, {"2": True}), ("m[2]/first", {"first-2": False, "2": True})]
)
def test_retry_reaches_inside_an_item_of_a_part(tmp_path, tally, path, again):
    def body(ctx):
        workers = dp.Lambdas(2, inside=dp.Threads(1))
        return dp.map(
            ctx, partial(two_steps, tmp_path), range(4), name="m", workers=workers
        ).results()

    (tmp_path / "break-2").touch()
    assert retried(run(body), tally, path) == again


@pytest.mark.slow
def test_the_command_line_counts_items_folds_the_parts_and_opens_one(tmp_path):
    write(tmp_path / "job.py", HEADER + JOB)
    durable = partial(cli, cwd=tmp_path)
    told = durable("run", "job.py", "--name", "j", code=1).stderr
    assert set(re.findall(r"(?m)^m: .*?\d+/(\d+)", told)) == {"20"}
    assert told.count("m: ended") == 1
    assert "m[7]: failed (ZeroDivisionError" in told

    tree = durable("show", "j").stdout
    assert "19/20 done, 1 failed, in 4 parts" in tree
    assert "✗ m[7]" in tree.replace("✗ [7]", "✗ m[7]")
    assert "✓ [0-4]" not in tree
    assert "✓ [0-4]  succeeded  5/5 done  part" in durable("show", "j", "--all").stdout
    assert "✓ [9]" in durable("show", "j", "m[5-9]").stdout
    assert json.loads(durable("show", "j", "m[9]").stdout) == 30

    (tmp_path / "fixed").touch()
    assert json.loads(durable("retry", "j").stdout) == 20


def test_progress_counts_the_items_of_parts_that_are_still_open():
    waiting = run(lambda ctx: dp.map(ctx, hesitate, range(4), name="m", workers=dp.Lambdas(2)))
    assert "3/4 done, in 2 parts" in waiting.tree()


@dp.remote
def hesitate(ctx, n):
    return n or ctx.create_callback().result()


@dp.remote
def length(text):
    return len(text)


@pytest.mark.parametrize("size", [200_000, 600_000])
def test_a_jobs_part_may_be_larger_than_lambda_allows(tmp_path, capsys, size):
    def job(event, ctx):
        workers = dp.Lambdas(1, inside=dp.Threads())
        return dp.map_steps(ctx, length, ["a" * size, "b" * size], workers=workers).results()

    assert durable_local.run(job, store=tmp_path / "runs.db") == [size, size]
    assert "Lambda" not in capsys.readouterr().err
