import threading
import time
import uuid

import boto3
import pytest
from botocore.stub import Stubber

import durable_parallel as dp
from durable_aws import S3Blobs
from durable_core import Offload, ServiceError
from support import PATIENCE, mapped, run, runner_for
from support.http_servers import serving
from support.s3 import s3_bucket


@pytest.fixture
def bucket():
    return uuid.uuid4().hex


@pytest.fixture
def s3(bucket, monkeypatch):
    with s3_bucket(bucket, monkeypatch) as client:
        yield client


def offloading(bucket):
    def body(ctx):
        options = {"workers": dp.Processes(2), "item_serde": Offload(S3Blobs(bucket, "jobs"))}
        batch = dp.map_steps(ctx, lambda letter: letter * 5_000_000, "ab", **options)
        ctx.wait(1)
        return [len(text) for text in batch.results()]

    return body


def keys(s3, bucket):
    return [each["Key"] for each in s3.list_objects_v2(Bucket=bucket)["Contents"]]


@pytest.mark.slow
def test_workers_keep_large_results_in_the_bucket(s3, bucket):
    finished = run(offloading(bucket))
    assert finished.result == [5_000_000] * 2
    assert keys(s3, bucket) == sorted(f"jobs/{op.payload[-64:]}" for op in finished.operations[1:3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "content", "reason"),
    [("delete_object", {}, "is missing from s3://"), ("put_object", {"Body": b"1"}, "altered")],
)
def test_a_damaged_blob_is_named(s3, bucket, method, content, reason):
    waiting = runner_for(offloading(bucket)).start()
    getattr(s3, method)(Bucket=bucket, Key=keys(s3, bucket)[0], **content)
    assert reason in waiting.resume().error.message


@pytest.mark.slow
def test_a_missing_bucket_is_not_retried(s3):
    finished = run(offloading("absent"))
    assert ("NoSuchBucket" in finished.error.message, finished.invocations) == (True, 1)


def test_an_outage_is_worth_another_invocation(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # botocore's back-off
    with serving(lambda request: (503, None, {})) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(ServiceError) as raised:
            S3Blobs("bucket").get("key")
    assert raised.value.retryable


@pytest.mark.parametrize(
    ("status", "code", "is_passing"),
    [
        (400, "KMS.ThrottlingException", True),
        (403, "SlowDown", True),
        (408, "", True),
        (403, "AccessDenied", False),
    ],
)
def test_throttling_and_timeouts_pass_whatever_their_status(status, code, is_passing):
    client = boto3.client("s3")
    with Stubber(client) as stubber, pytest.raises(ServiceError) as raised:  # noqa: PT012
        stubber.add_client_error("put_object", code, http_status_code=status)
        S3Blobs("bucket", client=client).put("key", b"")
    assert raised.value.retryable is is_passing


def test_32_threads_upload_without_running_out_of_connections(monkeypatch, caplog):
    together = threading.Barrier(32, timeout=PATIENCE)
    with serving(lambda request: (200, b"" * together.wait(), {})) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        mapped(lambda n: S3Blobs("bucket").put(str(n), b""), range(32), dp.Threads(32))
    assert "pool is full" not in caplog.text
