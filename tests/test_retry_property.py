"""Random programs with bugs are mended and retried, and compared with a plain sequential twin."""

from contextlib import suppress
from functools import partial

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from durable_core import RunnerError
from durable_local import LocalRunner
from durable_local._retry.request import Refusal
from durable_local._runner.edit_refusal import EditRefusal
from durable_runtime import durable
from support import NEVER, random_buggy_programs, random_edited_programs, run
from support.random_buggy_programs import world

MOST_RETRIES = 20


def run_and_mend(program, is_async):
    world.is_broken, world.log = True, []
    body = partial(
        random_buggy_programs.run_async if is_async else random_buggy_programs.run,
        program,
        0,
        False,
    )
    current = run(body, functions=random_buggy_programs.FUNCTIONS)
    world.is_broken = False
    return current


def retry(current, **request):
    """If it is refused, go on as the refusal says, and return that."""
    history, log = current.history, list(world.log)
    try:
        current.retry(**request)
    except Refusal as refusal:
        assert (current.history, world.log) == (history, log), "a refusal changes nothing"
        current.retry(**refusal.suggestion._asdict())
        return refusal
    return None


def last_runs(log):
    return {name: (seen, has_succeeded) for name, seen, has_succeeded in log}


def failing_steps():
    return {name for name, (_, has_succeeded) in last_runs(world.log).items() if not has_succeeded}


def check_was_needed(refusal, before, after):
    if "Undo steps" in refusal.reason:
        assert any(name.startswith("undo") for name in before)
    elif "at-most-once" in refusal.reason:
        assert any(name.startswith("once") for name in before)
    else:
        paths = refusal.reason.rpartition(": ")[2].removesuffix(".").split(", ")
        for last in (path.rpartition("/")[2] for path in paths if not path.startswith("and ")):
            (name,) = (each for each in before if each.rpartition(" ")[2] == last)
            assert after.get(name) != before[name], f"{name} had not seen the failure"


@pytest.mark.slow
@settings(max_examples=2 * settings.default.max_examples)
@given(random_buggy_programs.programs, st.booleans())
def test_a_retry_gives_the_right_answer_and_repeats_nothing(program, is_async):
    current, was_forced = run_and_mend(program, is_async), False
    for _ in range(MOST_RETRIES):
        if current.status == "SUCCEEDED":
            break
        before, length = last_runs(world.log), len(world.log)
        refusal = retry(current)
        after = last_runs(world.log[length:])
        if refusal and not was_forced and current.status == "SUCCEEDED":
            check_was_needed(refusal, before, after)
        if was_forced := was_forced or refusal is not None:
            continue
        for name in after.keys() & before.keys():
            assert name.startswith("pure") or not before[name][1], f"{name} ran again"
            assert not name.startswith("once"), f"{name} is at-most-once"
        # One retry is enough, unless it uncovers a failure that had been put up with.
        assert current.status == "SUCCEEDED" or "later" in repr(program), current.tree()
    assert current.result == random_buggy_programs.twin(program, 0, failing_steps(), is_async), (
        current.tree()
    )

    for _ in range(MOST_RETRIES):
        if failing_steps():
            retry(current, failed=True)
            assert current.result == random_buggy_programs.twin(
                program, 0, failing_steps(), is_async
            )
    assert not failing_steps(), current.tree()


@pytest.mark.slow
@given(random_buggy_programs.programs, st.booleans(), st.data())
def test_a_retry_from_any_operation_drops_all_that_saw_it(program, is_async, data):
    current = run_and_mend(program, is_async)
    if current.operations:
        retry(current, path=data.draw(st.sampled_from([each.id for each in current.operations])))
    for _ in range(MOST_RETRIES):
        if current.status == "FAILED":
            retry(current)
    assert current.result == random_buggy_programs.twin(program, 0, failing_steps(), is_async), (
        current.tree()
    )


@given(random_buggy_programs.programs, random_buggy_programs.bugs)
def test_retries_start_one_successor_with_the_right_input(program, is_handover_broken):
    successors = []

    @durable
    def successor(seen, ctx):
        successors.append(ctx.execution_arn)
        return seen

    def body(ctx):
        seen = random_buggy_programs.run(program, 0, False, ctx)
        is_misspelt = is_handover_broken and len(attempts) < 2
        ctx.continue_as_new(seen, function="nowhere" if is_misspelt else "successor")

    attempts = []
    world.is_broken, world.log = True, []
    current = run(body, functions={**random_buggy_programs.FUNCTIONS, "successor": successor})
    world.is_broken = False
    while current.status == "FAILED" and len(attempts) < MOST_RETRIES:
        attempts.append(current.error)
        before, length = last_runs(world.log), len(world.log)
        if retry(current) is None and "ServiceError" in str(attempts[-1]):
            repeated = last_runs(world.log[length:]).keys() & before.keys()
            assert all(name.startswith("pure") or not before[name][1] for name in repeated)

    assert current.result == random_buggy_programs.twin(program, 0, failing_steps(), False), (
        current.tree()
    )
    assert len(successors) == 1


@pytest.mark.slow
@given(random_buggy_programs.programs, st.integers(0, 6), st.data())
def test_no_retry_takes_a_cancellation_back(program, steps_before_cancelling, data):
    class CancellingLog(list):
        def append(self, entry):
            super().append(entry)
            if len(self) == steps_before_cancelling + 1 and current.status == "RUNNING":
                current.cancel()

    @durable(cancellable=True)
    def handler(event, ctx):
        with ctx.compensating() as undo:
            undo.add(partial(random_buggy_programs.work, "undo first", False, 0), name="first")
            undo.add(
                partial(random_buggy_programs.work, "undo broken", True, 0),
                name="broken",
                retry=NEVER,
            )
            random_buggy_programs.run(program, 0, False, ctx)
            ctx.create_callback().result()

    world.is_broken, world.log = True, CancellingLog()
    current = LocalRunner(handler, functions=random_buggy_programs.FUNCTIONS).open()
    if current.resume().status == "RUNNING":
        current.cancel()
        current.resume()
    assume(current.error.error_type == "Cancelled")
    world.is_broken, world.log = False, []

    path = data.draw(st.sampled_from([each.id for each in current.operations]))
    for request in ({"path": path}, {"failed": True, "repeat": True}, {}):
        with suppress(RunnerError):
            current.retry(**request)

    assert current.error.error_type == "Cancelled", current.tree()
    assert world.log == [("undo broken", 0, True)]


@pytest.mark.slow
@given(
    random_edited_programs.programs,
    random_edited_programs.handlers,
    random_edited_programs.names,
    st.data(),
)
def test_a_retry_after_edits_is_right_or_refused(program, handler, name, data):
    state = random_edited_programs.world
    state.name = name
    state.program = program
    state.broken_number = data.draw(st.integers(0, len(program) - 1))
    state.log = []
    current = run(handler, functions={"callee": random_edited_programs.callee})
    succeeded = list(state.log)
    history = current.history
    state.program = data.draw(random_edited_programs.edits_of(program))
    # A failed invoke is kept too, since the retry continues the execution that it started.
    kept = succeeded + [step for step in program if step == ("invoke", state.broken_number)]
    state.broken_number = None
    is_in_place = all(step in state.program[step[1] : step[1] + 1] for step in kept)

    try:
        current.retry()
    except EditRefusal:
        assert not is_in_place, "only steps that had not succeeded were edited"
        assert state.log == succeeded
        assert current.history == history
        return
    assert len(set(state.log)) == len(state.log), "a step ran twice"
    if current.status == "FAILED":
        # Replay itself refuses code that no longer makes a task's stored operations.
        assert current.error.error_type == "NonDeterminismError"
        assert len(state.program) < len(program)
        assert state.log == succeeded
    else:
        assert current.result == random_edited_programs.twin(state.program)
