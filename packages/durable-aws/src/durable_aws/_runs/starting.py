"""Starts the run that a handler's `spawn` or `continue_as_new` asks for."""

from typing import Any

from durable_aws._boto import error_code, is_transient
from durable_aws._runs.function import AwsFunction, name_is_taken
from durable_aws._runs.lambda_api import NameTaken
from durable_core import RunExistsError, RunnerError, ServiceError
from durable_core.extend.clients import Succession, is_same_input
from durable_core.service import NewRun

# Lambda refuses an Invoke so, with a 4xx status, while a function is being created or updated.
_NOT_READY = "ResourceConflictException"
_LOOP_DETECTED = "RecursiveInvocationException"


def start_run(lambda_client: Any, arn: str, new_run: NewRun) -> None:
    """Start a run for the execution `arn`, unless an earlier call has. Raise `ServiceError`."""
    try:
        _start_once(AwsFunction(new_run.function, lambda_client), arn, new_run)
    except RunExistsError as error:
        raise ServiceError(str(error), retryable=False) from error
    except RunnerError as error:
        message = f"The run {new_run.name!r} of {new_run.function} was not started. {error}"
        cause = error.__cause__
        if not isinstance(cause, Exception):  # We have refused it ourselves.
            raise ServiceError(message, retryable=False) from error
        code = error_code(cause)
        if code == _LOOP_DETECTED:
            message += " Give the function RecursiveLoop: Allow."
        is_retryable = is_transient(cause) or code == _NOT_READY
        raise ServiceError(message, is_retryable) from cause


def _start_once(function: AwsFunction, arn: str, new_run: NewRun) -> None:
    """Start the run. If its name is taken, raise `RunExistsError` unless we started it earlier."""
    try:
        function.invoke(new_run.name, new_run.payload, new_run.tenant_id)
    except NameTaken as refusal:
        # Lambda may refuse even a faithful repeat, if the alias has moved since the first call.
        if new_run.is_name_unique:
            return
        _, first_payload = function.find_namesake(new_run.name)
        if new_run.is_successor:
            succession = Succession.read(first_payload, new_run.name)
            is_ours = succession is not None and succession.predecessor_arn == arn
        else:
            is_ours = is_same_input(first_payload, new_run.payload)
        if not is_ours:
            raise name_is_taken(new_run.name) from refusal
