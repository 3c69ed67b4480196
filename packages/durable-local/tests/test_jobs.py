"""A job from the command line, a script or a notebook: large values, lifted limits, and retries."""

import json
import os
import re
import time

import pytest
from jupyter_client.manager import start_new_kernel

import durable_local
import durable_parallel as dp
from durable_core import Retry, StepError, limits
from durable_local import LocalRunner, RunnerError
from durable_local._runner.source import Source
from durable_runtime import durable
from support import NEVER, PATIENCE
from support.command_line import cli, suggested
from support.processes import TESTS, python

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.slow
@pytest.mark.parametrize("blobs", ["None", "__import__('durable_aws').S3Blobs('real')"])
def test_large_values_lie_beside_the_store_until_the_run_is_removed(job, tmp_path, blobs):
    target = job(f"""
    @durable(blobs={blobs})
    def handler(event, ctx):
        return len(ctx.step(lambda: "x" * 1_100_000, name="large"))
    """)
    done = cli("run", target, "--name", "r")
    assert (done.stdout, "Lambda" in done.stderr) == ("1100000\n", False)
    assert len(cli("show", "r", "large").stdout) > 1_100_000
    stored = LocalRunner(durable(lambda e, c: 0), store=".durable/runs.db").open({}, "r")
    assert stored.operation("large").result == "x" * 1_100_000
    (tmp_path / "r.json").write_text(cli("history", "r", "--json").stdout)
    cli("replay", "r.json", target)
    cli("rm", "r")
    assert not list(tmp_path.glob(".durable/*.blobs/*"))
    cli("run", target, "--strict", code=int(blobs == "None"))


@pytest.mark.slow
def test_a_step_may_outlast_the_invocation_unless_it_is_strict(job):
    target = job(
        "\n    handler = durable(lambda e, ctx: ctx.step(lambda: time.sleep(0.2), name='s'))"
    )
    assert "s: succeeded" in cli("run", target, "--invocation-timeout", "0.1").stderr
    assert (
        "timed out" in cli("run", target, "--invocation-timeout", "0.1", "--strict", code=1).stderr
    )


def test_run_returns_the_result_and_knows_no_quota(monkeypatch, capsys):
    monkeypatch.setattr(limits, "STORED_BYTES", 1000)
    assert durable_local.run(lambda n, ctx: len(ctx.step(lambda: "x" * n)), 2000) == 2000
    output = capsys.readouterr()
    assert (output.out, "Lambda" in output.err) == ("", False)


def test_run_raises_the_runs_error_or_says_that_it_waits():
    with pytest.raises(StepError, match="ZeroDivisionError"):
        durable_local.run(lambda event, ctx: ctx.step(lambda: 1 / 0, retry=NEVER))
    with pytest.raises(RunnerError, match="waiting for a callback"):
        durable_local.run(lambda event, ctx: ctx.create_callback().result())


BROKEN = """
    def item(n):
        Tally("tally")(n)
        return 1 // (n != 31 or os.path.exists("fixed"))

    @durable
    def handler(event, ctx):
        options = {"retry": Retry.never(), "completion": dp.Completion(), "batch_size": 2}
        return sum(dp.map_steps(ctx, item, range(40), name="m", **options).results())
"""


@pytest.mark.slow
def test_show_names_the_failed_items_and_retry_mends_it(job, tmp_path, tally):
    assert "m[31]: failed" in cli("run", job(BROKEN), "--name", "r", code=1).stderr
    tree = cli("show", "r", "--timeline", "t.html").stdout
    assert "✗ [31]" in tree
    assert "in item" in cli("show", "r", "m[31]").stdout
    assert (tmp_path / "t.html").read_text().count('class="tick"') == 8
    (tmp_path / "fixed").touch()
    assert (cli("retry", "r").stdout, tally.marks[40:]) == ("40\n", ["31"])
    (tmp_path / "r.json").write_text(cli("history", "r", "--json").stdout)
    cli("replay", "r.json", "job.py")


@pytest.mark.slow
def test_a_scripts_run_is_retried_when_the_script_runs_again(job, tmp_path, tally):
    script = job(BROKEN + "\n    import durable_local; print(durable_local.run(handler, name='r'))")
    assert "durable retry r" in python(script).stderr
    (tmp_path / "fixed").touch()
    cli("retry", "r")
    assert (python(script).stdout, tally.marks[40:]) == ("40\n", ["31"])


@pytest.mark.slow
def test_a_notebook_can_be_interrupted_and_go_on(tmp_path, new_flag, tally):
    reached, release = new_flag(), new_flag()
    cell = f"""
        import durable_local, durable_parallel as dp, numpy as np
        from support import Flag, Tally

        def item(n):
            Tally("tally")(n)
            if n == 2:
                Flag({reached.path!r}).set()
                Flag({release.path!r}).wait()
            return np.full(100_000, n)

        def handler(event, ctx):
            first = dp.map_steps(ctx, item, range(2), workers=dp.Processes(1)).results()
            return sum(a[0] for a in [*first, *dp.imap(ctx, item, [2], workers=dp.Processes(1))])
    """
    env = os.environ | {"PYTHONPATH": str(TESTS), "IPYTHONDIR": str(tmp_path)}
    manager, kernel = start_new_kernel(env=env, cwd=str(tmp_path))
    try:
        assert kernel.execute(cell, reply=True, timeout=PATIENCE)["content"]["status"] == "ok"
        kernel.execute("durable_local.run(handler, name='r')", stop_on_error=False)
        reached.wait()
        manager.interrupt_kernel()
        assert kernel.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "KeyboardInterrupt"
        release.set()
        again = "assert durable_local.run(handler, name='r') == 3"
        assert kernel.execute(again, reply=True, timeout=PATIENCE)["content"]["status"] == "ok"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert tally.marks == ["0", "1", "2", "2"]


class Clock:
    """Sleeping moves it, so that a job's waits take their time and the test's do not."""

    def __init__(self, monkeypatch):
        self.slept, real = 0, time.time
        monkeypatch.setattr(time, "time", lambda: real() + self.slept)
        monkeypatch.setattr(time, "sleep", self.sleep)

    def sleep(self, seconds):
        self.slept += seconds


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def second_try(info):
    return 1 / (info.attempt - 1)


def in_a_flow(ctx):
    graph = dp.Flow()
    dp.flow(ctx, graph, outputs=[graph.node("n", lambda node: node.wait(600))])


LATER = Retry(initial_delay=600, max_delay=600, jitter="none")
WAITS = {
    "wait": lambda ctx: ctx.wait(600),
    "step": lambda ctx: ctx.step(second_try, retry=LATER),
    "child": lambda ctx: ctx.run_in_child_context(lambda inner: inner.wait(600)),
    "poll": lambda ctx: ctx.wait_for_condition(
        lambda n: n + 1, initial=0, poll=lambda n, _: 600 if n == 1 else None
    ),
    "chunk": lambda ctx: dp.map_steps(
        ctx, lambda n, info: second_try(info), range(3), batch_size=2, retry=LATER
    ).results(),
    "branch": lambda ctx: dp.map(ctx, lambda inner, n: inner.wait(n), [300, 600]).results(),
    "stream": lambda ctx: list(dp.imap(ctx, lambda n, info: second_try(info), [1], retry=LATER)),
    "flow": in_a_flow,
}


@pytest.mark.parametrize("kind", WAITS)
def test_a_job_sits_out_a_short_wait_inside_its_one_invocation(kind, clock, capsys):
    calls = []
    durable_local.run(lambda event, ctx: [calls.append(kind), WAITS[kind](ctx)])
    assert (len(calls), round(clock.slept, -2)) == (1, 600)
    assert re.search(r": waiting, \d+m.* left", capsys.readouterr().err)


def test_an_async_job_sits_out_a_wait_too():
    calls = []

    async def handler(event, ctx):
        calls.append(event)
        await ctx.wait(1)

    durable_local.run(handler)
    assert len(calls) == 1


def test_a_job_sits_out_the_wait_of_a_function_that_it_invoked(clock):
    durable_local.run(lambda event, ctx: ctx.wait(600) if event else ctx.recurse(1))
    assert round(clock.slept, -2) == 600


@pytest.mark.slow
def test_a_job_stops_at_a_long_wait_and_goes_on_when_it_is_near(clock):
    handler = lambda event, ctx: ctx.wait(3600, name="lunch") or "fed"  # noqa: E731
    with pytest.raises(RunnerError, match=r"lunch waits until 2\d{3}-.* in (1h|59m)"):
        durable_local.run(handler, name="r")
    assert clock.slept == 0
    clock.sleep(3000)
    assert (durable_local.run(handler, name="r"), round(clock.slept, -2)) == ("fed", 3600)
    assert (durable_local.run(handler, skip_waits=True), round(clock.slept, -2)) == ("fed", 3600)


@pytest.mark.slow
def test_the_command_says_when_to_resume_and_can_skip_the_wait(job):
    target = job("\n    handler = durable(lambda e, ctx: ctx.wait(86400, name='nap') or 1)")
    told = cli("run", target, "--name", "r", code=3).stderr
    assert "nap waits until" in told
    then, now = suggested(told)
    cli(*then, code=3)
    assert cli(*now).stdout == "1\n"


HINTED = """
    def fragile(n):
        return 1 // (n or os.path.exists("fixed"))

    @durable
    def handler(event, ctx):
        options = {"retry": Retry.never(), "completion": dp.Completion()}
        items = [0, 1] if event["case"] != "items" else [2 + os.path.exists("fixed")]
        batch = dp.map_steps(ctx, fragile, items, name="-a map", **options)
        if event["case"] == "items":
            return os.path.exists("fixed") or ctx.create_callback(name="go").result()
        if event["case"] != "plain":
            ctx.step(int, name="charge", at_most_once=event["case"] == "once")
        return batch.results()
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "repeat", "once"])
def test_the_hint_after_a_failure_works_as_printed(job, tmp_path, case):
    options = "--input", json.dumps({"case": case}), "--store", "my store.db"
    _, hint = suggested(cli("run", job(HINTED), "--name", "r", *options, code=1).stderr)
    (tmp_path / "fixed").touch()
    if case != "plain":
        assert suggested(cli("retry", "r", *options[2:], code=2).stderr) == [hint]
    assert json.loads(cli(*hint).stdout) == [1, 1]


@pytest.mark.slow
def test_after_nondeterminism_the_hint_is_no_plain_retry(job, tmp_path):
    cli("run", job(HINTED), "--name", "r", "--input", '{"case": "items"}', code=3)
    cli("callback", "succeed", "r", "go")
    (tmp_path / "fixed").touch()
    _, hint = suggested(cli("resume", "r", code=1).stderr)
    assert hint == ["retry", "r", "--from=-a map"]
    assert cli(*hint).stdout == "true\n"


def test_an_invocation_has_thirty_minutes_by_default():
    handler = durable(lambda event, ctx: ctx.lambda_context.get_remaining_time_in_millis())
    assert 900_000 < LocalRunner(handler).run().result <= 1_800_000


@pytest.mark.parametrize(
    ("more", "seconds"), [({}, 1800), ({"is_strict": True}, 900), ({"version": 2}, 900)]
)
def test_only_an_older_jobs_default_timeout_becomes_todays_default(more, seconds):
    stored = {"handler": "job.py", "functions": {}, "directory": ".", "invocation_timeout": 900}
    assert Source.read(json.dumps(stored | more)).invocation_timeout == seconds
