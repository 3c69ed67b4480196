"""The client with which an application starts, watches and answers runs on AWS."""

from typing import Any

from durable_aws._runs.function import AwsFunction
from durable_core.extend.clients import BaseClient


class Client(BaseClient):
    """Starts and finds the runs of a deployed function. It may be shared between threads.

    Every failure of a call to AWS is raised as a `RunnerError`.

    Args:
        function: The function's name or ARN, with a version or an alias, as in "orders:live".
            Only `start` needs the version or the alias.
        lambda_client: A boto3 Lambda client. By default one is made at the first call, with
            boto3's usual profile and Region.

    Raises:
        TypeError: `function` is not a string, or `lambda_client` is not a boto3 client.
        RunnerError: `function` does not have the form of a function's name.
    """

    def __init__(self, function: str, lambda_client: Any = None) -> None:
        super().__init__(AwsFunction(function, lambda_client))
