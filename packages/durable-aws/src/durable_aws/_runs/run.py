"""A run on AWS: one execution, or the chain of them that `continue_as_new` makes.

Whatever is asked of a run goes to its last execution. That may start a successor and end at any
moment, so a request that finds it ended is made again of the successor.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from durable_aws._runs import chains
from durable_aws._runs.callbacks import AwsCallback
from durable_aws._runs.cancelling import Canceller
from durable_aws._runs.execution import AwsExecution
from durable_aws._runs.stopping import stop_with_parts
from durable_core import RunEndedError, RunnerError, RunNotFoundError
from durable_core.extend.clients import SUCCESSOR_ID, RunBackend, RunOutcome, RunStatus
from durable_core.service import Status

T = TypeVar("T")


class AwsRun(RunBackend):
    """A run, which is followed from one of its executions onwards."""

    def __init__(self, execution: AwsExecution) -> None:
        self.name = execution.run_name
        self.execution = execution
        """The latest execution that we know of.

        No lock guards it, so a slow thread may replace it with an earlier execution. The next
        request then follows the chain from there, which costs a few calls and does no harm.
        """

    # Following the chain

    def last_execution(self) -> AwsExecution:
        """Return the execution that is running, or else the one with which the run has ended."""
        execution, _ = self._follow()
        return execution

    def _follow(self) -> tuple[AwsExecution, RunStatus]:
        """Return the last execution, and the status that it had when it was found to be last."""
        execution = self.execution
        while True:
            try:
                status = execution.status()
                later = chains.find_later(execution, status)
            except RunNotFoundError:
                later = chains.find_after_deleted(execution)
                if later is None:
                    raise
            if later is None:
                return execution, status
            execution = later
            self.execution = later

    def _ask_last(self, ask: Callable[[AwsExecution], T]) -> T:
        """Call `ask` with the last execution, and again if that gets a successor meanwhile."""
        execution = self.last_execution()
        while True:
            try:
                return ask(execution)
            except (RunEndedError, LookupError):
                later = self.last_execution()
                if later.arn == execution.arn:
                    raise
                execution = later

    # Reading

    def status(self) -> RunStatus:
        _, status = self._follow()
        return status

    def outcome(self) -> RunOutcome:
        execution, status = self._follow()
        if status == RunStatus.RUNNING:
            return RunOutcome(None, None)
        return execution.outcome()

    def custom_state(self) -> Any:
        return self.last_execution().custom_state()

    # Steering

    def find_callback(self, name: str) -> AwsCallback:
        return self._ask_last(lambda execution: execution.find_callback(name))

    def send(self, inbox: str, sealed: str) -> None:
        self._ask_last(lambda execution: execution.send(inbox, sealed))

    def cancel(self) -> None:
        canceller = Canceller()
        try:
            self._ask_last(canceller.cancel)
        except RunEndedError:
            # A successor that has inherited our request may wind up before we reach it.
            if not canceller.has_asked:
                raise

    def stop(self) -> None:
        """Stop the last execution, and any successor that it was just starting.

        A stop does not interrupt an invocation, so that may still start a successor. But it stores
        the START of that step first, which AWS refuses after the stop. So the history of a stopped
        execution tells whether a successor may yet appear.
        """
        has_stopped_any = False
        execution = self.last_execution()
        while True:
            has_stopped, history = stop_with_parts(execution)
            has_stopped_any |= has_stopped
            successor_step = history.operations.get(SUCCESSOR_ID)
            if successor_step is None or successor_step["Status"] == Status.FAILED:
                break
            is_expected = has_stopped or execution.successor_name() is not None
            successor = chains.find_successor(execution, waits=is_expected)
            if successor is None and is_expected:
                raise RunnerError(
                    f"The execution {execution.name!r} has ended just as it was starting the next, "
                    "which has not appeared. It still may, so stop the run again in a few minutes."
                )
            if successor is None:
                break
            self.execution = successor
            execution = self.last_execution()
        if not has_stopped_any:
            raise execution.ended_error()
