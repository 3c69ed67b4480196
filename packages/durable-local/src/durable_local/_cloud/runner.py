"""`CloudRunner`, which runs a deployed function. Importing it does not need durable-aws."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from durable_local._errors import RunnerError
from durable_local._runs.run import Run

if TYPE_CHECKING:
    from durable_local._cloud.deployment import Deployment

_EMPTY_EVENT: Any = {}


class CloudRunner:
    """Runs a deployed function, as `LocalRunner` runs a handler.

    Args:
        function: The function's name or ARN, with a version or an alias, as in "primes:live".
        client: A boto3 Lambda client. By default one is made at the first call, with boto3's usual
            profile and Region.

    Raises:
        RunnerError: durable-aws is not installed, or `function` is not a function's name.
    """

    def __init__(self, function: str, client: Any = None) -> None:
        self._deployment = open_deployment(function, client)

    def run(self, event: Any = _EMPTY_EVENT, name: str | None = None) -> Run:
        """Start a run, and wait until it ends, is paused, or needs a callback or a message.

        Args:
            event: The run's input. The default is an empty dict.
            name: The run's name. If a run has this name and this input already, that run is
                followed instead. By default a name is made up.

        Returns:
            The run.

        Raises:
            RunExistsError: A run has this name already, with another input.
            RunnerError: A call to AWS has failed.
        """
        return self.start(event, name).resume()

    def start(self, event: Any = _EMPTY_EVENT, name: str | None = None) -> Run:
        """Start a run, and do not wait for it.

        Args:
            event: The run's input. The default is an empty dict.
            name: The run's name. If a run has this name and this input already, that run is
                returned instead. By default a name is made up.

        Returns:
            The run.

        Raises:
            RunExistsError: A run has this name already, with another input.
            RunnerError: A call to AWS has failed.
        """
        name, source = self._deployment.start(event, name)
        return Run(name, source)


def open_deployment(function: str, client: Any = None) -> "Deployment":
    """Return a function on AWS, or raise `RunnerError` if durable-aws is not installed."""
    if find_spec("durable_aws") is None:
        raise RunnerError("Reaching AWS needs durable-aws, which is not installed.")

    from durable_local._cloud.deployment import Deployment

    return Deployment(function, client)
