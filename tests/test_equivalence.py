"""Neither the kind of workers nor a fault in the service may change what a workflow does."""

from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durable_parallel as dp
from durable_core._history.ids import operation_id
from durable_local import Faults, LocalRunner
from support import Tally, answer_all, everything, programs, runner_for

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
    body = partial(programs.interpret, workers, auditor.tally, program)
    options = {"functions": programs.FUNCTIONS, "observers": [auditor]}
    run = auditor.watch(runner_for(body, faults=Faults(**faults), **options))
    assert run.status == "SUCCEEDED", f"{faults}\n{run.tree()}"
    auditor.check()
    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return partial(tmp_path_factory.mktemp, "run")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_every_checkpoint_call_may_fail(folder, processes, fault):
    clean = run_everything(folder(), processes)
    assert clean.checkpoint_calls > 40
    for call in range(1, clean.checkpoint_calls + 1):
        assert shape(run_everything(folder(), processes, **{fault: call})) == shape(clean)


@pytest.mark.parametrize("faults", [{"page_size": 1}, {"replay_always": True}], ids=str)
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_tiny_pages_and_constant_replay_change_nothing(folder, processes, faults):
    assert shape(run_everything(folder(), processes, **faults)) == shape(
        run_everything(folder(), False)
    )


@given(program=programs.programs)
def test_a_random_program_does_the_same_on_any_workers(folder, program):
    one, *others = (
        run_program(folder(), program, workers)
        for workers in (dp.Threads(1), dp.Threads(8), dp.Processes(2))
    )
    for other in others:
        assert (other.result, shape(other)) == (one.result, shape(one))


@settings(max_examples=settings().max_examples // 4)
@given(program=programs.programs, fault=st.sampled_from(FAULTS))
@pytest.mark.parametrize("workers", [dp.Threads(3), dp.Processes(2)], ids=["threads", "processes"])
def test_every_checkpoint_call_of_a_random_program_may_fail(folder, workers, program, fault):
    clean = run_program(folder(), program, workers)
    sweep = [{fault: call} for call in range(1, clean.checkpoint_calls + 1)]
    for faults in [*sweep, {"replay_always": True, "page_size": 2}]:
        faulty = run_program(folder(), program, workers, **faults)
        assert (faulty.result, shape(faulty)) == (clean.result, shape(clean)), faults
