"""The base classes of clients, and of the backends through which they reach stored runs."""

from durable_core._basics.run_names import is_valid_run_name
from durable_core._client.backend import (
    STOPPED,
    ClientBackend,
    RunBackend,
    RunOutcome,
    RunStatus,
    check_not_ended,
    not_cancellable,
)
from durable_core._client.callbacks import AnswerableCallback, id_that_names, pick_callbacks
from durable_core._client.client import BaseClient, RunHandle, is_same_input, prepare_start
from durable_core._client.events import EVENT_MEANINGS, EVENT_PREFIXES
from durable_core._client.sealing import seal_message
from durable_core._history.cancel_requests import (
    CANCEL_NOTICE_PREFIX,
    CANCEL_REQUEST_ID,
    forwarding_id,
)
from durable_core._history.chains import (
    CLOSING_ID,
    SUCCESSOR_ID,
    Succession,
    continued_as,
    name_in_chain,
    split_successor_name,
    successor_function,
)
from durable_core._history.custom_state import INHERITED_STATE_ID, STATE_SUBTYPES
from durable_core._history.messages import id_envelope

__all__ = [
    "CANCEL_NOTICE_PREFIX",
    "CANCEL_REQUEST_ID",
    "CLOSING_ID",
    "EVENT_MEANINGS",
    "EVENT_PREFIXES",
    "INHERITED_STATE_ID",
    "STATE_SUBTYPES",
    "STOPPED",
    "SUCCESSOR_ID",
    "AnswerableCallback",
    "BaseClient",
    "ClientBackend",
    "RunBackend",
    "RunHandle",
    "RunOutcome",
    "RunStatus",
    "Succession",
    "check_not_ended",
    "continued_as",
    "forwarding_id",
    "id_envelope",
    "id_that_names",
    "is_same_input",
    "is_valid_run_name",
    "name_in_chain",
    "not_cancellable",
    "pick_callbacks",
    "prepare_start",
    "seal_message",
    "split_successor_name",
    "successor_function",
]
