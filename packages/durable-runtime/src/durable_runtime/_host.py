"""The host of a handler that runs on Lambda."""

from collections.abc import Collection

from durable_core.extend.hosts import Facts, Host, Storage


class LambdaHost(Host):
    """The host on Lambda, which learns all that it needs from the checkpoints and the response."""

    def choose_storage(self, handlers: Storage) -> Storage:
        """Return the handler's own storage, since Lambda has none to offer instead."""
        return handlers

    def note_suspension(self, awaits: Collection[str]) -> None:
        """Do nothing, since the service invokes the handler again for any change."""

    def note_last_answer(self, arrived_at: float) -> None:
        """Do nothing, since the service gives an execution's end its own time."""

    def note_failure(self, facts: Facts) -> None:
        """Do nothing, since the service has no field for facts."""
