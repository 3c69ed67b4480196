"""Finds and reports the messages that nobody has received, in a local run or in one on AWS."""

from collections import Counter

from durable_core.extend.hosts import Kinds, Record, unseal
from durable_core.extend.inboxes import InboxIndex, InboxMessage, describe_unreceived
from durable_local._service.execution import Execution


def find_unreceived(root: Execution) -> list[InboxMessage]:
    """Return each message that waits anywhere in a run, or in an execution that it invoked."""
    executions = [root]
    for execution in executions:  # The list grows as we go.
        executions += execution.callees.values()

    messages: list[InboxMessage] = []
    without_receipt: list[InboxMessage] = []
    for execution in executions:
        index = InboxIndex(execution.operations)
        index.note(list(execution.operations.values()))
        messages += index.unreceived()
        without_receipt += index.without_receipt()
        for invoke_id, message in index.passed_without_success():
            # If the callee has stored the messages, its own index says what became of them.
            callee = execution.callees.get(invoke_id)
            if callee is None or not _results_in(callee, Kinds.MESSAGES_LEFT.subtype):
                messages.append(message)

    if without_receipt:
        messages += _never_accepted(without_receipt, executions)
    for name, queue in root.queued.items():
        messages += [InboxMessage(name, text) for text in queue.values()]
    return messages


def log_unreceived(root: Execution) -> None:
    """Warn of the messages that a run has ended without receiving."""
    for line in describe_unreceived(find_unreceived(root)):
        _warn(line)


def log_removed(messages: list[InboxMessage]) -> None:
    """Warn of the unreceived messages of a run that has been removed before it ended."""
    what_happened = "never received before the run was removed"
    for line in describe_unreceived(messages, what_happened, can_be_shown=False):
        _warn(line)


def _warn(line: str) -> None:
    import logging  # It is slow to import, and most runs have nothing to warn of.

    logging.getLogger("durable").warning("%s", line)


def _never_accepted(
    without_receipt: list[InboxMessage], executions: list[Execution]
) -> list[InboxMessage]:
    """Return the messages that got no receipt, except those that were accepted when sent again.

    A sender tries again with the same nonce. So if more callbacks hold a text than lack a receipt
    for it, one of those attempts was accepted. An answer without a nonce is a message of its own.
    """
    times_stored: Counter[str] = Counter()
    for execution in executions:
        times_stored.update(_results_in(execution, Kinds.MESSAGE.subtype))

    never_accepted = []
    for message, times_without_receipt in Counter(without_receipt).items():
        has_nonce = unseal(message.text) != message.text
        if not has_nonce:
            never_accepted += [message] * times_without_receipt
        elif times_stored[message.text] == times_without_receipt:
            never_accepted.append(message)
    return never_accepted


def _results_in(execution: Execution, subtype: str) -> list[str]:
    """Return the stored result of each operation of this subtype."""
    return [
        Record(operation).result
        for operation in list(execution.operations.values())
        if operation.get("SubType") == subtype
    ]
