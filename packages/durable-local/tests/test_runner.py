import itertools
import sys
import threading
import time
import warnings
from datetime import datetime, timedelta

import pytest

import durable_parallel as dp
from durable_core import replay_safe
from durable_local import Faults, LocalRunner, RunnerError
from durable_runtime import durable
from support import answer_all, event_types, run, runner_for


def test_start_makes_one_invocation_and_advance_fires_only_what_is_due():
    waiting = runner_for(lambda ctx: [ctx.wait(60), ctx.wait(60)]).start()
    assert (waiting.status, waiting.invocations) == ("RUNNING", 1)
    assert waiting.advance(30).invocations == 1
    assert waiting.advance(timedelta(seconds=30)).invocations == 2
    assert waiting.advance(60).status == "SUCCEEDED"


def test_a_three_day_timeout_takes_no_thread_and_no_sleep(monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    monkeypatch.setattr(threading.Thread, "start", pytest.fail)
    waiting = run(lambda ctx: ctx.wait_for_callback(id, timeout=timedelta(days=3)))
    assert waiting.advance(timedelta(days=2)).status == "RUNNING"
    assert waiting.advance(timedelta(days=1)).error.error_type == "Callback.Timeout"


def test_answering_invokes_nothing_and_can_be_done_once():
    waiting = run(lambda ctx: ctx.create_callback(name="ok").result())
    (callback,) = waiting.callbacks
    callback.succeed("yes")
    assert (waiting.invocations, waiting.callbacks) == (1, [])
    with pytest.raises(RunnerError, match="closed"):
        callback.fail()
    with pytest.raises(LookupError, match="No callback named 'ok' is open"):
        waiting.callback("ok")


def test_a_callback_of_an_invoked_function_can_be_answered():
    asker = durable(lambda event, ctx: ctx.create_callback(name="deep").result())
    waiting = run(lambda ctx: ctx.invoke("asker"), functions={"asker": asker})
    waiting.callback("deep").succeed("found")
    assert waiting.resume().result == "found"


def test_timers_that_are_due_together_fire_in_the_order_they_were_set(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)

    def body(ctx):
        for name in "cab":
            ctx.create_callback(name=name, timeout=5)
        ctx.wait(5, name="last")

    history = run(body).history
    ends = ("CallbackTimedOut", "WaitSucceeded")
    assert [e["Name"] for e in history if e["EventType"] in ends] == ["c", "a", "b", "last"]


def test_the_execution_times_out_on_the_same_clock():
    finished = run(lambda ctx: ctx.wait(100), execution_timeout=60)
    assert (finished.status, event_types(finished)[-1]) == ("TIMED_OUT", "ExecutionTimedOut")


@pytest.mark.slow
def test_history_has_the_shape_that_boto3_gives():
    import boto3
    from botocore.validate import ParamValidator

    from support.everything import FUNCTIONS, handler

    model = boto3.client("lambda").meta.service_model
    shape = model.operation_model("GetDurableExecutionHistory").output_shape
    history = answer_all(LocalRunner(handler, functions=FUNCTIONS).run()).history
    report = ParamValidator().validate({"Events": history}, shape)
    assert not report.has_errors(), report.generate_report()
    assert [event["EventId"] for event in history] == list(range(1, len(history) + 1))
    assert all(isinstance(event["EventTimestamp"], datetime) for event in history)


def forever(ctx):
    for _ in itertools.count():
        ctx.wait(1)


def test_an_interrupted_invocation_does_not_last_until_the_run_is_resumed(tally, monkeypatch):
    def body(ctx):
        ctx.step(int)
        if tally() == 1:
            raise KeyboardInterrupt

    interrupted = runner_for(body).open()
    with pytest.raises(KeyboardInterrupt):
        interrupted.resume()
    last, tomorrow = interrupted.history[-1], time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    closing = interrupted.resume().history[last["EventId"]]
    assert closing["InvocationCompletedDetails"]["EndTimestamp"] == last["EventTimestamp"]


def test_a_run_that_can_never_end_stops_with_a_message():
    with pytest.raises(RunnerError, match="may never end: its handler was invoked 20 times"):
        run(forever, max_invocations=20)
    with pytest.raises(RunnerError, match="may never end: invokes have nested"):
        run(lambda ctx: ctx.recurse({}, with_level=True), max_invocations=20)
    crashing = run(lambda ctx: sys.exit(1))
    assert (crashing.error.error_type, crashing.invocations) == ("Runtime.ExitError", 5)


def test_replaying_always_exposes_a_nondeterministic_handler():
    def body(ctx):
        ctx.step(int, name=f"call {next(counter)}")
        return replay_safe.random(ctx)

    counter = itertools.count()
    assert run(body).status == "SUCCEEDED"
    assert run(body, faults=Faults(replay_always=True)).error.error_type == "NonDeterminismError"


@pytest.mark.parametrize("stored", [False, True])
def test_a_known_name_continues_its_run_but_only_with_its_input(stored, tmp_path, tally):
    runner = runner_for(
        lambda c: [c.step(tally), c.wait(1)], store=tmp_path / "s" if stored else None
    )
    runner.start({"a": 1, "b": 2}, name="job")
    assert runner.run({"b": 2, "a": 1}, name="job").result == [1, None]
    assert runner.run({"a": 1, "b": 2}, name="job").invocations == 2
    with pytest.raises(RunnerError, match="different input"):
        runner.run({"a": True, "b": 2}, name="job")


def test_an_unknown_operation_lists_the_known_ones():
    with pytest.raises(LookupError, match="'only'"):
        run(lambda ctx: ctx.step(int, name="only")).operation("other")


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ({"Status": "PENDING"}, "no pending operations"),
        ({"Status": "RETRY"}, "not valid"),
        ({"Status": "SUCCEEDED", "Error": {}}, "not valid"),
        (42, "decorated with @durable"),
    ],
)
def test_an_invalid_response_fails_the_execution(response, reason):
    assert reason in LocalRunner(lambda event, context: response).run().error.message


def test_passing_the_operation_quota_names_it(monkeypatch):
    monkeypatch.setattr("durable_core.limits.OPERATIONS", 50)
    finished = run(lambda ctx: [ctx.step(int) for _ in range(60)])
    assert ("may have 50 operations" in finished.error.message, finished.invocations) == (True, 1)


@pytest.mark.slow
def test_passing_the_storage_quota_names_it():
    finished = run(lambda ctx: dp.map_steps(ctx, lambda _: "x" * 250_000, range(450)))
    assert ("may store 100 MiB" in finished.error.message, finished.invocations) == (True, 1)


@pytest.mark.slow
def test_the_fixture_shows_the_tree_of_a_failed_test(pytester):
    pytester.makepyfile("""
        from durable_runtime import durable

        def test_it(durable_runner):
            handler = durable(lambda event, ctx: ctx.step(lambda: 1 / 0, name="divide"))
            assert durable_runner(handler).run().status == "SUCCEEDED"
    """)
    report = pytester.runpytest_subprocess()
    report.assert_outcomes(failed=1)
    report.stdout.fnmatch_lines(["*divide  failed*6 attempts*ZeroDivisionError*"])


pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_of_two_callbacks_with_one_name_the_live_one_is_answered():
    def body(ctx):
        ask = lambda c: c.wait_for_callback(str, name="ok")  # noqa: E731
        first = dp.Completion.first_successful()
        dp.parallel(ctx, [ask, lambda c: 1], completion=first, workers=dp.Threads(1))
        return ask(ctx)

    (waiting := run(body)).callback("ok").succeed("x" * 1_000_000)
    assert len(waiting.resume().result) == 1_000_000


@pytest.mark.parametrize(
    ("workflow", "reason"),
    [
        (lambda n, ctx: "x" * 1_100_000, "AWS allows 1 MB"),
        (lambda n, ctx: ctx.invoke("other"), "unqualified"),
        (lambda n, ctx: n == 15 or ctx.recurse(n + 1), "chain of 16"),
    ],
)
def test_what_aws_would_refuse_gets_a_warning_and_still_runs(workflow, reason, caplog):
    runner = LocalRunner(durable(workflow), functions={"other": durable(lambda event, ctx: 1)})
    with pytest.warns(UserWarning, match=reason):
        assert runner.run(0).result
    with warnings.catch_warnings(action="error"):
        assert runner.run(0).result
    assert reason in caplog.text
