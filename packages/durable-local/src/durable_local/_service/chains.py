"""How a local run goes on in a successor, after `continue_as_new`.

A chain is one run, with one name, one lock and one log. The log has a *link* for each execution:

    link 0   ExecutionStarted ... SuccessorRequested ... ExecutionSucceeded, HandedOver
    link 1   ExecutionStarted, ClockSkipped, MessageSent ... SuccessorRequested ... HandedOver
    link 2   ExecutionStarted, ClockSkipped ...                         <-- a reader begins here

`start_run` only stores the request. The next link begins in the very transaction that ends the
execution, so nobody ever sees a run between two executions. Whatever is sent to the run lands in
one link or in the next, and a run that is stopped first gets no successor.

A link opens with entries that repeat what the successor inherits: the skipped time, whether a
runner is attached, the fingerprints of the handler, the undelivered messages, and a pending request
to cancel. So reading a run costs the same however long its chain is, and earlier links can be
deleted.
"""

import json
from hashlib import sha256
from typing import NamedTuple

from durable_local._service.execution import Entry

RUN_WIDE_FINGERPRINTS = ("before", "after", "unpredicted", "served")
"""The keys of the fingerprints that describe the handler. The others describe one map each."""


class Chain(NamedTuple):
    """What a successor's link knows of the links before it. This is a stored format."""

    run_name: str
    number: int
    """The link's place in the log. The first link has the number 0, and no `Chain`."""
    first_function: str
    first_input: str
    """The `digest_of_input` of what the run was started with."""
    is_cancellable: bool | None
    """Whether the predecessor was, or None if that was another function."""


class LinkChange(NamedTuple):
    """What a log must store, all or nothing, as one link ends and the next begins."""

    last_entries: list[Entry]
    ended_name: str
    """The name by which the link that ends can be looked at."""
    callees_due_at: int | None
    """When a function that the link has invoked, and that is still running, is next due."""
    next_name: str
    next_number: int


def first_link_name(run_name: str) -> str:
    """Return the name of a chain's first execution alone. The run's name stands for the last."""
    return f"{run_name}--0"


def digest_of_input(text: str) -> str:
    """Return a digest of JSON text, in which its spacing and the order of keys do not count."""
    return sha256(json.dumps(json.loads(text), sort_keys=True).encode()).hexdigest()
