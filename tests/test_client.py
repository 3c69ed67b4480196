"""One set of tests for both clients: on a store under `durable serve`, and on AWS's emulator."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import boto3
import pytest
from botocore.stub import Stubber

import durable_aws
import durable_local
from durable_core import (
    RunEndedError,
    RunExistsError,
    RunnerError,
    RunNotFoundError,
    SerializationError,
)
from support import PATIENCE, client_handler
from support.emulator import MAIN, emulating
from support.http_servers import serving
from support.lambda_front import LambdaFront
from support.processes import python, started

LIVE = f"{MAIN}:$LATEST"
CHAT = {"do": "chat"}


@pytest.fixture(scope="module")
def aws():
    with (
        pytest.MonkeyPatch.context() as patch,
        emulating({MAIN: client_handler.handler}, patch) as emulator,
    ):
        front = LambdaFront(emulator)
        with serving(front.respond) as url:
            patch.setenv("AWS_ENDPOINT_URL", url)
            front.lambda_client = boto3.client("lambda")
            yield front


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "runs.db"
    arguments = ["serve", f"{MAIN}={client_handler.__file__}", "--store", path, "--concurrency", 1]
    with started("-m", "durable_local", *arguments, stdout=None, stderr=None):
        yield path


@pytest.fixture(params=["local", "aws"])
def new_client(request):
    """Makes clients that share nothing but their runs, as those of two processes do."""
    if request.param == "local":
        path = request.getfixturevalue("store")
        return lambda: durable_local.Client(LIVE, store=path)
    lambda_client = request.getfixturevalue("aws").lambda_client
    return lambda: durable_aws.Client(LIVE, lambda_client)


@pytest.fixture
def client(new_client):
    return new_client()


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("durable_aws._runs.run.AwsRun.max_poll_seconds", 0.05)
    monkeypatch.setattr("durable_aws._runs.sending._FIRST_PAUSE", 0.02)


def echo(value):
    return {"do": "echo", "value": value}


def approval_of(run):
    """Return the run's callback, once it is open."""
    give_up = time.monotonic() + PATIENCE
    while time.monotonic() < give_up:
        with suppress(LookupError):
            return run.callback("approval")
        time.sleep(0.02)
    pytest.fail("The callback was not opened.")


def test_another_client_finds_a_run_and_its_result(client, new_client, name):
    assert client.start(echo({"größe": [1, None]}), name).name == name
    run = new_client().get(name)
    assert run.wait(PATIENCE) is run
    assert run.status == "SUCCEEDED"
    assert run.result == {"größe": [1, None]}
    assert run.error is None
    assert run.state is None


def test_a_failed_run_has_an_error_and_no_result(client):
    run = client.start({"do": "fail"}).wait(PATIENCE)
    assert run.status == "FAILED"
    assert run.error.caused_by(KeyError)
    assert run.result is None


def test_a_result_too_large_for_the_response_is_whole(client):
    size = 1_700_000
    run = client.start({"do": "large", "size": size}).wait(PATIENCE)
    is_whole = run.result == '"' * size
    assert is_whole


def test_a_result_from_a_blob_is_the_value_and_needs_no_access_to_the_blob(client, tmp_path):
    size = 400_000
    run = client.start({"do": "blob", "folder": str(tmp_path), "size": size}).wait(PATIENCE)
    (blob,) = [path for path in tmp_path.rglob("*") if path.stat().st_size >= size]
    blob.unlink()
    is_whole = run.result == "x" * size
    assert is_whole


def test_a_result_over_lambdas_limit_fails_the_run_with_the_remedy(client):
    run = client.start({"do": "large", "size": 3_300_000}).wait(PATIENCE)
    assert run.status == "FAILED"
    assert "Store the result elsewhere" in run.error.message


def test_get_never_creates_a_run(client, name):
    for unknown in (
        name,
        "",
        "a b",
        "' OR 1=1 --",
        "\ud800",
        "arn:aws:lambda:us-east-1:1:function:f",
    ):
        with pytest.raises(RunNotFoundError):
            client.get(unknown)
    assert name not in [run.name for run in client.list()]


def test_starting_again_returns_the_run_unless_the_input_differs(client, new_client, name):
    since = datetime.now(UTC) - timedelta(seconds=1)
    client.start({"do": "echo", "value": 1}, name)
    assert new_client().start({"do": "echo", "value": 1}, name).wait(PATIENCE).result == 1
    assert new_client().start({"value": 1, "do": "echo"}, name).result == 1
    for other in (2, True, "1"):
        with pytest.raises(RunExistsError, match=name):
            client.start(echo(other), name)
    assert [run.name for run in client.list(since=since)].count(name) == 1


def test_bad_arguments_are_refused_and_start_nothing(client, name):
    for bad_name in ("", "a b", "x" * 65, "é", "a\n"):
        with pytest.raises(RunnerError, match="1 to 64"):
            client.start(CHAT, bad_name)
    with pytest.raises(TypeError, match="must be text"):
        client.start(CHAT, 17)
    with pytest.raises(TypeError, match="must be text"):
        client.get(17)
    with pytest.raises(SerializationError):
        client.start(echo(object()), name)
    with pytest.raises(RunnerError, match="The input has"):
        client.start(echo("x" * 2_000_000), name)
    with pytest.raises(RunNotFoundError):
        client.get(name)
    with pytest.raises(ValueError, match="one of RUNNING"):
        client.list(status="done")
    with pytest.raises(ValueError, match="time zone"):
        client.list(since=datetime(2026, 1, 1))
    with pytest.raises(ValueError, match="at least 1"):
        client.list(limit=0)


def test_list_gives_the_newest_first_and_filters(client):
    succeeded = client.start(echo(1)).wait(PATIENCE)
    failed = client.start({"do": "fail"}).wait(PATIENCE)
    running = client.start({"do": "approve"})
    approval_of(running)

    def names(**filters):
        return [run.name for run in client.list(**filters)]

    assert names(limit=3) == [running.name, failed.name, succeeded.name]
    assert names(status="RUNNING", limit=1) == [running.name]
    assert names(status="FAILED", limit=1) == [failed.name]
    assert names(status="succeeded", since=timedelta(hours=1), limit=1) == [succeeded.name]
    assert names(since=datetime.now(UTC) + timedelta(hours=1)) == []


def test_a_waiting_run_shows_its_state_and_takes_one_answer(client):
    run = client.start({"do": "approve"})
    approval = approval_of(run)
    assert run.state == {"stage": "waiting"}
    assert run.status == "RUNNING"
    assert run.result is None
    with pytest.raises(TimeoutError, match=run.name):
        run.wait(0)
    with pytest.raises(LookupError, match="The open ones are: 'approval'"):
        run.callback("typo")

    approval.heartbeat()
    approval.succeed("ja, größer")
    with pytest.raises(RunEndedError):
        approval.succeed("again")
    assert run.wait(PATIENCE).result == "ja, größer"
    assert run.state == {"stage": "waiting"}


def test_a_callback_of_an_invoked_execution_can_be_failed(client):
    run = client.start({"do": "recurse and approve"})
    approval_of(run).fail("Declined", "too dear")
    assert "too dear" in run.wait(PATIENCE).error.message


def test_a_stopped_run_refuses_all_that_comes_later(client):
    run = client.start({"do": "approve"})
    approval = approval_of(run)
    run.stop()
    assert run.wait(PATIENCE).status == "STOPPED"
    with pytest.raises(RunEndedError):
        approval.succeed("yes")
    with pytest.raises(RunEndedError, match="STOPPED"):
        run.callback("approval")
    with pytest.raises(RunEndedError, match="STOPPED"):
        run.send("chat", "late")
    with pytest.raises(RunEndedError, match="STOPPED"):
        run.stop()


def test_a_second_message_with_the_same_id_is_dropped(client, new_client):
    run = client.start(CHAT)
    run.send("chat", "first", id="1")
    run.send("chat", "no id")
    run.send("chat", "no id")
    new_client().get(run.name).send("chat", "another text", id="1")
    run.send("chat", "bye", id="2")
    assert run.wait(PATIENCE).result == ["first", "no id", "no id"]

    run.send("chat", "bye", id="2")  # A sender that repeats itself learns that it has arrived.
    with pytest.raises(RunEndedError):
        run.send("chat", "bye", id="3")
    with pytest.raises(TypeError, match="id must be text"):
        run.send("chat", "bye", id=3)


def test_each_inbox_has_ids_of_its_own(client):
    run = client.start({"do": "two inboxes"})
    run.send("chat", "a", id="1")
    run.send("other", "b", id="1")
    assert run.wait(PATIENCE).result == ["a", "b"]


def test_ids_are_remembered_across_a_recurse(client):
    run = client.start({"do": "recurse"})
    for text in ("a", "b", "a", "b", "bye"):
        run.send("chat", text, id=text)
    assert run.wait(PATIENCE).result == ["a", ["b"]]


def test_threads_that_share_a_client_start_one_run_and_deliver_each_id_once(client, name):
    def start_and_send(thread):
        run = client.start(CHAT, name)
        for id in "ab":
            run.send("chat", f"{id} from {thread}", id=id)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start_and_send, range(3)))
    run = client.get(name)
    run.send("chat", "bye")
    assert [text[0] for text in run.wait(PATIENCE).result] == ["a", "b"]


def test_watching_a_run_on_aws_reads_no_history(aws, name):
    aws.paths.clear()
    durable_aws.Client(LIVE).start(echo(7), name)
    run = durable_aws.Client(MAIN, aws.lambda_client).get(name).wait(PATIENCE)
    assert run.status == "SUCCEEDED"
    assert run.result == 7
    assert run.error is None
    assert not any("/history" in path for path in aws.paths)
    assert run.state is None
    assert any("/history" in path for path in aws.paths)


def test_a_new_run_is_found_before_aws_lists_it_and_a_paused_one_is_running(aws):
    lambda_client = boto3.client("lambda")
    paused = {"DurableExecutionName": "o1", "FunctionArn": "f", "StartTimestamp": 1}
    paused |= {"DurableExecutionArn": "arn", "Status": "PAUSED"}
    with Stubber(lambda_client) as stubber:
        stubber.add_response("invoke", {"DurableExecutionArn": "arn"})
        stubber.add_client_error("get_durable_execution", "ResourceNotFoundException")
        stubber.add_response("get_durable_execution", paused)
        client = durable_aws.Client("orders:live", lambda_client)
        client.start({}, "o1")
        assert client.get("o1").status == "RUNNING"


def test_the_aws_client_needs_only_core_and_boto3(aws, name):
    program = f"""
import sys
for absent in ("durable_local", "durable_runtime", "durable_parallel", "click", "rich"):
    sys.modules[absent] = None
import durable_aws
print(durable_aws.Client({LIVE!r}).start({echo(7)!r}).wait({PATIENCE}).result)
"""
    done = python("-c", program)
    assert done.stdout == "7\n", done.stderr


def test_a_handler_does_not_import_the_client():
    program = "import sys, durable_aws, durable_runtime; print(*sys.modules)"
    modules = python("-c", program).stdout.split()
    assert "durable_aws" in modules
    assert "durable_core._client" not in modules


def test_the_runner_error_is_one_class_in_both_packages():
    assert durable_local.RunnerError is RunnerError
    for error in (RunEndedError, RunExistsError, RunNotFoundError):
        assert issubclass(error, RunnerError)
