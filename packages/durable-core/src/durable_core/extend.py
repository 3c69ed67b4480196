"""What the other durable packages build on: hosts, journals, and operations of their own.

The five packages are released together, and this module may change with them.
Handlers need nothing from it.
"""

from durable_core._calling import bind, require_callable
from durable_core._classes import classes
from durable_core._context import scope_of
from durable_core._durations import in_seconds, whole_seconds
from durable_core._failure import Failure
from durable_core._host import Host
from durable_core._ids import operation_id
from durable_core._invocation import Invocation, Pace
from durable_core._journal import DirectJournal, Journal, has_changed
from durable_core._observers import label_from_names, moment
from durable_core._operations.child import (
    child_error,
    closing_updates,
    is_replay_of_children,
    open_context,
    recall_context,
    run_body,
)
from durable_core._operations.step import (
    STEP,
    next_attempt,
    recall_step,
    retry_update,
    step_failure,
)
from durable_core._record import Label, Outcome, Record, Update
from durable_core._retry import DEFAULT_RETRY, retry_delay
from durable_core._run import DEADLINE_WAIT, run
from durable_core._scope import Scope
from durable_core._serde.default import DEFAULT as DEFAULT_SERDE
from durable_core._serde.default import compact_json
from durable_core._serde.plain import PLAIN as PLAIN_JSON
from durable_core._signals import Abort, Suspend
from durable_core._slot import VIRTUAL, Kind, Place, Slot, first_record, size_in_bytes
from durable_core._strand import Strand

__all__ = [
    "DEADLINE_WAIT",
    "DEFAULT_RETRY",
    "DEFAULT_SERDE",
    "PLAIN_JSON",
    "STEP",
    "VIRTUAL",
    "Abort",
    "DirectJournal",
    "Failure",
    "Host",
    "Invocation",
    "Journal",
    "Kind",
    "Label",
    "Outcome",
    "Pace",
    "Place",
    "Record",
    "Scope",
    "Slot",
    "Strand",
    "Suspend",
    "Update",
    "bind",
    "child_error",
    "classes",
    "closing_updates",
    "compact_json",
    "first_record",
    "has_changed",
    "in_seconds",
    "is_replay_of_children",
    "label_from_names",
    "moment",
    "next_attempt",
    "open_context",
    "operation_id",
    "recall_context",
    "recall_step",
    "require_callable",
    "retry_delay",
    "retry_update",
    "run",
    "run_body",
    "scope_of",
    "size_in_bytes",
    "step_failure",
    "whole_seconds",
]
