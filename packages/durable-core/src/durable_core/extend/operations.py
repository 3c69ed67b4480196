"""For operations of one's own.

A context's `__durable__` is its scope. Reserve a `ContextSlot` or a `StepSlot` in it. A slot
offers whole acts: recall the operation, or run it and make the updates that record it. To run
code elsewhere, send its `Identity` there, and give it a `Routine` and a `Journal` of its own.
"""

from durable_core._api import options
from durable_core._api.base_context import BaseAsyncContext, BaseContext, scope_of
from durable_core._basics.calling import bind, require_callable
from durable_core._basics.clock import real_monotonic
from durable_core._basics.collector import collection_paused
from durable_core._basics.errors import (
    Abort,
    ContinueAsNew,
    DiskError,
    FatalError,
    Outage,
    Suspend,
    find_cancelled,
    is_cancellation,
    is_interruption,
    sum_up,
)
from durable_core._basics.failure import Failure, add_note
from durable_core._basics.lazy import lazily
from durable_core._engine.cancelling import (
    cancel_requested_at,
    is_cancelled_failure,
    or_cancel_request,
    pass_on_cancellation,
)
from durable_core._engine.forks import ThisProcess, exit_at_once, worker_process_checks
from durable_core._engine.invocation import Bridge, Extensions, Invocation
from durable_core._engine.routine import Routine
from durable_core._engine.scope import Scope
from durable_core._engine.slot import USE_BLOBS, Slot
from durable_core._engine.timeouts import Watchdog
from durable_core._history.cancel_requests import CANCEL_NOTICE_PREFIX, CANCEL_REQUEST_ID
from durable_core._history.digests.digester import (
    BLANK_DIGEST,
    DIGEST_WIDTH,
    DescribedItems,
    Digester,
    describe_as_format_2,
    digest_all,
    digest_each,
)
from durable_core._history.ids import HANDLER, Identity, Kind, Kinds, operation_id, short_id
from durable_core._history.item_digests import split_digests
from durable_core._history.journal import DirectJournal, hidden_in
from durable_core._history.late_starts import (
    MIN_LATENESS_MS,
    LateStart,
    find_late_start,
    lateness_of,
)
from durable_core._history.outcomes import Outcomes
from durable_core._history.records import Facts, Outcome, Provenance, Record, Update, find_taker
from durable_core._inspect.classes import class_name, classes
from durable_core._inspect.origin import is_own_file, is_standard_or_ours, is_users_own
from durable_core._operations.callback import create_callback, find_call_site
from durable_core._operations.child import ContextSlot, awaited_in
from durable_core._operations.edit_facts import digest_function
from durable_core._operations.future import race
from durable_core._operations.inbox import Cursor, misplaced
from durable_core._operations.invoke import InvokeSlot
from durable_core._operations.raising import Raises
from durable_core._operations.state import copy_state
from durable_core._operations.step import StepPlan, StepSlot, Verdict
from durable_core._operations.undo_marks import (
    is_undo_mark,
    lies_in,
    log_unfinished_undo,
    open_records,
)
from durable_core._operations.wait import has_moment_passed
from durable_core._serde import TEXT
from durable_core._serde.default import scalar_text
from durable_core._serde.storage import DEFAULT_STORAGE, LeftBlobs, Storage, needs_fetching
from durable_core._serde.text import size_in_bytes

__all__ = [
    "BLANK_DIGEST",
    "CANCEL_NOTICE_PREFIX",
    "CANCEL_REQUEST_ID",
    "DEFAULT_STORAGE",
    "DIGEST_WIDTH",
    "HANDLER",
    "MIN_LATENESS_MS",
    "TEXT",
    "USE_BLOBS",
    "Abort",
    "BaseAsyncContext",
    "BaseContext",
    "Bridge",
    "ContextSlot",
    "ContinueAsNew",
    "Cursor",
    "DescribedItems",
    "Digester",
    "DirectJournal",
    "DiskError",
    "Extensions",
    "Facts",
    "Failure",
    "FatalError",
    "Identity",
    "Invocation",
    "InvokeSlot",
    "Kind",
    "Kinds",
    "LateStart",
    "LeftBlobs",
    "Outage",
    "Outcome",
    "Outcomes",
    "Provenance",
    "Raises",
    "Record",
    "Routine",
    "Scope",
    "Slot",
    "StepPlan",
    "StepSlot",
    "Storage",
    "Suspend",
    "ThisProcess",
    "Update",
    "Verdict",
    "Watchdog",
    "add_note",
    "awaited_in",
    "bind",
    "cancel_requested_at",
    "class_name",
    "classes",
    "collection_paused",
    "copy_state",
    "create_callback",
    "describe_as_format_2",
    "digest_all",
    "digest_each",
    "digest_function",
    "exit_at_once",
    "find_call_site",
    "find_cancelled",
    "find_late_start",
    "find_taker",
    "has_moment_passed",
    "hidden_in",
    "is_cancellation",
    "is_cancelled_failure",
    "is_interruption",
    "is_own_file",
    "is_standard_or_ours",
    "is_undo_mark",
    "is_users_own",
    "lateness_of",
    "lazily",
    "lies_in",
    "log_unfinished_undo",
    "misplaced",
    "needs_fetching",
    "open_records",
    "operation_id",
    "options",
    "or_cancel_request",
    "pass_on_cancellation",
    "race",
    "real_monotonic",
    "require_callable",
    "scalar_text",
    "scope_of",
    "short_id",
    "size_in_bytes",
    "split_digests",
    "sum_up",
    "worker_process_checks",
]
