"""For what runs a handler: serve an invocation, and read the history that it leaves."""

from durable_core._api.host import Host
from durable_core._api.serve import DEADLINE_WAIT, serve
from durable_core._basics.durations import in_seconds, whole_seconds
from durable_core._basics.failure import Failure
from durable_core._basics.signals import Suspend
from durable_core._history.journal import DirectJournal
from durable_core._history.labels import Label, label_from_names, show_as_index
from durable_core._history.records import Record, moment
from durable_core._serde.default import DEFAULT as DEFAULT_SERDE
from durable_core._serde.plain import PLAIN as PLAIN_JSON
from durable_core._serde.text import size_in_bytes

__all__ = [
    "DEADLINE_WAIT",
    "DEFAULT_SERDE",
    "PLAIN_JSON",
    "DirectJournal",
    "Failure",
    "Host",
    "Label",
    "Record",
    "Suspend",
    "in_seconds",
    "label_from_names",
    "moment",
    "serve",
    "show_as_index",
    "size_in_bytes",
    "whole_seconds",
]
