"""However its invocations end, an async program never contradicts what it has acted on."""

import itertools
import random
from functools import partial
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durable_local import Faults
from durable_local._service.execution import Execution
from support import random_async_programs, runner_for

MOST_TURNS = 200
CLOCKS = {"true": None, "tied": lambda n: 10**12, "backwards": lambda n: 10**12 - n}

faults = st.one_of(
    st.just(Faults(replay_always=True)),
    st.builds(Faults, fail_before_write=st.integers(1, 12)),
    st.builds(Faults, fail_after_write=st.integers(1, 12)),
)


def watched_service(witness, clock):
    change, ends = vars(Execution)["_change_operation"], itertools.count()

    def watched(self, entry, kind, status, *rest):
        timers = change(self, entry, kind, status, *rest)
        operation = self.operations[entry.get("Id") or self.id]
        if "EndTimestamp" in operation:
            if kind == "STEP":
                witness.stored_steps.add(operation.get("Name"))
            if clock:
                operation["EndTimestamp"] = clock(next(ends))
        return timers

    return patch.object(Execution, "_change_operation", watched)


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(random_async_programs.programs, faults, st.sampled_from(list(CLOCKS)), st.integers(0, 999))
def test_every_replay_extends_the_log_that_was_acted_on(program, faults, clock, seed):
    witness, chance = random_async_programs.Witness(seed), random.Random(seed)
    with watched_service(witness, CLOCKS[clock]):
        runner = runner_for(partial(random_async_programs.run, program, witness), faults=faults)
        run = runner.start()
        for _ in range(MOST_TURNS):
            if run.status != "RUNNING":
                break
            for callback in run.callbacks:
                if chance.random() < 0.5:
                    callback.succeed("yes")
            run.advance(chance.choice([1, 25, 100, random_async_programs.DEADLINE]))
        assert not witness.faults, f"{witness.faults[0]}\n{run.tree()}"
        assert run.status == "SUCCEEDED", f"{run.tree()}\n{run.error and run.error.stack_trace}"


def test_a_flat_map_whose_branches_only_sleep_ends_although_each_call_is_followed_by_a_replay():
    program = [[("child", [("sleep", 20)], "flat map")]]
    witness = random_async_programs.Witness(0)
    invocations = itertools.count()

    async def handler(ctx):
        assert next(invocations) < 30, "it stores another marker in each invocation"
        return await random_async_programs.run(program, witness, ctx)

    run = runner_for(handler, faults=Faults(replay_always=True)).start()
    run.advance(25)
    assert run.status == "SUCCEEDED", run.error
