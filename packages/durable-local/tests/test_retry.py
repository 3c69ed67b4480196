"""Retrying a run: only what made it fail runs again."""

import json
import shutil
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import StepError
from durable_local import LocalRunner, RunnerError
from durable_runtime import durable
from support import ALL, NEVER, ROOT, failing, run, runner_for


class Work:
    """Steps that note their keys, and fail while they are broken."""

    def __init__(self, tally, folder):
        self.tally, self.file = tally, folder / "broken"
        self.breaks()

    def breaks(self, *names):
        self.file.write_text(json.dumps(names))

    def __call__(self, name, info):
        self.tally(f"{name} {info.idempotency_key}")
        if name in json.loads(self.file.read_text()):
            raise ValueError(f"{name} is broken")
        return name

    def step(self, ctx, name, **options):
        return ctx.step(partial(self, name), name=str(name), retry=NEVER, **options)

    def retry(self, failed, path=None):
        """Fix everything, and return the steps that ran: with a `*` if under a new key."""
        assert failed.status != "SUCCEEDED"
        before = self.tally.marks
        names = {mark.split()[0] for mark in before}
        self.breaks()
        assert failed.retry(path).status == "SUCCEEDED", failed.tree()
        ran = [(mark.split()[0], mark in before) for mark in self.tally.marks[len(before) :]]
        return " ".join(sorted(name + "*" * (name in names and not same) for name, same in ran))


@pytest.fixture
def work(tally, tmp_path):
    return Work(tally, tmp_path)


def test_the_failed_step_runs_again_with_its_key_and_the_failure_stays(work):
    work.breaks("b")
    failed = run(lambda ctx: [work.step(ctx, name) for name in "abc"])
    assert (work.retry(failed), failed.result) == ("b c", ["a", "b", "c"])
    assert "ExecutionFailed" in [event["EventType"] for event in failed.history]
    assert "retried after: ValueError: b is broken" in failed.tree()


def test_from_a_path_steps_that_had_succeeded_get_new_keys(work):
    work.breaks("c")
    assert work.retry(run(lambda ctx: [work.step(ctx, name) for name in "abc"]), "b") == "b* c"


def batch_of(form, work, workers, ctx, items, **options):
    options |= {"name": "m", "workers": workers}
    if form in ("steps", "chunks"):
        size = 3 if form == "chunks" else 1
        return dp.map_steps(ctx, work, items, retry=NEVER, batch_size=size, **options)
    branch = lambda c, n: [work.step(c, f"pre{n}"), work.step(c, n)][1]  # noqa: E731
    return dp.map(ctx, branch, items, flat=form == "flat", **options)


forms = pytest.mark.parametrize("form", ["steps", "chunks", "nested", "flat"])


@forms
def test_only_the_failed_items_run_again(work, workers, form):
    work.breaks(1, 4)
    failed = run(lambda c: batch_of(form, work, workers, c, range(6), completion=ALL).results())
    assert (work.retry(failed), failed.result) == ("1 4", [*range(6)])


@forms
def test_an_item_can_be_started_from(work, form):
    def body(ctx):
        batch_of(form, work, dp.Threads(1), ctx, range(3)).results()
        work.step(ctx, "end")

    work.breaks("end")
    expected = "1* end" + " pre1*" * (form in ("nested", "flat"))
    assert work.retry(run(body), "m[1]") == expected


def test_unstarted_items_run_too_also_in_a_nested_map(work):
    def outer(ctx, n):
        return batch_of("steps", work, dp.Threads(1), ctx, [2 * n, 2 * n + 1]).results()

    work.breaks(2)
    failed = run(lambda ctx: dp.map(ctx, outer, range(3), workers=dp.Threads(1)).results())
    assert (work.retry(failed), failed.result) == ("2 3 4 5", [[0, 1], [2, 3], [4, 5]])


def test_in_a_flow_the_unhandled_node_and_its_dependents_run_again(work):
    def body(ctx):
        graph = dp.Flow()
        node = lambda name, **o: graph.node(name, lambda n: work.step(n, name), **o)  # noqa: E731
        bad, routed, other = node("bad"), node("routed"), node("other")
        ends = [node("next", after=bad), node("always", after=bad.completed()), other]
        dp.flow(ctx, graph, outputs=[*ends, node("route", after=routed.failed())])

    work.breaks("bad", "routed")
    assert work.retry(run(body)) == "always* bad next"


def test_what_a_stream_did_before_the_failure_stays(work):
    def body(ctx):
        for n in dp.imap(ctx, work, range(4), retry=NEVER):
            work.step(ctx, f"use{n}")

    work.breaks(2)
    assert work.retry(run(body)) == "2 use2 use3"


def test_a_handled_failure_stays_and_so_does_all_after_it(work):
    def body(ctx):
        try:
            work.step(ctx, "first")
        except StepError:
            work.step(ctx, "fallback")
        return 1 / (work.file.read_text() == "[]")

    work.breaks("first")
    assert work.retry(run(body)) == ""


@pytest.mark.parametrize("has_cause", [True, False])
def test_a_failure_behind_the_handlers_own_error_is_found(work, has_cause):
    def body(ctx):
        try:
            work.step(ctx, "a")
        except StepError as error:
            if has_cause:
                work.step(ctx, "alert")
            raise RuntimeError("no good") from (error if has_cause else None)
        return work.step(ctx, "b")

    work.breaks("a")
    assert work.retry(run(body)) == "a b"


def test_an_invoked_execution_keeps_what_it_stored(work):
    callee = durable(lambda event, ctx: [work.step(ctx, name) for name in "ab"])
    work.breaks("b")
    assert work.retry(run(lambda ctx: ctx.invoke("f:1"), functions={"f": callee})) == "b"


def test_a_stopped_run_goes_on_with_its_timers_and_failed_items(work):
    def branch(ctx, n):
        work.step(ctx, n)
        ctx.wait(60)

    work.breaks(0)
    stopped = runner_for(lambda c: dp.map(c, branch, range(2), completion=ALL).results()).start()
    with pytest.raises(RunnerError, match="Resume this one"):
        stopped.retry()
    stopped.stop()
    assert work.retry(stopped) == "0"
    with pytest.raises(RunnerError, match="nothing to retry"):
        stopped.retry()


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("bug_in", ["a step", "the handler"])
def test_after_undo_steps_it_refuses_and_its_advice_works(work, workers, in_branch, bug_in):
    def order(ctx):
        work.step(ctx, "quote")
        with ctx.compensating() as undo:
            work.step(ctx, "reserve")
            undo.add(partial(work, "release"), name="release")
            assert bug_in == "a step" or work.file.read_text() == "[]"
            work.step(ctx, "charge")

    def in_a_branch(ctx):
        dp.parallel(ctx, [order], name="p", workers=workers).results()

    work.breaks("charge")
    failed = run(in_a_branch if in_branch else order)
    for _ in ("still broken", "fixed"):
        with pytest.raises(RunnerError, match="ndo steps have run") as refusal:
            failed.retry()
        work.breaks()
    start = str(refusal.value).split()[-1].strip("'")
    assert (start, failed.status) == ("p[0]/" * in_branch + "reserve", "FAILED")
    assert work.retry(failed, start) == "charge reserve*"


def test_an_at_most_once_step_is_repeated_only_on_request(work):
    work.breaks("pay")
    failed = run(lambda ctx: work.step(ctx, "pay", at_most_once=True))
    with pytest.raises(RunnerError, match=r"at-most-once.*--from pay"):
        failed.retry()
    with pytest.raises(RunnerError, match="no operation 'nothing'"):
        failed.retry("nothing")
    assert work.retry(failed, "pay") == "pay"


def test_an_interrupted_retry_loses_nothing(work, tmp_path):
    def body(ctx):
        results = batch_of("chunks", work, dp.Threads(1), ctx, range(6)).results()
        while interrupts:
            raise interrupts.pop()
        return results

    interrupts, options = [], {"store": tmp_path / "runs.db"}
    work.breaks(1)
    failed = runner_for(body, **options).run({}, "job")
    work.breaks()
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        failed.retry()
    assert runner_for(body, **options).run({}, "job").result == [*range(6)]
    assert sorted(mark[0] for mark in work.tally.marks) == list("0112345")


def test_a_store_of_the_first_format_can_be_retried(tmp_path, monkeypatch):
    store = shutil.copy(ROOT / "tests/saved/format-1-failed/runs.db", tmp_path)
    monkeypatch.setattr(failing, "IS_BROKEN", False)
    monkeypatch.setattr(failing, "ran", [])
    for name, handler in failing.WORKFLOWS.items():
        failing.ran.clear()
        failed = LocalRunner(handler, store=store).open({}, name)
        if name == "undone":
            with pytest.raises(RunnerError, match="--from 0"):
                failed.retry()
        else:
            assert (failed.retry().result, failing.ran) == (
                [0, 1, 2, 3],
                [2, 3][: 2 - (name == "chunks")],
            )
