"""What keeps a replay honest: the identity check, the latched signals and the paging."""

import logging
import threading
from contextlib import suppress

import pytest

from durable_core._history.ids import operation_id
from durable_local import Faults
from support import NEVER, error_of, event_types, result_of, run, runner_for


def changed(before, after):
    """Run `before` up to a wait, and replay with `after` in its place."""
    versions = [before]

    def body(ctx):
        versions[-1](ctx)
        ctx.wait(1, name="pause")

    waiting = runner_for(body).start()
    versions.append(after)
    return waiting.resume()


def step(name, fn=lambda: 1):
    return lambda ctx: ctx.step(fn, name=name)


def child(inner, **options):
    return lambda ctx: ctx.run_in_child_context(inner, name="c", **options)


def test_ids_are_those_of_aws_sdk():
    def body(ctx):
        ctx.step(lambda: 1)
        ctx.run_in_child_context(step(None))
        ctx.wait(1)
        ctx.wait(1)
        ctx.run_in_child_context(step(None), virtual=True)

    ids = [operation.id[:12] for operation in run(body).operations]
    assert ids[:3] + ids[-1:] == ["1ced8f5be2db", "c5faca15ac2f", "9b9a566e6a3a", "70094a1a60f6"]
    assert len(operation_id("", 1)) == 64


def test_a_renamed_step_fails_before_it_runs(tally):
    error = changed(step("old"), step("new", tally)).error
    assert error.error_type == "NonDeterminismError"
    assert error.message.startswith("new: the history has a Step (STEP) named 'old', but the code")
    assert tally.marks == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (step("a"), lambda ctx: ctx.wait(1, name="a")),
        (step("a"), lambda ctx: ctx.wait_for_condition(str, initial="", poll=max, name="a")),
        (step("a"), step(None)),
        (step("x" * 300 + "a"), step("x" * 300 + "b")),
        (step("é"), step(r"\u{e9}")),
        (lambda c: [step("a")(c), step("b")(c)], lambda c: [step("b")(c), step("a")(c)]),
        (step("a"), child(step("a"))),
        (child(step("a")), child(step("a"), virtual=True)),
        (child(step("a"), virtual=True), child(step("a"))),
    ],
)
def test_a_changed_operation_fails_the_execution(before, after):
    def forgiving(ctx):
        with suppress(Exception):
            after(ctx)

    assert changed(before, forgiving).error.error_type == "NonDeterminismError"


def test_renaming_a_function_changes_nothing():
    def old():
        return 1

    def new():
        return 2

    assert changed(step(None, old), step(None, new)).status == "SUCCEEDED"


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_swallowed_suspension_still_suspends_and_writes_nothing(caught, tally):
    def guarded(ctx):
        try:
            with suppress(caught):
                ctx.wait(5)
        finally:
            with suppress(BaseException):
                ctx.step(tally)
        return "done"

    waiting = runner_for(child(guarded)).start()
    assert event_types(waiting)[1:] == ["ContextStarted", "WaitStarted", "InvocationCompleted"]
    assert tally.marks == []
    assert waiting.resume().result == "done"
    assert tally["ran"] == 1


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda ctx: ctx.step(lambda: ctx.step(lambda: 1, name="inner")), "inside a step"),
        (lambda ctx: ctx.run_in_child_context(lambda _: step("inner")(ctx)), "that it is given"),
    ],
)
def test_a_context_used_in_the_wrong_place_is_refused(misuse, advice):
    finished = run(misuse)
    assert advice in finished.error.message
    assert "inner" not in [operation.name for operation in finished.operations]
    assert not {"StepFailed", "ContextFailed"} & set(event_types(finished))


def test_a_context_is_refused_on_another_thread():
    def body(ctx):
        errors = []

        def misuse():
            try:
                ctx.step(lambda: 1)
            except Exception as error:
                errors.append(str(error))

        (thread := threading.Thread(target=misuse)).start()
        thread.join()
        return errors

    assert "another thread" in result_of(body)[0]


@pytest.mark.parametrize("wrap", ["run_in_child_context", "with_retry"])
@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
def test_a_service_failure_is_never_recorded_as_the_users(wrap, fault):
    def body(ctx):
        return getattr(ctx, wrap)(lambda inner: inner.step(lambda info: info.attempt, retry=NEVER))

    finished = run(body, faults=Faults(**{fault: 2}))
    assert (finished.result, finished.invocations) == (1, 2)
    assert not {"StepFailed", "ContextFailed", "WaitStarted"} & set(event_types(finished))


def test_a_lost_reply_repeats_neither_a_start_nor_a_step(tally):
    finished = run(lambda c: [c.step(tally), c.step(tally)], faults=Faults(fail_after_write=2))
    assert finished.result == [1, 2]
    assert event_types(finished).count("StepStarted") == 2


def test_every_page_is_read_first(tally):
    def body(ctx):
        steps = [ctx.step(tally) for _ in range(5)]
        callback = ctx.run_in_child_context(lambda inner: inner.create_callback().id)
        ctx.wait(1)
        return steps, bool(callback)

    assert result_of(body, faults=Faults(page_size=1)) == [[1, 2, 3, 4, 5], True]


def test_a_large_child_result_is_rebuilt_from_its_steps(tally):
    def large(ctx):
        return str(ctx.step(tally)) * 300_000

    def body(ctx):
        text = ctx.run_in_child_context(large, name="big", summary=lambda t: f"{len(t)} letters")
        ctx.wait(1)
        return text == "1" * 300_000

    finished = run(body)
    assert finished.result is True
    assert finished.operation("big").payload == "300000 letters"
    assert event_types(finished).count("ContextSucceeded") == 1


def test_nothing_new_may_happen_in_a_context_that_is_rebuilt(tally):
    def large(steps):
        return child(lambda ctx: [ctx.step(tally) for _ in range(steps)] and "x" * 300_000)

    assert changed(large(1), large(2)).error.error_type == "NonDeterminismError"
    assert tally["ran"] == 1


def test_a_virtual_context_leaves_only_its_operations():
    operations = run(child(child(step("s"), virtual=True))).operations
    assert [(each.path, each.type) for each in operations] == [("c", "CONTEXT"), ("c/c/s", "STEP")]
    assert operations[1].parent_id == operations[0].id


@pytest.mark.parametrize(("depth", "status"), [(64, "SUCCEEDED"), (65, "FAILED")])
def test_contexts_nest_to_a_stated_depth(depth, status):
    body = step("deepest")
    for _ in range(depth):
        body = child(body)
    finished = run(body)
    assert finished.status == status
    assert finished.error is None or "may nest 64 deep" in finished.error.message


def test_the_logger_says_each_line_once(caplog):
    caplog.set_level(logging.INFO)

    def inner(ctx):
        ctx.logger.info("in the child", extra={"mine": 1})
        ctx.wait(1)
        ctx.logger.info("after its wait")

    def body(ctx):
        ctx.logger.info("first")
        ctx.logger.logger.info("plain")
        ctx.step(lambda info: info.logger.info("in the step"), name="s")
        ctx.logger.info("between")
        ctx.run_in_child_context(inner, name="c")
        ctx.wait(1)
        ctx.logger.info("last")
        return ctx.execution_arn

    arn = result_of(body)
    assert [line for line in caplog.messages if line != "plain"] == [
        *("first", "in the step", "between", "in the child", "after its wait", "last")
    ]
    assert caplog.messages.count("plain") == 3
    (record,) = (each for each in caplog.records if each.message == "in the child")
    assert (record.execution_arn, record.operation, record.mine) == (arn, "c", 1)


def test_a_result_past_the_limit_names_it():
    assert "the limit is 6 MiB" in error_of(lambda ctx: "x" * 7_000_000).message


def test_a_result_that_only_escaping_makes_too_large_is_checkpointed():
    assert result_of(lambda ctx: '"' * 2_000_000) == '"' * 2_000_000
