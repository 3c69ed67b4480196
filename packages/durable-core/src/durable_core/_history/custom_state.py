"""Reads the state that a handler has published with `ctx.set_state`.

Each call is a step of the subtype `State`, whose result is the value as plain JSON. The step starts
and succeeds in one checkpoint, so the last to have started is the last to have been stored.

`continue_as_new` passes the state on, but an invocation is not sent the children of a finished
context. So a call inside a context also stores a hidden `StateCopy` at the top. A successor begins
with such a copy of the state that it inherits.
"""

import json
from collections.abc import Reversible
from typing import Any

from durable_core._history.ids import Kinds, operation_id
from durable_core._history.records import Record
from durable_core.service import Operation, Status

INHERITED_STATE_ID = operation_id("state", "inherited")
STATE_SUBTYPES = (Kinds.STATE.subtype, Kinds.STATE_COPY.subtype)


def latest_state(operations: Reversible[Operation]) -> Any:
    """Return the state that was stored last, or None if there is none.

    `operations` are those of one execution, in the order in which they started.
    """
    for operation in reversed(operations):
        is_state = operation.get("SubType") in STATE_SUBTYPES
        if is_state and operation["Status"] == Status.SUCCEEDED:
            # A history that was saved without its payloads has no text here.
            return json.loads(Record(operation).result or "null")
    return None
