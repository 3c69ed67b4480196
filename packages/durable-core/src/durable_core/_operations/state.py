"""`ctx.set_state`: a step with no function, whose result is the value."""

from itertools import count

from durable_core._basics.errors import SerializationError
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kinds, hidden_identity, operation_id
from durable_core._history.records import Outcome, Update, finished_step
from durable_core._operations.step import StepSlot
from durable_core._serde.plain import PLAIN
from durable_core.limits import ALL_SEEN, STATE_BYTES

_REMEDY = "Keep the state to a summary, and store the rest in a step."


def set_state(scope: Scope, value: object) -> None:
    """Store `value`, unless an earlier invocation has passed this call."""
    slot = StepSlot.reserve(scope, Kinds.STATE, None)
    if slot.recall() is None:
        slot.routine.go_live()
        # A client has neither the handler's serde nor its blobs.
        text = slot.fit(slot.encode_outside(PLAIN, value), _REMEDY, STATE_BYTES)
        # The role lets a retry take it out without asking. Unlike a pure step it is committed,
        # or a client would not see it until the next step had ended.
        updates = [*slot.opening("pure"), slot.ending(Outcome(text))]
        slot.routine.commit(*updates, *_copying_to_top(slot, text))
    slot.hand_over()


def _copying_to_top(slot: StepSlot, text: str) -> list[Update]:
    """Return the updates that keep a state which is set inside a context. See custom_state.py."""
    if slot.identity.parent_id is None:
        return []
    own_id = slot.identity.id
    # A retry may run the call again, and keep the copy that it made before.
    for number in count(1):
        identity = hidden_identity(Kinds.STATE_COPY, operation_id(own_id, f"copy-{number}"))
        if slot.routine.journal.get(identity.id) is None:
            break
    return finished_step(identity, text, {"After": {own_id: ALL_SEEN}})


def copy_state(value: object) -> object:
    """Return a copy of `value` for async code, which may change it before `set_state` runs."""
    try:
        return PLAIN.loads(PLAIN.dumps(value))
    except SerializationError:
        return value  # `set_state` will report this, with the operation's path.
