"""A job from the command line, a script or a notebook: large values, lifted limits, and retries."""

import os

import pytest
from jupyter_client.manager import start_new_kernel

import durable_local
from durable_core import StepError, limits
from durable_local import LocalRunner, RunnerError, _jobs
from durable_runtime import durable
from support import NEVER, PATIENCE
from support.commands import cli
from support.processes import TESTS, python

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("blobs", ["None", "__import__('durable_aws').S3Blobs('real')"])
def test_large_values_lie_beside_the_store_until_the_run_is_removed(job, tmp_path, blobs):
    target = job(f"""
    @durable(blobs={blobs})
    def handler(event, ctx):
        return len(ctx.step(lambda: "x" * 300_000, name="large"))
    """)
    done = cli("run", target, "--name", "r")
    assert (done.stdout, "large stored over 256 KiB" in done.stderr) == (
        "300000\n",
        blobs == "None",
    )
    assert len(cli("show", "r", "large").stdout) > 300_000
    stored = LocalRunner(durable(lambda e, c: 0), store=".durable/runs.db").open({}, "r")
    assert stored.operation("large").result == "x" * 300_000
    (tmp_path / "r.json").write_text(cli("history", "r", "--json").stdout)
    cli("replay", "r.json", target)
    cli("rm", "r")
    assert not list(tmp_path.glob(".durable/*.blobs/*"))
    cli("run", target, "--strict", code=int(blobs == "None"))


def test_a_step_may_outlast_the_invocation_unless_it_is_strict(job):
    target = job(
        "\n    handler = durable(lambda e, ctx: ctx.step(lambda: time.sleep(0.2), name='s'))"
    )
    assert "s took" in cli("run", target, "--invocation-timeout", "0.1").stderr
    assert (
        "timed out" in cli("run", target, "--invocation-timeout", "0.1", "--strict", code=1).stderr
    )


def test_run_returns_the_result_and_says_which_limits_were_passed(monkeypatch, capsys):
    for module in (limits, _jobs):
        monkeypatch.setattr(module, "STORED_BYTES", 1000)
    assert durable_local.run(lambda n, ctx: len(ctx.step(lambda: "x" * n)), 2000) == 2000
    output = capsys.readouterr()
    assert (output.out, "the execution stored" in output.err) == ("", True)


def test_run_raises_the_runs_error_or_says_that_it_waits():
    with pytest.raises(StepError, match="ZeroDivisionError"):
        durable_local.run(lambda event, ctx: ctx.step(lambda: 1 / 0, retry=NEVER))
    with pytest.raises(RunnerError, match="waiting for a callback"):
        durable_local.run(lambda event, ctx: ctx.create_callback().result())


BROKEN = """
    def item(n):
        Tally("tally")(n)
        time.sleep(0.2 * (n == 20))
        return 1 // (n != 31 or os.path.exists("fixed"))

    @durable
    def handler(event, ctx):
        options = {"retry": Retry.never(), "completion": dp.Completion(), "batch_size": 2}
        return sum(dp.map_steps(ctx, item, range(40), name="m", **options).results())
"""


def test_show_names_the_failed_and_slowest_items_and_retry_mends_it(job, tmp_path, tally):
    assert "m[31]: failed" in cli("run", job(BROKEN), "--name", "r", code=1).stderr
    tree = cli("show", "r", "--timeline", "t.html").stdout
    assert ("✗ [31]" in tree, "slowest: [20-21]" in tree) == (True, True)
    assert "in item" in cli("show", "r", "m[31]").stdout
    assert (tmp_path / "t.html").read_text().count('class="tick"') == 8
    (tmp_path / "fixed").touch()
    assert (cli("retry", "r").stdout, tally.marks[40:]) == ("40\n", ["31"])
    (tmp_path / "r.json").write_text(cli("history", "r", "--json").stdout)
    cli("replay", "r.json", "job.py")


def test_a_scripts_run_is_retried_when_the_script_runs_again(job, tmp_path, tally):
    script = job(BROKEN + "\n    import durable_local; print(durable_local.run(handler, name='r'))")
    assert "durable retry r" in python(script).stderr
    (tmp_path / "fixed").touch()
    cli("retry", "r")
    assert (python(script).stdout, tally.marks[40:]) == ("40\n", ["31"])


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
