"""What each operation does so that the local runner can notice an edit which has moved it.

The code that makes digests is imported late, since no cold start on Lambda needs it.
"""

from typing import TYPE_CHECKING

from durable_core._basics.errors import NonDeterminismError
from durable_core._engine.slot import Slot

if TYPE_CHECKING:
    from durable_core._history.step_digests import StepDigest


def watch_for_edits(slot: Slot, fn: object) -> "StepDigest | None":
    """Show an operation's function to the runner. Return its digest, if it has yet to end.

    AWS pins a run to its version, so no edit can reach it, and there this does nothing.
    """
    runner = slot.routine.invocation.runner
    if not runner.is_local:
        return None
    if runner.note_step is not None:
        runner.note_step(slot.identity, fn)
        return None
    if runner.uncompared_steps and slot.identity.id in runner.uncompared_steps:
        _check_not_edited(slot, fn)
    if slot.record is not None and slot.has_ended:
        return None
    return digest_function(fn, slot.identity.name)


def digest_function(fn: object, name: str | None = None) -> "StepDigest":
    """Return the digest of an operation's function, and of the values that are bound to it."""
    from durable_core._history.step_digests import StepDigest

    return StepDigest(fn, name=name)


def _check_not_edited(slot: Slot, fn: object) -> None:
    """Abort if the stored operation has other code or values than today's."""
    from durable_core._history.step_digests import StepDigest, StoredStep

    assert slot.record
    stored = StoredStep.read(slot.record.facts["Step"])
    today = StepDigest(fn, stored)
    if not slot.identity.name and not today.has_code_of(stored):
        difference = "other code than it has now"
    elif names := today.differences(stored):
        difference = f"another value of {', '.join(names)} than it has now"
    elif names := stored.unread_names():
        difference = f"a value that was too large to compare: {', '.join(names)}"
    else:
        return
    error = NonDeterminismError(
        f"{slot.identity.path} succeeded with {difference}. If the stored step is still the right "
        "one, retry with --keep."
    )
    raise slot.routine.abort(slot.blame(error))
