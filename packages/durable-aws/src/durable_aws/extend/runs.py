"""The names for tools that show more of a run on AWS than `Client` does."""

from durable_aws._runs.callbacks import answer_callback, choose_callback
from durable_aws._runs.execution import AwsExecution
from durable_aws._runs.function import AwsFunction
from durable_aws._runs.history import fetch_events, is_part_of_map_steps
from durable_aws._runs.lambda_api import Denied, LambdaApi, NotFound
from durable_aws._runs.run import AwsRun

__all__ = [
    "AwsExecution",
    "AwsFunction",
    "AwsRun",
    "Denied",
    "LambdaApi",
    "NotFound",
    "answer_callback",
    "choose_callback",
    "fetch_events",
    "is_part_of_map_steps",
]
