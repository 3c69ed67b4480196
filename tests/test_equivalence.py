"""Neither the kind of workers nor a fault in the service may change what a workflow does."""

from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import Retry
from durable_core._history.ids import operation_id
from durable_local import Faults, LocalRunner
from support import (
    ALL,
    Tally,
    answer_all,
    conversation,
    everything,
    random_workflows,
    runner_for,
    swept,
)

FAULTS = ["fail_before_write", "fail_after_write"]


class Auditor:
    """Checks each invocation's step runs against what the service held when it began."""

    def __init__(self, folder):
        self.tally = Tally(folder / "tally")
        self.finished_before = []

    def watch(self, runner, event=None):
        self.run = runner.open(event or {})
        return answer_all(self.run.resume())

    def invocation_started(self, invocation):
        ended = [each for each in self.run.operations if each.type == "STEP" and each.ended]
        keys = {operation_id(each.execution_arn, each.id) for each in ended}
        self.finished_before.append((len(self.tally.marks), keys | {each.path for each in ended}))

    def check(self):
        runs = [mark.rsplit(" ", 2) for mark in self.tally.marks]
        assert self.finished_before
        for position, finished in self.finished_before:
            assert not finished & {key for _, key, _ in runs[position:]}, (
                "a finished step ran again"
            )
        attempts = Counter((key, n) for kind, key, n in runs if kind == "at most once")
        assert set(attempts.values()) <= {1}, "an at-most-once attempt ran twice"


def shape(run):
    return {(op.id, op.parent_id, op.path, op.type, op.subtype, op.status) for op in run.operations}


def run_everything(folder, processes, **faults):
    auditor = Auditor(folder)
    options = {"functions": everything.FUNCTIONS, "observers": [auditor]}
    runner = LocalRunner(everything.handler, faults=Faults(**faults), **options)
    run = auditor.watch(runner, {"processes": processes, "tally": str(auditor.tally.path)})
    assert run.result == everything.RESULT, f"{faults}\n{run.tree()}"
    auditor.check()
    return run


def run_program(folder, program, workers, **faults):
    auditor = Auditor(folder)
    body = partial(random_workflows.interpret, workers, auditor.tally, program)
    options = {"functions": random_workflows.FUNCTIONS, "observers": [auditor]}
    run = auditor.watch(runner_for(body, faults=Faults(**faults), **options))
    assert run.status == "SUCCEEDED", f"{faults}\n{run.tree()}"
    auditor.check()
    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return partial(tmp_path_factory.mktemp, "run")


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_every_checkpoint_call_may_fail(folder, processes, fault):
    clean = run_everything(folder(), processes)
    assert clean.checkpoint_calls > 40
    calls = range(1, clean.checkpoint_calls + 1)
    for call in swept(calls):
        assert shape(run_everything(folder(), processes, **{fault: call})) == shape(clean)


@pytest.mark.parametrize("faults", [{"page_size": 1}, {"replay_always": True}], ids=str)
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_tiny_pages_and_constant_replay_change_nothing(folder, processes, faults):
    assert shape(run_everything(folder(), processes, **faults)) == shape(
        run_everything(folder(), False)
    )


def run_conversation(folder, processes, **faults):
    auditor = Auditor(folder())
    runner = LocalRunner(conversation.handler, faults=Faults(**faults), observers=[auditor])
    auditor.watch(runner, {"processes": processes, "tally": str(auditor.tally.path), "items": 2})
    run = conversation.converse(auditor.run)
    assert run.result == conversation.RESULT | {"sum": 1}, f"{faults}\n{run.tree()}"
    auditor.check()
    return run


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_every_call_around_messages_and_errors_of_their_own_class_may_fail(
    folder, processes, fault
):
    calls = run_conversation(folder, processes, replay_always=True, page_size=2).checkpoint_calls
    calls = min(calls, run_conversation(folder, processes).checkpoint_calls)
    for call in swept(range(1, calls + 1)):
        run_conversation(folder, processes, **{fault: call})


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(program=random_workflows.programs)
def test_a_random_program_does_the_same_on_any_workers(folder, program):
    one, *others = (
        run_program(folder(), program, workers)
        for workers in (dp.Threads(1), dp.Threads(8), dp.Processes(2))
    )
    for other in others:
        assert (other.result, shape(other)) == (one.result, shape(one))


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 12)
@given(program=random_workflows.programs, fault=st.sampled_from(FAULTS))
@pytest.mark.parametrize("workers", [dp.Threads(3), dp.Processes(2)], ids=["threads", "processes"])
def test_every_checkpoint_call_of_a_random_program_may_fail(folder, workers, program, fault):
    clean = run_program(folder(), program, workers)
    sweep = [{fault: call} for call in range(1, clean.checkpoint_calls + 1)]
    for faults in [*sweep, {"replay_always": True, "page_size": 2}]:
        faulty = run_program(folder(), program, workers, **faults)
        assert (faulty.result, shape(faulty)) == (clean.result, shape(clean)), faults


@dp.remote
def interpret_item(path, ctx, program):
    return random_workflows.interpret(dp.Threads(2), Tally(path), program, ctx)


def items_of(batch):
    return [(each.status, repr(each.result), repr(each.error)) for each in batch.items]


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(items=st.lists(random_workflows.parts, max_size=4), flat=st.booleans())
def test_a_random_map_does_the_same_on_lambdas(folder, items, flat):
    def outcome(workers):
        fn = partial(interpret_item, folder() / "tally")
        options = {"workers": workers, "flat": flat, "completion": ALL}
        runner = runner_for(
            lambda ctx: items_of(dp.map(ctx, fn, items, **options)),
            functions=random_workflows.FUNCTIONS,
        )
        return answer_all(runner.run())

    here, there = outcome(dp.Threads()), outcome(dp.Lambdas(2, inside=dp.Threads()))
    assert there.result == here.result is not None
    for operation in here.operations:
        assert there.operation(operation.path).status == operation.status


@dp.remote
def audited(path, n, info):
    Tally(path)(f"m[{n}] {info.idempotency_key}")
    if n == 1 and info.attempt == 1:
        raise OSError("again")
    return 6 // n


class ItemAuditor:
    """Notes which items were stored, in any part, whenever an invocation began."""

    def __init__(self, folder):
        self.tally = Tally(folder / "tally")
        self.stored_before = []

    def invocation_started(self, invocation):
        stored = set()
        for path in {mark.split()[0] for mark in self.tally.marks}:
            with suppress(LookupError):
                if self.run.operation(path).status in ("SUCCEEDED", "FAILED"):
                    stored.add(path)
        self.stored_before.append((len(self.tally.marks), stored))


@pytest.mark.sweep
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("batch_size", [1, 2, "auto"])
def test_every_call_of_a_parent_and_of_its_parts_may_fail(folder, workers, batch_size, fault):
    def attempt(**faults):
        auditor = ItemAuditor(folder())
        options = {"batch_size": batch_size, "completion": ALL, "retry": Retry(on=OSError)}
        options["workers"] = dp.Lambdas(2, part_size=3, inside=workers)

        def body(ctx):
            fn = partial(audited, auditor.tally.path)
            return items_of(dp.map_steps(ctx, fn, range(7), name="m", **options))

        auditor.run = runner_for(body, faults=Faults(**faults), observers=[auditor]).open()
        auditor.run.resume()
        paths = [mark.split()[0] for mark in auditor.tally.marks]
        assert any(stored for _, stored in auditor.stored_before)
        for position, stored in auditor.stored_before:
            assert not stored & set(paths[position:]), "a stored item ran again"
        keys = {mark.split()[1] for mark in auditor.tally.marks}
        assert len(set(auditor.tally.marks)) == len(keys) == 7, "an item has one key of its own"
        return auditor.run

    clean = attempt()
    assert clean.checkpoint_calls > 6
    for call in swept(range(1, clean.checkpoint_calls + 1)):
        assert attempt(**{fault: call}).result == clean.result
    assert attempt(replay_always=True, page_size=1).result == clean.result
