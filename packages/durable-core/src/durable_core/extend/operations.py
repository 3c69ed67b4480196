"""For operations of one's own.

Take the caller's scope with `scope_of`, and reserve a `ContextSlot` or a `StepSlot` in it. A slot
offers whole acts: recall the operation, or run it and make the updates that record it. To run
code elsewhere, send its `Identity` there, and give it a `Strand` and a `Journal` of its own.
"""

from durable_core._api import options
from durable_core._api.facts import BaseAsyncContext, BaseContext, scope_of
from durable_core._basics.calling import bind, require_callable
from durable_core._basics.classes import classes
from durable_core._basics.failure import Failure
from durable_core._basics.signals import Abort, Suspend, is_interruption
from durable_core._engine.bridge import Bridge
from durable_core._engine.extensions import Extensions
from durable_core._engine.forks import Role, exit_at_once
from durable_core._engine.invocation import Invocation
from durable_core._engine.scope import Scope
from durable_core._engine.slot import USE_BLOBS
from durable_core._engine.strand import Strand
from durable_core._history.ids import Identity, Kind
from durable_core._history.journal import DirectJournal
from durable_core._history.labels import show_as_index
from durable_core._history.records import Outcome, Record, Update
from durable_core._history.survey import Part
from durable_core._operations.attempt import StepPlan, StepSlot, Verdict
from durable_core._operations.child import ContextSlot
from durable_core._operations.future import id_of, result_on
from durable_core._operations.invoke import InvokeSlot
from durable_core._operations.race import race
from durable_core._serde.storage import DEFAULT_STORAGE, needs_fetching

__all__ = [
    "DEFAULT_STORAGE",
    "USE_BLOBS",
    "Abort",
    "BaseAsyncContext",
    "BaseContext",
    "Bridge",
    "ContextSlot",
    "DirectJournal",
    "Extensions",
    "Failure",
    "Identity",
    "Invocation",
    "InvokeSlot",
    "Kind",
    "Outcome",
    "Part",
    "Record",
    "Role",
    "Scope",
    "StepPlan",
    "StepSlot",
    "Strand",
    "Suspend",
    "Update",
    "Verdict",
    "bind",
    "classes",
    "exit_at_once",
    "id_of",
    "is_interruption",
    "needs_fetching",
    "options",
    "race",
    "require_callable",
    "result_on",
    "scope_of",
    "show_as_index",
]
