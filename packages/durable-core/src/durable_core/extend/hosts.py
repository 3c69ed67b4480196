"""What a host needs to serve an invocation, and to read the history that it leaves."""

from durable_core._api.base_context import scope_of
from durable_core._api.serve import Host, serve
from durable_core._basics.calling import receiver, require_callable, signature
from durable_core._basics.delays import in_seconds, whole_seconds
from durable_core._basics.errors import (
    DiskError,
    Outage,
    Suspend,
    is_debugger_quit,
    is_interruption,
)
from durable_core._basics.failure import Failure, add_note, is_failed_undo
from durable_core._basics.lazy import lazily
from durable_core._engine.forks import ThisProcess, worker_process_checks
from durable_core._engine.runner_settings import RunnerSettings
from durable_core._engine.scope import DecoratedAsyncScope
from durable_core._history.custom_state import latest_state
from durable_core._history.ids import Identity, Kinds, item_path, short_id, typed_name, wire_name
from durable_core._history.inferring import infer_facts
from durable_core._history.journal import DirectJournal, ReplayOnlyJournal
from durable_core._history.late_starts import find_late_start
from durable_core._history.messages import seal, unseal
from durable_core._history.outcomes import Outcomes
from durable_core._history.records import Facts, Outcome, Record, Update, moment
from durable_core._history.step_digests import StepDigest, StoredStep
from durable_core._inspect.origin import (
    Distribution,
    dist_info_of,
    distribution_of,
    is_own_file,
    is_standard_or_ours,
    is_users_own,
)
from durable_core._inspect.records import versions_installed_in
from durable_core._operations.undo_marks import describe_unfinished_undo, is_undo_mark
from durable_core._serde.default import DEFAULT as DEFAULT_SERDE
from durable_core._serde.directory import make_folder
from durable_core._serde.plain import PLAIN as PLAIN_JSON
from durable_core._serde.storage import DEFAULT_STORAGE, Storage
from durable_core._serde.text import Pieces, size_in_bytes

__all__ = [
    "DEFAULT_SERDE",
    "DEFAULT_STORAGE",
    "PLAIN_JSON",
    "DecoratedAsyncScope",
    "DirectJournal",
    "DiskError",
    "Distribution",
    "Facts",
    "Failure",
    "Host",
    "Identity",
    "Kinds",
    "Outage",
    "Outcome",
    "Outcomes",
    "Pieces",
    "Record",
    "ReplayOnlyJournal",
    "RunnerSettings",
    "StepDigest",
    "Storage",
    "StoredStep",
    "Suspend",
    "ThisProcess",
    "Update",
    "add_note",
    "describe_unfinished_undo",
    "dist_info_of",
    "distribution_of",
    "find_late_start",
    "in_seconds",
    "infer_facts",
    "is_debugger_quit",
    "is_failed_undo",
    "is_interruption",
    "is_own_file",
    "is_standard_or_ours",
    "is_undo_mark",
    "is_users_own",
    "item_path",
    "latest_state",
    "lazily",
    "make_folder",
    "moment",
    "receiver",
    "require_callable",
    "scope_of",
    "seal",
    "serve",
    "short_id",
    "signature",
    "size_in_bytes",
    "typed_name",
    "unseal",
    "versions_installed_in",
    "whole_seconds",
    "wire_name",
    "worker_process_checks",
]
