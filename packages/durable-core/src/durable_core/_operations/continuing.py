"""`ctx.continue_as_new`: ends this execution, and starts its successor. chains.py has the formats.

The call itself only checks its arguments, and unwinds the handler with a signal, during which its
`finally` blocks may use operations. The invocation then hands over, in stages that are each stored
before the next begins:

1. Close. A `Closing` step stores the payload, and closes every inbox in the same call. A message
   that comes later gets no receipt, so its sender sends it again, to the successor.
2. Decide whether a cancellation carries over. A request that came before stage 1 is known by now.
   Whoever sends a later one sees the `Closing` step, and cancels the successor too.
3. Start the successor. Its input follows from stored records alone, so after a crash the same name
   is asked for with the same input, and Lambda starts nothing new.
4. Record that the unread messages have been passed on.

Once stage 1 is stored, a later invocation goes straight on from there, and runs no handler.
"""

import json
from typing import Any

from durable_core._basics.errors import (
    ContinueAsNew,
    LimitError,
    SerializationError,
    StepError,
    UsageError,
)
from durable_core._basics.run_names import MAX_RUN_NAME_LENGTH, is_valid_run_name
from durable_core._engine.cancelling import cancel_requested_at, raise_if_cancelled_before
from durable_core._engine.invocation import Invocation
from durable_core._engine.routine import Routine
from durable_core._engine.scope import Scope
from durable_core._engine.slot import USE_BLOBS
from durable_core._history.chains import (
    CLOSING_ID,
    SUCCESSOR_ID,
    SUCCESSOR_KEY,
    Succession,
    name_in_chain,
)
from durable_core._history.custom_state import latest_state
from durable_core._history.handover import messages_left, records_of_passing_on
from durable_core._history.ids import HANDLER, Kinds, hidden_identity, operation_id
from durable_core._history.journal import DirectJournal
from durable_core._history.records import finished_step
from durable_core._operations.child import reading_facts
from durable_core._operations.invoke import own_tenant
from durable_core._operations.spawn import check_function_name, start_run
from durable_core._operations.step import StepSlot
from durable_core._serde.plain import PLAIN, PLAIN_INPUT
from durable_core._serde.text import size_in_bytes
from durable_core.limits import ALL_SEEN, CARRIED_MESSAGE_IDS, INVOKE_BYTES, PAYLOAD_BYTES
from durable_core.service import NewRun

_DECISION_ID = operation_id("continue", "carries-cancellation")
_PATH = Kinds.SUCCESSOR.label


def ask_to_continue(
    owner: Scope, routine: Routine, payload: Any, function: str | None
) -> ContinueAsNew:
    """Check a call that `routine` makes on the context of `owner`. Return the signal to raise."""
    if owner.identity.id != HANDLER.id:
        raise UsageError(
            f"continue_as_new was called in {owner}, but only the handler's own context can end "
            "the execution. Return to the handler, and call it there."
        )
    invocation = routine.invocation
    if function is None:
        function = _default_function(invocation)
    check_function_name(function, "continue_as_new")
    _check_successor_name(invocation)
    try:
        payload_text = PLAIN_INPUT.dumps(payload)
    except SerializationError as error:
        raise SerializationError(f"{_PATH} cannot store its payload: {error}") from None
    if invocation.storage.blobs is None and size_in_bytes(payload_text) > INVOKE_BYTES:
        raise _too_large(payload_text)

    closing_facts = routine.provenance.starting()
    closing_facts |= reading_facts(owner)
    closing = {
        "function": function,
        "input": json.loads(payload_text),
        "is_cancellable": routine.is_cancellable,
    }
    return ContinueAsNew(closing, closing_facts)


def continue_as_new(scope: Scope, payload: Any, function: str | None) -> BaseException:
    """Check a call in plain code, and return the signal that unwinds the handler."""
    scope.check_usable()
    routine = scope.routine
    if routine.is_cancellable and routine.provenance.blocks and scope.identity.id == HANDLER.id:
        # The successor could not undo this block, so a cancellation must not be left to it.
        raise_if_cancelled_before(scope, scope.next_identity(Kinds.SUCCESSOR, None))
    signal = ask_to_continue(scope, routine, payload, function)
    if routine.journal.get(CLOSING_ID) is None:
        routine.go_live()
    scope.continuation = signal
    return signal


def after_unwinding(scope: Scope, signal: ContinueAsNew) -> ContinueAsNew:
    """Return the signal with what the handler's `finally` blocks have done since the call."""
    routine = scope.routine
    closing_facts = routine.provenance.starting()
    closing_facts |= reading_facts(scope)
    return ContinueAsNew(
        {**signal.closing, "is_cancellable": routine.is_cancellable}, closing_facts
    )


def _default_function(invocation: Invocation) -> str:
    """Return the function and alias by which this execution was started."""
    if invocation.succession is not None and not _is_version(invocation.succession.function):
        return invocation.succession.function
    context = invocation.lambda_context
    if invocation.runner.is_local:
        return str(context.function_name)

    arn: str = getattr(context, "invoked_function_arn", None) or ""
    has_qualifier = ":" in arn.partition(":function:")[2]
    if not has_qualifier or _is_version(arn):
        raise UsageError(
            "continue_as_new cannot tell by which alias this execution was started, and would stay "
            'on this version for ever. Name the alias, as in function="billing:live".'
        )
    return arn


def _is_version(function: str) -> bool:
    """Return whether a function's name or ARN ends in a version number, and not in an alias."""
    _, colon, qualifier = function.rpartition(":")
    return bool(colon) and qualifier.isdecimal()


def _successor_name_parts(invocation: Invocation) -> tuple[str, int]:
    """Return the first name of this execution's chain, and the number of its successor."""
    succession = invocation.succession
    if succession is None:
        return invocation.execution_name, 1
    return succession.first_name, succession.number + 1


def _check_successor_name(invocation: Invocation) -> None:
    """Raise `LimitError` if the successor's name would be too long for Lambda."""
    first_name, number = _successor_name_parts(invocation)
    name = name_in_chain(first_name, number)
    # A local run may have a name that Lambda would have refused in the first place.
    if is_valid_run_name(first_name) and not is_valid_run_name(name):
        raise LimitError(
            f"The next execution would be named {name!r}, but a name may have "
            f"{MAX_RUN_NAME_LENGTH} characters. Give such runs shorter names."
        )


def start_successor(
    invocation: Invocation, journal: DirectJournal, signal: ContinueAsNew | None
) -> str:
    """Do the stages that are not stored yet, and return the successor's name.

    `signal` is None if an earlier invocation has closed this execution.
    """
    routine = Routine(invocation, journal)
    successor = StepSlot.claim(routine, hidden_identity(Kinds.SUCCESSOR, SUCCESSOR_ID))
    if journal.get(CLOSING_ID) is None:
        assert signal is not None
        _close(successor, signal)
    routine.provenance.seen = {CLOSING_ID: ALL_SEEN}

    outcome = successor.recall()
    if outcome is None:
        outcome = start_run(successor, _describe_successor(successor, journal), {})
    if outcome.error is not None:
        raise _attribute_to_closing(successor, StepError.as_raised(outcome.error, _PATH))
    if journal.inboxes is not None:
        journal.commit(*records_of_passing_on(journal.inboxes, SUCCESSOR_ID))
    name: str = json.loads(outcome.text)
    return name


def _attribute_to_closing(successor: StepSlot, error: Exception) -> Exception:
    """Note on `error` that it came from the `Closing` step, and return it.

    A retry then takes that step out, which opens the execution again and runs today's handler.
    """
    closing_step = StepSlot(successor.routine, hidden_identity(Kinds.CLOSING, CLOSING_ID))
    return closing_step.blame(error)


def _close(successor: StepSlot, signal: ContinueAsNew) -> None:
    """Store the `Closing` step, which holds the payload and closes every inbox."""
    routine = successor.routine
    whole_text = PLAIN.dumps(signal.closing)
    text = successor.put_text(whole_text)
    if text != whole_text:
        # A client must learn where the successor runs, and cannot read blobs.
        text = PLAIN.dumps({"function": signal.closing["function"], "blob": text})
    if size_in_bytes(text) > PAYLOAD_BYTES:
        raise _too_large(text)
    routine.go_live()
    routine.commit()  # The inboxes are closed from what is stored.
    identity = hidden_identity(Kinds.CLOSING, CLOSING_ID)
    routine.commit(*finished_step(identity, text, signal.closing_facts))


def _describe_successor(successor: StepSlot, journal: DirectJournal) -> NewRun:
    """Return the run to start. It is built from stored records, so a crash cannot change it."""
    routine = successor.routine
    invocation = routine.invocation
    closing_record = journal.get(CLOSING_ID)
    assert closing_record is not None
    closing = json.loads(closing_record.result)
    if "blob" in closing:
        closing = json.loads(successor.get_text(closing["blob"]))

    first_name, number = _successor_name_parts(invocation)
    succession = Succession(
        first_name=first_name,
        number=number,
        predecessor_arn=invocation.execution_arn,
        function=closing["function"],
        state=latest_state(journal.history.values()),
        message_ids=_recent_message_ids(invocation, journal),
        is_cancelled=closing["is_cancellable"] and _decide_cancellation(routine),
    )
    contents = {"input": closing["input"], "messages": {}}
    if journal.inboxes is not None:
        contents["messages"] = messages_left(journal.inboxes)

    text = PLAIN.dumps({SUCCESSOR_KEY: succession._asdict(), **contents})
    if size_in_bytes(text) > INVOKE_BYTES:
        if invocation.storage.blobs is None:
            raise _attribute_to_closing(successor, _too_large(text))
        blob = successor.put_text(PLAIN.dumps(contents))
        text = PLAIN.dumps({SUCCESSOR_KEY: succession._asdict(), "blob": blob})
    return NewRun(
        function=succession.function,
        name=succession.name,
        payload=text,
        tenant_id=own_tenant(invocation),
        is_successor=True,
    )


def _decide_cancellation(routine: Routine) -> bool:
    """Decide whether the successor begins as cancelled. The first decision is stored and kept."""
    decision = routine.journal.get(_DECISION_ID)
    if decision is not None:
        return decision.result == "true"
    is_requested = cancel_requested_at(routine.journal) is not None
    identity = hidden_identity(Kinds.CLOSING, _DECISION_ID)
    routine.go_live()
    # This travels with the START of the successor's step.
    updates = finished_step(identity, json.dumps(is_requested), routine.provenance.starting())
    routine.journal.post(*updates)
    return is_requested


def _recent_message_ids(invocation: Invocation, journal: DirectJournal) -> list[str]:
    """Return the latest message ids of the chain, by which the successor drops duplicates."""
    message_ids = []
    if invocation.succession is not None:
        message_ids += invocation.succession.message_ids
    if journal.inboxes is not None:
        message_ids += journal.inboxes.message_ids()
    return list(dict.fromkeys(message_ids))[-CARRIED_MESSAGE_IDS:]


def _too_large(text: str) -> LimitError:
    return LimitError(
        f"{_PATH} has {size_in_bytes(text):,} bytes to carry over, in its payload, the state and "
        f"unreceived messages, but an input may have {INVOKE_BYTES:,}. Carry less, or {USE_BLOBS}"
    )
