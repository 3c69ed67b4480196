"""map and parallel. A test that takes `workers` runs on threads and again in processes."""

import enum
import json
import logging
from dataclasses import dataclass
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import ChildContextError, Poll, Retry
from durable_local import Faults
from durable_local._service.connection import Connection
from support import ALL, NEVER, answer_all, error_of, event_types, result_of, run, runner_for, throw

FIRST = dp.Completion.first_successful()


@dataclass
class Reading:
    value: int


def statuses(batch):
    return "".join({"STARTED": "R"}.get(item.status, item.status[0]) for item in batch.items)


def replayed(make_batch, **options):
    """The run, and its batch as each invocation after the batch's end saw it."""
    seen = []

    def body(ctx):
        seen.append(make_batch(ctx))
        ctx.wait(3600)

    finished = run(body, **options)
    assert finished.status == "SUCCEEDED", finished.tree()
    assert len(seen) > 1
    assert all(batch == seen[0] for batch in seen)
    return finished, seen[0]


@pytest.mark.parametrize("flat", [False, True])
def test_every_operation_works_in_a_branch(workers, flat):
    def branch(ctx, n, index):
        stepped = ctx.step(lambda info: n if info.attempt == 2 else 1 / 0, at_most_once=True)
        ctx.wait(n)
        polled = ctx.wait_for_condition(lambda s: s + 1, initial=0, poll=Poll(lambda s: s == 2))
        child = ctx.run_in_child_context(lambda inner: inner.invoke("double", n))
        nested = dp.map_steps(ctx, abs, [-n, n], workers=workers).results()
        return [index, stepped, polled, child, nested, ctx.wait_for_callback(lambda: None)]

    def body(ctx):
        return dp.map(ctx, branch, [1, 2, 3], workers=workers, flat=flat).results()

    finished = answer_all(run(body, functions={"double": lambda n, _: 2 * n}))
    assert finished.result == [[n - 1, n, 2, 2 * n, [n, n], "yes"] for n in (1, 2, 3)]


def test_branches_may_be_named_and_differ_in_type(workers):
    branches = {"größe": lambda ctx: ctx.step(lambda: Reading(1), name="s"), "b": lambda ctx: (2,)}
    finished, batch = replayed(lambda ctx: dp.parallel(ctx, branches, name="p", workers=workers))
    assert batch.results() == [Reading(1), (2,)]
    assert finished.operation("p/größe/s").result == Reading(1)


def test_ids_are_those_of_aws_sdk():
    def body(ctx):
        ctx.wait(1)
        ctx.wait(1)
        dp.map(ctx, lambda c, _: c.step(int), "ab", name="m")
        dp.parallel(ctx, [lambda c: c.step(int)], flat=True, name="p")

    finished = run(body)
    paths = "m[0]", "m[0]/step#1", "m[1]", "p[0]/step#1"
    assert [finished.operation(path).id[:8] for path in paths] == [
        *("be82df04", "8ca92aec", "4fcce65e", "bcdab120")
    ]


def test_results_never_hides_a_failure(workers):
    _, batch = replayed(
        lambda c: dp.map(
            c, lambda _, n: 6 // n, [2, 0, 3], name="m", workers=workers, completion=ALL
        )
    )
    with pytest.raises(dp.BatchError, match=r"1 of 3 items failed. The first: m\[1\]") as raised:
        batch.results()
    assert raised.value.caused_by(ZeroDivisionError)
    assert (batch.results(skip_failed=True), batch.status) == ([3, 2], "FAILED")
    assert [type(error) for error in batch.errors()] == [ChildContextError]


@pytest.mark.parametrize(
    ("completion", "items", "expected", "reason"),
    [
        (dp.Completion.all_successful(), [1, 0, 1], "SFC", "FAILURE_TOLERANCE_EXCEEDED"),
        (dp.Completion(), [0, 0, 1], "FFS", "ALL_COMPLETED"),
        (FIRST, [0, 1, 1], "FSC", "MIN_SUCCESSFUL_REACHED"),
        (dp.Completion(min_successful=5), [1, 1], "SS", "ALL_COMPLETED"),
        (FIRST, [], "", "ALL_COMPLETED"),
        (
            dp.Completion(decide=lambda p: p.failure_count == 2),
            [0, 0, 1],
            "FFC",
            "CUSTOM_COMPLETION",
        ),
    ],
)
def test_a_policy_ends_the_batch_with_its_reason(workers, completion, items, expected, reason):
    options = {"workers": workers, "completion": completion, "max_concurrency": 1}
    _, batch = replayed(lambda ctx: dp.map(ctx, lambda _, n: 1 / n, items, **options))
    assert (statuses(batch), batch.completion_reason) == (expected, reason)
    assert batch.total_count == len(items) - batch.cancelled_count == len(expected.strip("C"))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("size", [1, 300_000], ids=["stored", "rebuilt"])
def test_an_early_end_is_final_though_a_suspended_branch_could_go_on(workers, size, flat, tally):
    def late(ctx):
        ctx.wait(60)
        return ctx.step(tally)

    branches = [late, lambda ctx: ctx.step(lambda: "x") * size, tally]
    options = {"completion": FIRST, "flat": flat, "max_concurrency": 2}
    finished, batch = replayed(
        lambda c: dp.parallel(c, branches, workers=type(workers)(1), **options)
    )
    assert (statuses(batch), batch.results()) == ("RSC", ["x" * size])
    assert event_types(finished).count("ContextSucceeded") == 1 + (not flat)
    assert tally.marks == []


def test_an_early_end_joins_what_is_running(workers, new_flag):
    begun, decided = new_flag(), new_flag()

    def slow(ctx):
        begun.set()
        decided.wait()
        return ctx.step(lambda: "joined")

    def decide(progress):
        decided.set()
        return True

    branches = [slow, lambda ctx: begun.wait(), lambda ctx: "never"]
    completion = dp.Completion(decide=decide)
    _, batch = replayed(lambda c: dp.parallel(c, branches, workers=workers, completion=completion))
    assert (statuses(batch), batch.results()) == ("SSC", ["joined", None])


@pytest.mark.parametrize("flat", [False, True])
def test_a_large_result_is_rebuilt_without_running_a_step_again(workers, flat, tally):
    def item(ctx, letter):
        return ctx.step(lambda: tally(letter) and letter * 100_000) * (4 if letter == "a" else 1)

    _, batch = replayed(lambda ctx: dp.map(ctx, item, "abcd", workers=workers, flat=flat))
    assert [len(text) for text in batch.results()] == [400_000, 100_000, 100_000, 100_000]
    assert sorted(tally.marks) == list("abcd")


def test_a_suspended_branch_keeps_its_slot_but_frees_its_worker(workers):
    def body(ctx):
        ask = lambda c, _: c.create_callback().result()  # noqa: E731
        return dp.map(ctx, ask, range(10), workers=type(workers)(1), max_concurrency=2).results()

    waiting, open_at_once = run(body), []
    while waiting.callbacks:
        open_at_once.append(len(waiting.callbacks))
        waiting.callbacks[0].succeed(waiting.callbacks[0].path)
        waiting.resume()
    assert open_at_once == [2] * 9 + [1]
    assert waiting.result == [f"map#1[{index}]/callback#1" for index in range(10)]


def test_flat_inside_flat_inside_virtual_names_only_real_parents(workers):
    def spread(fn, ctx, _=None):
        return dp.map(ctx, fn, "ab", flat=True, workers=workers).results()

    inner = partial(spread, lambda ctx, letter: ctx.step(lambda: letter))
    outer = partial(spread, lambda ctx, _: inner(ctx))
    finished = run(lambda ctx: ctx.run_in_child_context(outer, virtual=True))
    assert finished.result == [["a", "b"]] * 2
    maps = {each.id for each in finished.operations if each.subtype == "Map"}
    assert {each.parent_id for each in finished.operations} == {None, *maps}


def test_a_retry_resumes_while_a_sibling_computes(workers, new_flag):
    retried = new_flag()

    def flaky(ctx):
        attempt = lambda info: retried.set() if info.attempt == 2 else throw(OSError())  # noqa: E731
        ctx.step(attempt, retry=Retry(initial_delay=1))

    finished = run(lambda ctx: dp.parallel(ctx, [flaky, lambda _: retried.wait()], workers=workers))
    assert (finished.result["items"][1]["status"], finished.invocations) == ("SUCCEEDED", 1)


def test_an_answer_that_a_reply_has_shown_resumes_its_branch(workers, new_flag):
    answered = new_flag()

    class Answerer:
        def progressed(self, progress):
            if progress.finished_count == 1:
                waiting.callback("question").succeed("early")
                answered.set()

    branches = [
        lambda ctx: ctx.create_callback(name="question").result(),
        lambda ctx: None,
        lambda ctx: ctx.step(answered.wait),
    ]

    def body(ctx):
        return dp.parallel(ctx, branches, workers=type(workers)(1)).results()

    waiting = runner_for(body, observers=[Answerer()]).open()
    assert (waiting.resume().result, waiting.invocations) == (["early", None, None], 1)


@pytest.mark.slow
def test_calls_stay_within_their_caps(workers, monkeypatch):
    calls, checkpoint = [], Connection.checkpoint

    def spy(self, arn, token, updates):
        calls.append((len(updates), len(json.dumps(updates))))
        return checkpoint(self, arn, token, updates)

    def body(ctx):
        large = dp.map(ctx, lambda c, _: "x" * 100_000, range(1000), workers=workers)
        return large.success_count, dp.map(ctx, lambda c, n: n, range(1000)).success_count

    monkeypatch.setattr(Connection, "checkpoint", spy)
    assert result_of(body) == [1000, 1000]  # the service refuses a child before its parent
    assert max(count for count, _ in calls) <= 250
    assert 400_000 < max(size for _, size in calls) <= 750 * 1024


def test_the_logger_is_silent_only_in_the_branch_that_replays(workers, caplog):
    caplog.set_level(logging.INFO)

    def branch(ctx, name):
        ctx.logger.info("%s begins", name)
        if name != "c":
            ctx.wait(60 if name == "a" else 600)
        ctx.logger.info("%s ends", name)

    result_of(lambda ctx: dp.map(ctx, branch, "abc", workers=workers, max_concurrency=2))
    assert sorted(caplog.messages) == [f"{n} {verb}" for n in "abc" for verb in ("begins", "ends")]


@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
def test_a_service_failure_in_a_branch_spends_nothing(workers, fault):
    def body(ctx):
        item = lambda c, _: c.step(lambda info: info.attempt, retry=NEVER)  # noqa: E731
        return dp.map(ctx, item, range(4), workers=workers).results()

    finished = run(body, faults=Faults(**{fault: 1}))
    assert (finished.result, finished.invocations) == ([1] * 4, 2)


def test_a_branch_may_not_use_its_parents_context(workers):
    finished = run(lambda ctx: dp.map(ctx, lambda _, n: ctx.step(int), [1], workers=workers))
    assert finished.error.error_type == "UsageError"
    assert "context" in finished.error.message
    assert not any(operation.type == "STEP" for operation in finished.operations)


def test_a_step_in_a_branch_may_not_start_an_operation(workers):
    item = lambda ctx, _: ctx.step(lambda: ctx.wait(1))  # noqa: E731
    assert "inside a step" in error_of(lambda c: dp.map(c, item, [1], workers=workers)).message


@pytest.mark.parametrize("finished_first", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_switching_flat_is_noticed(flat, finished_first):
    layouts = [flat]

    def body(ctx):
        item = lambda c, _: c.step(int) if finished_first else c.wait(1)  # noqa: E731
        dp.map(ctx, item, [1], flat=layouts[-1])
        ctx.wait(1)

    waiting = runner_for(body).start()
    layouts.append(not flat)
    assert waiting.resume().error.error_type == "NonDeterminismError"


def test_a_run_begun_on_threads_resumes_on_processes(tally):
    settings = [dp.Threads()]

    def item(ctx, n):
        reading = ctx.step(lambda: tally(n) and Reading(n))
        ctx.wait(1)
        return reading.value

    waiting = runner_for(
        lambda c: dp.map(c, item, range(4), workers=settings[-1]).results()
    ).start()
    settings.append(dp.Processes(2))
    assert (waiting.resume().result, len(tally.marks)) == ([0, 1, 2, 3], 4)


def test_a_batch_result_can_be_stored_and_returned():
    def inner(ctx):
        return dp.map(ctx, lambda _, n: 1 // n, [1, 0], name="m")

    _, batch = replayed(lambda ctx: ctx.run_in_child_context(inner))
    assert batch.errors()[0].caused_by(ZeroDivisionError)
    plain = result_of(inner)["items"]
    assert (plain[0]["result"], plain[1]["error"]["path"]) == (1, "m[1]")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda ctx: dp.map(ctx, max, {1, 2}), "sorted(items)"),
        (lambda ctx: dp.map(ctx, max, [1], workers=4), "Threads(...) or Processes(...)"),
        (lambda ctx: dp.map(ctx, max, [1], workers=dp.Processes(0)), "at least 1"),
        (lambda ctx: dp.map(max, [1], ctx), "must be the Context"),
        (lambda ctx: dp.map_steps(ctx, abs, [1], batch_size=0), "batch_size"),
        (lambda ctx: dp.parallel(ctx, [3]), "takes a function"),
    ],
)
def test_a_bad_call_is_explained_before_any_checkpoint(call, reason):
    finished = run(call)
    assert reason in finished.error.message
    assert finished.operations == []


class Word(enum.StrEnum):
    LOAD = "load"


class Loud(str):
    pass


@pytest.mark.parametrize("text", [Word.LOAD, Loud("load")], ids=["enum", "subclass"])
def test_a_subclass_of_str_serves_as_any_name(workers, text):
    def branch(ctx):
        ctx.step(int, name=text)
        return ctx.invoke(text, tenant_id=text)

    def body(ctx):
        return dp.parallel(ctx, {text: branch}, name=text, workers=workers).results()

    finished = run(body, functions={"load": lambda event, context: context.tenant_id})
    assert finished.result == ["load"]
    assert finished.operation("load/load/load").name == "load"
