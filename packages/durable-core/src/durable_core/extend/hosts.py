"""For what runs a handler: serve an invocation, and read the history that it leaves."""

from durable_core._api.host import Host
from durable_core._api.serve import DEADLINE_WAIT, serve
from durable_core._basics.calling import receiver, signature
from durable_core._basics.durations import in_seconds, whole_seconds
from durable_core._basics.failure import Failure
from durable_core._basics.signals import Suspend, is_debugger_quit, is_interruption
from durable_core._engine.forks import Role
from durable_core._history.ids import operation_id
from durable_core._history.journal import DirectJournal
from durable_core._history.labels import Label, label_from_names, show_as_index
from durable_core._history.names import typed_name
from durable_core._history.records import Record, moment
from durable_core._history.survey import Part, Survey, UndoBlock
from durable_core._serde.default import DEFAULT as DEFAULT_SERDE
from durable_core._serde.plain import PLAIN as PLAIN_JSON
from durable_core._serde.storage import DEFAULT_STORAGE, Storage, needs_fetching
from durable_core._serde.text import size_in_bytes

__all__ = [
    "DEADLINE_WAIT",
    "DEFAULT_SERDE",
    "DEFAULT_STORAGE",
    "PLAIN_JSON",
    "DirectJournal",
    "Failure",
    "Host",
    "Label",
    "Part",
    "Record",
    "Role",
    "Storage",
    "Survey",
    "Suspend",
    "UndoBlock",
    "in_seconds",
    "is_debugger_quit",
    "is_interruption",
    "label_from_names",
    "moment",
    "needs_fetching",
    "operation_id",
    "receiver",
    "serve",
    "show_as_index",
    "signature",
    "size_in_bytes",
    "typed_name",
    "whole_seconds",
]
