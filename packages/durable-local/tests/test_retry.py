"""Retrying a run: only what made it fail runs again."""

import asyncio
import json
import shlex
import shutil
from contextlib import suppress
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Pickle, Retry, StepError
from durable_local import LocalRunner, RunnerError
from durable_runtime import durable
from support import ALL, NEVER, ROOT, run, runner_for, saved_failed_maps, throw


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

    def retry(self, ended, path=None, **options):
        """Fix everything, and return the steps that ran: with a `*` if under a new key."""
        before = self.tally.marks
        names = {mark.split()[0] for mark in before}
        self.breaks()
        assert ended.retry(path, **options).status == "SUCCEEDED", ended.tree()
        ran = [(mark.split()[0], mark in before) for mark in self.tally.marks[len(before) :]]
        return " ".join(sorted(name + "*" * (name in names and not same) for name, same in ran))


def refusal_of(ended, path=None, **options):
    """Its text. It must change nothing."""
    history = ended.history
    with pytest.raises(RunnerError) as refusal:
        ended.retry(path, **options)
    assert ended.history == history
    return str(refusal.value)


def as_advised(refusal):
    words = shlex.split(refusal.rpartition(" retry with ")[2])
    path = words[1] if words[0] == "--from" else None
    return {"path": path, "repeat": "--repeat" in words, "failed": "--failed" in words}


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
        dp.flow(ctx, graph, outputs=[*ends, node("route", after=routed.failed())], name="f")

    work.breaks("bad", "routed")
    assert "f/always/always" in refusal_of(failed := run(body))
    assert work.retry(failed, repeat=True) == "always* bad next"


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


@pytest.mark.parametrize("how", ["from", "implicit", "group"])
def test_a_failure_behind_the_handlers_own_error_is_found(work, how):
    def body(ctx):
        try:
            work.step(ctx, "a")
        except StepError as error:
            work.step(ctx, "alert")
            if how == "implicit":
                raise RuntimeError("no good")  # noqa: B904
            if how == "from":
                raise RuntimeError("no good") from error
            raise ExceptionGroup("no good", [error]) from None
        return work.step(ctx, "b")

    work.breaks("a")
    assert "the failure of a: alert. To go" in refusal_of(failed := run(body))
    assert work.retry(failed, repeat=True) == "a b"


def test_a_failure_that_nothing_followed_is_taken_for_the_cause(work):
    def body(ctx):
        if batch_of("steps", work, dp.Threads(1), ctx, range(2), completion=ALL).errors():
            raise RuntimeError("no good")

    work.breaks(0)
    assert work.retry(run(body)) == "0"


@pytest.mark.parametrize("message", ["lookup failed", "m[0]", "lookup"])
@pytest.mark.parametrize("kind", [ValueError, type("BatchError", (Exception,), {})])
def test_no_culprit_is_read_from_an_errors_text_or_name(work, kind, message):
    def body(ctx):
        batch_of("steps", work, dp.Threads(1), ctx, [0])
        with suppress(StepError):
            work.step(ctx, "lookup")
        work.step(ctx, "charge")
        return work.file.read_text() == "[]" or throw(kind(message))

    work.breaks("lookup", 0)
    assert work.retry(run(body)) == ""


def test_a_step_that_ran_as_the_codes_own_error_passed_is_named(work):
    def body(ctx):
        try:
            assert work.file.read_text() == "[]"
            ctx.step(partial(work, "ship"))
        finally:
            ctx.step(partial(work, "tidy"))

    work.breaks("the handler")
    assert "the error that ended the run: step#1." in refusal_of(failed := run(body))
    assert work.retry(failed, repeat=True) == "ship tidy*"


@pytest.mark.parametrize("serde", [None, Pickle()])
def test_an_error_that_was_stored_in_a_value_still_leads_to_its_items(work, serde):
    def body(ctx):
        inner = partial(batch_of, "chunks", work, dp.Threads(1), items=range(4), completion=ALL)
        return ctx.run_in_child_context(inner, serde=serde).results()

    work.breaks(0, 3)
    assert work.retry(run(body)) == "0 3"


def test_what_began_before_a_futures_failure_was_handed_over_stays(work):
    def body(ctx):
        future = ctx.start_invoke("f")
        work.step(ctx, "meanwhile")
        return ctx.wait_any([future]).result()

    plain = lambda event, context: work.file.read_text() == "[]" or 1 / 0  # noqa: E731
    work.breaks("f")
    assert work.retry(run(body, functions={"f": plain})) == ""


def test_a_callback_that_failed_is_sent_out_again_only_on_request(tally):
    waiting = run(lambda ctx: ctx.wait_for_callback(lambda id: tally(), name="ok"))
    waiting.callback("ok").fail()
    assert isinstance(waiting.resume().error, Exception)
    assert "ok/ok submitter" in refusal_of(waiting)
    waiting.retry(repeat=True).callback("ok").succeed("yes")
    assert (waiting.resume().result, tally["ran"]) == ("yes", 2)


def test_every_failed_task_runs_again_and_no_sibling_does(work):
    async def body(ctx):
        everyone = asyncio.Barrier(4)

        async def item(n, info):
            if work.file.read_text() != "[]":
                await everyone.wait()
            return work(n, info)

        try:
            await asyncio.gather(*(ctx.step(partial(item, n), retry=NEVER) for n in range(4)))
        finally:
            await work.step(ctx, "after")

    work.breaks(0, 2)
    assert refusal_of(failed := run(body)).partition(". ")[0].endswith(": after")
    assert work.retry(failed, repeat=True) == "0 2 after*"


def test_a_failure_that_ended_a_task_runs_again_though_another_was_raised(work):
    async def body(ctx):
        ends = await asyncio.gather(*(work.step(ctx, n) for n in range(2)), return_exceptions=True)
        await ctx.step(int, pure=True)
        return [throw(each) if isinstance(each, Exception) else each for each in ends]

    work.breaks(0, 1)
    assert work.retry(run(body)) == "0 1"


@pytest.mark.parametrize("how", ["result", "race"])
def test_what_has_seen_a_future_end_runs_again_with_it(work, how):
    def body(ctx):
        future = ctx.start_invoke("f", name="f")
        work.step(ctx, "meanwhile")
        future.result() if how == "result" else ctx.wait_any([future])
        work.step(ctx, "after")

    assert work.retry(run(body, functions={"f": lambda event, context: 1}), "f") == "after*"


def test_a_task_that_was_under_way_has_not_seen_anothers_failure(work):
    async def body(ctx):
        failed = asyncio.Event()

        async def doomed():
            try:
                await work.step(ctx, "bad")
            finally:
                failed.set()

        task = asyncio.create_task(doomed())
        await ctx.step(failed.wait)
        await work.step(ctx, "beside")
        await task

    work.breaks("bad")
    assert work.retry(run(body)) == "bad"


def test_what_thousands_have_seen_is_stored_once_and_still_followed(work, tmp_path):
    async def body(ctx):
        await asyncio.gather(work.step(ctx, "first"), *(ctx.step(int) for _ in range(300)))
        await asyncio.gather(*(ctx.step(int) for _ in range(300)), work.step(ctx, "last"))

    ended = run(body)
    assert sum(len(each.facts["After"]) for each in ended.operations) < 1000
    assert work.retry(ended, "first") == "first* last*"


@forms
def test_failed_reopens_what_was_put_up_with_and_refuses_as_a_plain_retry_does(work, form):
    def body(ctx):
        batch = batch_of(form, work, dp.Threads(1), ctx, range(4), completion=ALL)
        ctx.step(partial(work, "sum"), pure=True)
        with suppress(StepError):
            work.step(ctx, "other")
        return batch.success_count

    work.breaks(1, "other")
    ended = run(body)
    assert "nothing to retry" in refusal_of(ended)
    assert "Nothing has failed at m[0]" in refusal_of(ended, "m[0]", failed=True)
    assert work.retry(ended, "other", failed=True) == "other"
    assert ": other." in refusal_of(ended, "m", failed=True)
    assert (work.retry(ended, failed=True, repeat=True), ended.result) == ("1 other* sum*", 4)
    assert "Nothing has failed" in refusal_of(ended, failed=True)


@pytest.mark.slow
def test_from_reaches_every_operation_that_is_drawn(work):
    def body(ctx):
        for form in ("steps", "chunks", "nested", "flat"):
            inner = partial(batch_of, form, work, dp.Threads(1), items=range(2))
            ctx.run_in_child_context(inner, name=form, virtual=form == "flat")
        list(dp.imap(ctx, work, range(3), window=2, name="s"))
        graph = dp.Flow()
        either = graph.node("a", int) | graph.node("b", int)
        dp.flow(ctx, graph, outputs=[graph.node("c", int, after=either)], name="f")
        ctx.wait_any([ctx.start_invoke("f")], timeout=60)

    runner = runner_for(body, functions={"f": lambda event, context: 1})
    for path in (*(each.path for each in runner.run().operations), "chunks/m[1]", "flat/m[1]"):
        before = len((ended := runner.run()).history)
        assert ended.retry(path).status == "SUCCEEDED"
        assert len(ended.history) > before + 3, path


def test_from_a_streams_item_the_loop_runs_again_from_there(work):
    def body(ctx):
        for n in dp.imap(ctx, work, range(5), window=3, batch_size=2, name="s"):
            work.step(ctx, f"use{n}")

    assert work.retry(run(body), "s[1]") == "1* 3* 4* use1* use2* use3* use4*"


def test_a_block_that_ended_well_is_no_cause_for_a_refusal(work):
    def body(ctx):
        with ctx.compensating() as undo:
            work.step(ctx, "reserve")
            undo.add(partial(work, "release"))
        work.step(ctx, "mail")

    work.breaks("mail")
    assert work.retry(run(body)) == "mail"


def test_a_block_that_was_undone_starts_anew_as_a_whole(work):
    async def body(ctx):
        async with ctx.compensating() as undo:
            undo.add(partial(work, "release"))
            await asyncio.gather(work.step(ctx, "room"), work.step(ctx, "car"))
            await work.step(ctx, "charge")

    work.breaks("charge")
    failed = run(body)
    assert "Undo steps have run" in refusal_of(failed, "charge")
    advice = as_advised(refusal_of(failed, repeat=True))
    assert work.retry(failed, **advice) == "car* charge room*"


@pytest.mark.parametrize("goes_on", [False, True])
def test_mended_code_never_builds_on_a_block_that_was_undone(work, goes_on):
    def branch(ctx, n):
        with ctx.compensating() as undo:
            work.step(ctx, f"reserve{n}")
            undo.add(partial(work, f"release{n}"))
            assert work.file.read_text() == "[]"
            if goes_on:
                ctx.step(int)  # where the undo step lies

    work.breaks("the branches")
    options = {"name": "m", "flat": True, "completion": ALL}
    failed = run(lambda ctx: dp.map(ctx, branch, range(2), **options).results())
    work.breaks()
    assert failed.retry("m[0]/reserve0").error.error_type == "NonDeterminismError"


@pytest.mark.parametrize("flat", [False, True])
def test_the_advice_for_many_at_most_once_steps_runs_each_once_and_no_other(work, flat):
    def body(ctx):
        pay = lambda c, n: work.step(c, n, at_most_once=True)  # noqa: E731
        dp.map(ctx, pay, range(3), name="m", flat=flat, completion=ALL).results()

    work.breaks(0, 2)
    failed = run(body)
    assert work.retry(failed, **as_advised(refusal_of(failed, repeat=True))) == "0 2"


def test_a_failed_item_of_a_chunk_that_awaits_a_retry_runs_again(work):
    def item(n, info):
        return throw(OSError()) if n and info.attempt == 1 else work(n, info)

    work.breaks(0)
    options = {"batch_size": 2, "retry": Retry(on=OSError), "completion": ALL}
    stopped = runner_for(lambda ctx: dp.map_steps(ctx, item, range(2), **options).results()).start()
    stopped.stop()
    assert work.retry(stopped) == "0 1"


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


@pytest.mark.parametrize("name", saved_failed_maps.WORKFLOWS)
def test_a_run_of_format_1_is_retried_only_on_request(name, tmp_path, monkeypatch):
    store = shutil.copy(ROOT / "tests/saved/format-1-failed/runs.db", tmp_path)
    monkeypatch.setattr(saved_failed_maps, "IS_BROKEN", False)
    monkeypatch.setattr(saved_failed_maps, "ran", [])
    failed = LocalRunner(saved_failed_maps.WORKFLOWS[name], store=store).open({}, name)
    listed = {"steps": "2", "map": "map#1[2]/2", "chunks": "map#1[2]", "undone": "2, step#3"}[name]
    assert f"cannot be recognised. A retry would run again: {listed}. To" in refusal_of(failed)
    if name == "undone":
        assert (failed.retry("0").status, saved_failed_maps.ran) == ("SUCCEEDED", [0, 2])
    else:
        again = [2] if name == "chunks" else [2, 3]
        assert (failed.retry(repeat=True).result, saved_failed_maps.ran) == ([0, 1, 2, 3], again)
