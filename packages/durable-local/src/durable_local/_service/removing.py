"""Removes a stored run, which may not have ended."""

from durable_local._errors import StoreError
from durable_local._service.execution import RunStatus
from durable_local._service.run_log import RunLog
from durable_local._service.service import LocalService
from durable_local._service.unreceived import find_unreceived, log_removed


def remove_run(log: RunLog) -> None:
    """Remove a run, and warn of the messages that it has accepted and will now never receive."""
    unreceived = []
    try:
        root = LocalService(log).root
    except StoreError:
        pass  # Removing is the only way to be rid of a run that cannot be read.
    else:
        if root.status == RunStatus.RUNNING:  # One that has ended has reported its messages.
            unreceived = find_unreceived(root)
    for survivors in log.rows_of_survivors():
        survivors.remove()
    log.remove()
    log_removed(unreceived)
