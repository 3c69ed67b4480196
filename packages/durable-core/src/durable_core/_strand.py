"""A strand is one line of control: the handler itself, or one branch."""

from collections.abc import Awaitable, Callable
from inspect import iscoroutine
from threading import get_ident
from typing import Any

from durable_core._calling import run_to_end
from durable_core._errors import FatalError, UsageError
from durable_core._invocation import Invocation
from durable_core._journal import Journal
from durable_core._signals import Abort, Suspend


class Strand:
    def __init__(
        self, invocation: Invocation, journal: Journal, *, is_branch: bool = False
    ) -> None:
        self.invocation = invocation
        self.journal = journal
        self.is_branch = is_branch
        self.thread = get_ident()
        self.active: object = None
        """The one scope that may start operations now. Inside a step there is none."""
        self.signal: BaseException | None = None
        """Latched, so that code which swallows a signal cannot go on to record anything."""
        self.is_live = False
        """Whether it has passed the end of its history."""
        self.has_run_before = False
        """Whether the code ahead is known to have run, though no later record proves it."""
        self.has_written = False

    def halt(self, signal: BaseException) -> BaseException:
        """Latch a signal, unless one is latched already, and return the one to raise."""
        self.signal = self.signal or signal
        return self.signal

    def abort(self, error: Exception) -> BaseException:
        return self.halt(Abort(error))

    def go_live(self) -> None:
        """Call this before doing anything that the history does not hold."""
        if self.invocation.replay_only:
            raise self.halt(Suspend({}))
        self.journal.post()  # raises if the result could never be stored
        self.is_live = True

    def call(self, scope: object, fn: Callable[[], Any]) -> Any:
        """Run user code in `scope`, or in none for a step.

        An `Exception` from here is the user's own failure. Anything else is latched.
        """
        outer, self.active = self.active, scope
        try:
            value = fn()
            if scope is None:
                value = run_to_end(value) if isinstance(value, Awaitable) else value
            elif iscoroutine(value):
                value.close()
                raise UsageError(
                    f"{value.__qualname__} is async, but only a step's function may be. "
                    "Make it a plain def, and move what it awaits into steps."
                )
        except FatalError as error:
            self.abort(error)
        except Exception:
            if self.signal is None:
                raise
        except (KeyboardInterrupt, SystemExit) as crash:
            self.signal = crash
        except BaseException as signal:
            self.halt(signal)
        finally:
            self.active = outer
        if self.signal is not None:
            raise self.signal
        return value
