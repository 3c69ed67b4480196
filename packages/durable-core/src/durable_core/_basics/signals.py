"""The two signals that unwind a handler. `except Exception` sees neither."""

from collections.abc import Mapping


class Suspend(BaseException):
    """Nothing more can be done until the service changes a record, or in this invocation."""

    def __init__(self, awaits: Mapping[str, str], out_of_time: bool = False) -> None:
        super().__init__(awaits, out_of_time)
        self.awaits = awaits
        """The status in which each awaited operation was seen, by id."""
        self.out_of_time = out_of_time

    def __str__(self) -> str:
        return "The invocation is suspending. Let this pass: catch Exception, not BaseException."


class Abort(BaseException):
    """The invocation must end, because of `error` or, with none, because it was revoked."""

    def __init__(self, error: Exception | None) -> None:
        super().__init__(error)
        self.error = error

    def __str__(self) -> str:
        reason = self.error or "the service revoked it"
        return f"The invocation is ending ({reason}). Let this pass: catch Exception only."
