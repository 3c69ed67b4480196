"""A plain Lambda handler that starts one durable execution for each message of an SQS queue."""

import logging
from collections.abc import Callable
from typing import Any

from durable_aws._runs.function import AwsFunction
from durable_aws._runs.lambda_api import NameTaken
from durable_core.extend.clients import prepare_start


def dispatcher(function: str, lambda_client: Any = None) -> Callable[[Any, Any], dict[str, Any]]:
    """Return a Lambda handler that starts a run of `function` for each record from an SQS queue.

    A run's input is the record, and its name is the message's id, so a message that is delivered
    again starts nothing new. The handler logs the records that it could not start, and returns
    them as `batchItemFailures`. The queue's mapping must have `ReportBatchItemFailures`, or Lambda
    deletes those messages too. The handler raises `ValueError` for an event that is not from SQS.

    Args:
        function: The durable function, with its alias or version, as in "etl:live".
        lambda_client: A boto3 client for Lambda. By default one is made at the first call.

    Returns:
        The handler, which takes Lambda's `(event, context)`.

    Raises:
        TypeError: `function` is not a string, or `lambda_client` is not a boto3 client.
        RunnerError: `function` does not have the form of a function's name.
    """
    target = AwsFunction(function, lambda_client)

    def handler(event: Any, context: Any) -> dict[str, Any]:
        records = _sqs_records(event)
        unstarted = []
        for position, record in enumerate(records):
            if _try_to_start(target, record):
                continue
            if record["eventSourceARN"].endswith(".fifo"):
                # No later message may start before this one, so they all go back to the queue.
                unstarted.extend(records[position:])
                break
            unstarted.append(record)
        failures = [{"itemIdentifier": record["messageId"]} for record in unstarted]
        return {"batchItemFailures": failures}

    return handler


def _try_to_start(target: AwsFunction, record: dict[str, Any]) -> bool:
    """Start a record's run, and return whether that run now exists."""
    try:
        name, payload = prepare_start(record, record["messageId"])
        target.invoke(name, payload)
    except NameTaken:
        # A message that is delivered again has another receipt handle, and so is another input.
        return True
    except Exception:
        logger = logging.getLogger("durable")
        logger.exception("Could not start a run for the message %r.", record["messageId"])
        return False
    return True


def _sqs_records(event: Any) -> list[dict[str, Any]]:
    """Return an event's records, or raise `ValueError` unless they are all from SQS."""
    records = event.get("Records") if isinstance(event, dict) else None
    if not isinstance(records, list) or not all(map(_is_sqs_record, records)):
        raise ValueError(
            "A dispatcher takes events from an SQS queue, whose Records each have a messageId and "
            "an eventSourceARN. Send other events to a queue, and let that invoke the dispatcher."
        )
    return records


def _is_sqs_record(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    return all(isinstance(record.get(key), str) for key in ("messageId", "eventSourceARN"))
