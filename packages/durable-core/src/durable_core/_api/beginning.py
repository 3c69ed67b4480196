"""What an invocation does before it calls the handler: read its input, and open the execution."""

import json
from typing import NamedTuple

from durable_core._basics.errors import Abort, SerializationError, ServiceError
from durable_core._engine.runner_settings import RunnerSettings
from durable_core._history.cancel_requests import CANCEL_REQUEST_ID
from durable_core._history.chains import Succession
from durable_core._history.custom_state import INHERITED_STATE_ID
from durable_core._history.ids import Kinds, hidden_identity
from durable_core._history.journal import DirectJournal
from durable_core._history.message_copies import MESSAGES_KEY, InputMessages
from durable_core._history.records import Facts, Record, Update, finished_step, hidden_start
from durable_core._serde.storage import Storage
from durable_core.service import Operation


class ExecutionInput(NamedTuple):
    """The handler's input, and what the SDK has sent along with it."""

    text: str
    messages: InputMessages
    succession: Succession | None = None


def execution_name(execution: Operation, arn: str) -> str:
    """Return the name of an execution, which is also the last part but one of its ARN."""
    return execution.get("Name") or arn.rpartition("/")[0].rpartition("/")[2]


def read_input(
    execution: Operation,
    name: str,
    journal: DirectJournal,
    runner: RunnerSettings,
    storage: Storage,
) -> ExecutionInput:
    """Take an input out of the envelope that `continue_as_new` or `recurse` may have put it in."""
    text = (Record(execution).details.get("InputPayload") or "").strip()
    succession = Succession.read(text, name)
    if succession is not None:
        contents = json.loads(text)
        if "blob" in contents:
            contents = json.loads(_fetch(contents["blob"], storage))
        return ExecutionInput(json.dumps(contents["input"]), contents["messages"], succession)

    if MESSAGES_KEY not in text:
        return ExecutionInput(text or "{}", {})

    from durable_core._history.input_messages import split_input

    has_messages = runner.has_input_messages if runner.is_local else None
    return ExecutionInput(*split_input(text, journal.history, has_messages))


def _fetch(reference: str, storage: Storage) -> str:
    try:
        return storage.get_text(reference)
    except ServiceError as error:
        raise Abort(error) from error
    except Exception as error:
        message = f"The input that the previous execution put into a blob cannot be read: {error}"
        raise Abort(SerializationError(message)) from error


def open_execution(
    journal: DirectJournal, execution_input: ExecutionInput, is_cancellable: bool
) -> None:
    """Store what the execution inherits, and let it be cancelled. Most have nothing to store."""
    journal.open_inboxes(execution_input.messages)
    if journal.only_replays:
        return

    updates: list[Update] = []
    succession = execution_input.succession
    state = None
    if succession is not None:
        state = succession.state
    if state is not None and journal.get(INHERITED_STATE_ID) is None:
        identity = hidden_identity(Kinds.STATE_COPY, INHERITED_STATE_ID)
        updates += finished_step(identity, json.dumps(state), _independent_facts())

    if journal.get(CANCEL_REQUEST_ID) is None:
        if succession is not None and succession.is_cancelled:
            identity = hidden_identity(Kinds.INHERITED_CANCEL_REQUEST, CANCEL_REQUEST_ID)
            updates += finished_step(identity, "null", _independent_facts())
        elif is_cancellable:
            identity = hidden_identity(Kinds.CANCEL_REQUEST, CANCEL_REQUEST_ID)
            start = hidden_start(identity, _independent_facts())
            start.wire["CallbackOptions"] = {}
            updates.append(start)
    journal.commit(*updates)


def _independent_facts() -> Facts:
    """Return the facts of an operation that follows from no other, so that a retry keeps it."""
    return {"After": {}}
