"""`ctx.spawn`: a step that starts another run, and does not wait for it."""

import json
from typing import Any

from durable_core._basics.errors import StepError
from durable_core._basics.run_names import NAME_RULE, is_valid_run_name
from durable_core._engine.scope import Scope
from durable_core._history.chains import SUCCESSOR_KEY, split_successor_name
from durable_core._history.ids import Kinds
from durable_core._history.records import Facts, Outcome, Request
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._operations.invoke import own_tenant
from durable_core._operations.step import StepSlot
from durable_core._serde.plain import PLAIN_INPUT
from durable_core.limits import INVOKE_BYTES
from durable_core.service import NewRun

_KEY_LENGTH_IN_NAME = 32


def spawn(scope: Scope, function: str, payload: Any, run_name: str | None, name: str | None) -> str:
    """Start a run, unless an earlier invocation has, and return its name."""
    check_function_name(function, "spawn")
    if run_name is not None:
        if not (isinstance(run_name, str) and is_valid_run_name(run_name)):
            raise ValueError(f"run_name must be {NAME_RULE}, but it is {run_name!r}.")
        _check_not_a_successors_name(run_name)
    if isinstance(payload, dict) and SUCCESSOR_KEY in payload:
        raise ValueError(f"A run's input may not have the key {SUCCESSOR_KEY!r}.")

    slot = StepSlot.reserve(scope, Kinds.SPAWN, name)
    digest = watch_for_edits(slot, Request(function, {"payload": payload, "run_name": run_name}))
    outcome = slot.recall()
    if outcome is None:
        invocation = slot.routine.invocation
        text = slot.encode_outside(PLAIN_INPUT, payload)
        slot.fit(text, "Send less, or a reference to the data.", INVOKE_BYTES)
        key = invocation.idempotency_key(slot.identity.id)
        new_run = NewRun(
            function=function,
            name=run_name or f"spawn-{key[:_KEY_LENGTH_IN_NAME]}",
            payload=text,
            tenant_id=own_tenant(invocation),
            is_name_unique=run_name is None,
        )
        facts: Facts = {}
        if digest is not None:
            facts["Step"] = digest.fact()
        outcome = start_run(slot, new_run, facts)

    slot.hand_over()
    if outcome.error is not None:
        raise slot.blame(StepError.as_raised(outcome.error, slot.identity.path))
    started_name: str = json.loads(outcome.text)
    return started_name


def _check_not_a_successors_name(run_name: str) -> None:
    place = split_successor_name(run_name)
    if place is not None:
        first_name, _ = place
        raise ValueError(
            f"run_name cannot be {run_name!r}, since continue_as_new gives such names to the "
            f"successors of the run {first_name!r}. Leave out one of the two hyphens."
        )


def start_run(slot: StepSlot, new_run: NewRun, facts: Facts) -> Outcome:
    """Have the journal start a run as it ends the step in `slot`, and return the step's outcome.

    We ask for a SUCCEED, but the journal stores a FAIL in its place if the run is refused. So the
    outcome has to be read back. See new_runs.py.
    """
    routine = slot.routine
    routine.go_live()
    # The START goes first, so that all that led here is stored before the run can exist.
    routine.commit(*slot.opening())
    ending_facts: Facts = {**facts, "NewRun": new_run}
    routine.commit(slot.update("SUCCEED", ending_facts, Payload=json.dumps(new_run.name)))
    outcome = slot.outcome_in(slot.reread())
    assert outcome is not None
    return outcome


def check_function_name(function: object, operation: str) -> None:
    """Raise `TypeError` unless `function` could name a function."""
    if not isinstance(function, str) or not function:
        raise TypeError(
            f'{operation} takes the name of a function, as in "billing:live", not {function!r}.'
        )
