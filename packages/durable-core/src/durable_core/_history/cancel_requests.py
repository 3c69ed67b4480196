"""How the request to cancel a run is stored. This is a stored format.

A cancellable execution begins by opening a hidden callback with a fixed id, and `run.cancel()`
answers it. An execution that inherits a cancellation from its predecessor has a finished step with
that id instead. Either way, the run has been asked to cancel once that record has ended.

A cancellation also goes on to the executions that do this one's own work: the parts of a map, and
a `recurse`. A hidden step beside each such invoke tells whoever cancels to answer there too.
"""

from durable_core._history.ids import operation_id

CANCEL_REQUEST_ID = operation_id("cancel", "request")

CANCEL_NOTICE_PREFIX = "!"
"""Begins each entry of an order marker that takes `Cancelled` to async code."""


def forwarding_id(invoke_id: str) -> str:
    """Return the id of the record which says that a cancellation goes on to an invoke's callee."""
    return operation_id(invoke_id, "forwards-cancellation")
