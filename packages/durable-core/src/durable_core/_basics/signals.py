"""What unwinds a handler and is no error of its own. `except Exception` sees none of it."""

import sys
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


def is_interruption(error: BaseException) -> bool:
    """Whether a person or a test framework is stopping the program, so that nothing may wait."""
    return any(
        base is KeyboardInterrupt or base.__module__ == "_pytest.outcomes"
        for base in type(error).__mro__
    )


def is_debugger_quit(error: BaseException) -> bool:
    if not isinstance(error, SystemExit):
        return type(error).__module__ == "bdb"
    entry = error.__traceback__  # since Python 3.14, pdb quits with sys.exit
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry is not None and entry.tb_frame.f_globals.get("__name__") == "pdb"


def is_cancellation(error: BaseException) -> bool:
    """asyncio's CancelledError, alone or in a group with ordinary errors."""
    if isinstance(error, Exception):
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(isinstance(e, Exception) or is_cancellation(e) for e in error.exceptions)
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)
