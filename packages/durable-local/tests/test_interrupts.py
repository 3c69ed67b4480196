"""Ctrl-C, a debugger, pytest's own outcomes and `durable stop`, at any moment."""

import inspect
import itertools
import sys

import pytest

import durable_parallel as dp
from support import PATIENCE, run, runner_for
from support.command_line import cli
from support.processes import has_ended, started

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("outcome", [pytest.fail, pytest.skip])
def test_pytests_own_outcomes_pass_through(workers, outcome, tally):
    once = lambda _: tally() == 1 and outcome("must be seen")  # noqa: E731
    with pytest.raises(outcome.Exception, match="must be seen"):
        run(lambda ctx: dp.map_steps(ctx, once, [0], workers=workers))


@pytest.mark.slow
def test_pytest_timeout_ends_a_test_whose_branch_is_stuck(pytester):
    pytester.makepyfile("""
        import threading, durable_parallel as dp, durable_runtime
        def test_stuck(durable_runner):
            stuck = lambda event, ctx: dp.parallel(ctx, [lambda c: threading.Event().wait()])
            durable_runner(durable_runtime.durable(stuck)).run()
    """)
    pytester.runpytest_subprocess("--timeout=1", timeout=60).assert_outcomes(failed=1)


@pytest.mark.slow
@pytest.mark.parametrize("store", [None, "runs.db"])
def test_an_interrupt_at_any_call_leaves_the_run_whole(store):
    def interrupt_at(moment):
        calls = itertools.count()

        def profile(frame, event, _):
            is_ours = frame.f_globals["__name__"].startswith("durable_local._s")
            if frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be being collected
                return
            if is_ours and event in ("call", "c_return") and next(calls) == moment:
                raise KeyboardInterrupt

        sys.setprofile(profile)
        return calls

    runner = runner_for(lambda ctx: ctx.step(lambda info: 1 // (info.attempt - 1)), store=store)
    for moment in itertools.count(0, 7):
        current = runner.open({}, str(moment))
        calls = interrupt_at(moment)
        try:
            current.resume()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert current.resume().result == 1, moment
        assert runner.open({}, str(moment)).history == current.history, moment
        if next(calls) <= moment:
            break
    assert moment > 100


def test_quitting_the_debugger_stops_the_run_as_ctrl_c_does(job, tally):
    source = """
    @durable
    def handler(event, ctx):
        with ctx.compensating() as undo:
            undo.add(lambda: Tally("tally")("undone"))
            ctx.step(lambda: [Tally("tally")(), breakpoint(), int()])
    """
    with started("-m", "durable_local", "run", job(source), stdin=-1) as process:
        _, errors = process.communicate("q\ny\n")
    assert (process.returncode, tally.marks, "durable resume" in errors) == (130, ["ran"], True)


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["Threads", "Processes"])
def test_stop_ends_a_runner_in_the_middle_of_an_item(job, workers):
    source = f"""
    def item(_):
        print("busy", os.getpid(), flush=True)
        __import__('threading').Event().wait()
    handler = durable(lambda event, ctx: dp.map_steps(ctx, item, [0], workers=dp.{workers}(1)))
    """
    with started("-m", "durable_local", "run", job(source), "--name", "r") as process:
        pid = next(line for line in process.stderr if line.startswith("busy")).split()[1]
        cli("stop", "r")
        assert (process.wait(PATIENCE), has_ended(pid)) == (1, True)
