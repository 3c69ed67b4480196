"""`spawn`, `continue_as_new`, `wait_until` and `cancel`, with real boto3 and AWS's emulator."""

import asyncio
import json
import threading
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import boto3
import pytest
from botocore.config import Config
from click.testing import CliRunner

import durable_aws
import durable_parallel as dp
from durable_core import DirectoryBlobs, InvokeError, RunEndedError, RunnerError, RunNotFoundError
from durable_core.extend.clients import CLOSING_ID, SUCCESSOR_ID
from durable_local import CloudRunner
from durable_local._cli import main
from durable_local._cloud.runner import open_deployment
from durable_runtime import durable
from support import PATIENCE
from support.emulator import MAIN, emulating
from support.http_servers import serving
from support.lambda_front import NAME_HEADER, LambdaFront, refusal

LIVE = f"{MAIN}:live"
HOUR = 3600

# The functions run in this process, so a test can see what their steps do.
effects = defaultdict(list)


def note(key, effect):
    effects[key].append(effect)


def wait_with_undo(ctx, key):
    with ctx.compensating() as undo:
        undo.add(partial(note, key, "undone"))
        ctx.step(partial(note, key, "waiting"))
        ctx.wait(HOUR)


@dp.remote
def wait_in_part(ctx, key):
    wait_with_undo(ctx, key)


def workflow(event, ctx):
    if "state" in event:
        ctx.set_state(event["state"])
    if "spawn" in event:
        spawned = ctx.spawn(event.get("function", LIVE), event["spawn"], run_name=event.get("as"))
        event = {"return": spawned} | event
    if "note" in event:
        ctx.step(partial(note, event["note"], "ran"))
    if "receive" in event:
        inbox = ctx.inbox("chat")
        for _ in range(event["receive"]):
            ctx.step(partial(note, event["key"], inbox.receive()))
    if "approve" in event:
        ctx.wait_for_callback(str, name="approval")
    if "until" in event:
        ctx.wait_until(datetime.fromisoformat(event["until"]))
    if "wait" in event:
        wait_with_undo(ctx, event["wait"])
    if "parts" in event:
        workers = dp.Lambdas(2, inside=dp.Threads())
        dp.map(ctx, wait_in_part, [event["parts"]] * 2, workers=workers)
    if "recurse" in event:
        return ctx.recurse(event["recurse"])
    if "invoke" in event:
        try:
            return ctx.invoke(f"{MAIN}:$LATEST", event["invoke"])
        except InvokeError as error:
            return error.error_type
    if "next" in event:
        ctx.continue_as_new(event["next"], function=event.get("function"))
    return event.get("return")


async def async_workflow(key, ctx):
    async def book():
        async with ctx.compensating() as undo:
            undo.add(partial(note, key, "task undone"))
            await ctx.step(partial(note, key, "waiting"))
            await asyncio.sleep(HOUR)

    async with ctx.compensating() as undo:
        undo.add(partial(note, key, "handler undone"))
        await asyncio.gather(book(), ctx.wait(HOUR))


def chain(*events):
    """Return the input of a run whose executions get these inputs, one after another."""
    first, *later = events
    if not later:
        return first
    return first | {"next": chain(*later)}


def deployed(name, **options):
    handler = durable(**options)(workflow)

    def invoke(event, context):
        context.invoked_function_arn = f"arn:aws:lambda:us-east-1:123456789012:function:{name}:live"
        return handler(event, context)

    return invoke


class Aws(LambdaFront):
    """Lets a test come between the SDK and the service."""

    def __init__(self, emulator):
        super().__init__(emulator)
        self.intercept = lambda request, forward: forward()

    def serve(self, request):
        return self.intercept(request, partial(self.respond, request))

    def status_of(self, name):
        description = self.lambda_client.get_durable_execution(DurableExecutionArn=self.arns[name])
        return description["Status"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    functions = dict.fromkeys([MAIN, "plain", "async"])
    with pytest.MonkeyPatch.context() as patch, emulating(functions, patch) as emulator:
        front = Aws(emulator)
        with serving(front.serve) as url:
            patch.setenv("AWS_ENDPOINT_URL", url)
            front.lambda_client = boto3.client("lambda")
            # With one attempt, each failure reaches the SDK.
            own = boto3.client("lambda", config=Config(retries={"total_max_attempts": 1}))
            functions[MAIN] = deployed(MAIN, cancellable=True, client=durable_aws.LambdaClient(own))
            blobs = DirectoryBlobs(tmp_path_factory.mktemp("blobs"))
            functions["plain"] = deployed("plain", blobs=blobs)
            functions["async"] = durable(cancellable=True)(async_workflow)
            yield front


@pytest.fixture
def aws(service, monkeypatch):
    monkeypatch.setattr(service, "intercept", service.intercept)
    monkeypatch.setattr("durable_aws._runs.run.AwsRun.max_poll_seconds", 0.05)
    monkeypatch.setattr("durable_aws._runs.execution._APPEAR_PAUSE", 0.02)
    monkeypatch.setattr("durable_aws._runs.sending._FIRST_PAUSE", 0.02)
    monkeypatch.setattr("durable_aws._runs.cancelling._FIRST_PAUSE", 0.02)
    return service


@pytest.fixture
def new_client(aws):
    return lambda function=LIVE: durable_aws.Client(function, aws.lambda_client)


@pytest.fixture
def client(new_client):
    return new_client()


@pytest.fixture
def name():
    return uuid.uuid4().hex


def eventually(look):
    give_up = time.monotonic() + PATIENCE
    while time.monotonic() < give_up:
        with suppress(LookupError):
            if found := look():
                return found
        time.sleep(0.02)
    pytest.fail("It did not happen.")


def command(*arguments, code=0):
    done = CliRunner().invoke(main, [*arguments, "--aws", LIVE])
    assert done.exit_code == code, (done.output, done.exception)
    return done


def stage_of(request):
    """Return the stage of a handover that a request belongs to, or None."""
    if request.headers.get(NAME_HEADER, "").endswith("--1"):
        return "invoking"
    if not request.path.endswith("/checkpoint"):
        return None
    updates = {(update["Id"], update["Action"]) for update in request.json.get("Updates", ())}
    stages = {
        (CLOSING_ID, "START"): "closing",
        (SUCCESSOR_ID, "START"): "deciding",
        (SUCCESSOR_ID, "SUCCEED"): "started",
    }
    return next((stage for update, stage in stages.items() if update in updates), None)


at_each_stage = pytest.mark.parametrize("stage", ["closing", "deciding", "invoking", "started"])


@contextmanager
def handover_held(aws, name, stage, until):
    """Hold a run's first handover before `stage`, until AWS serves a path that has `until`.

    Yields the event that is set once it is held.
    """
    is_held = threading.Event()
    is_released = threading.Event()

    def intercept(request, forward):
        if stage_of(request) == stage and aws.name_in(request).startswith(name):
            is_held.set()
            assert is_released.wait(PATIENCE)
        releases = is_held.is_set() and until in request.path
        reply = forward()
        if releases:
            is_released.set()
        return reply

    aws.intercept = intercept
    try:
        yield is_held
    finally:
        is_released.set()


def assert_cancelled(run):
    assert run.wait(PATIENCE).status == "FAILED"
    assert run.error.error_type == "Cancelled"


# Starting other runs


@pytest.mark.slow
def test_a_spawned_run_outlives_its_parent(client):
    parent = client.start({"spawn": {"approve": True, "return": 7}}).wait(PATIENCE)
    spawned = client.get(parent.result)
    eventually(lambda: spawned.callback("approval")).succeed()
    assert spawned.wait(PATIENCE).result == 7


def test_a_spawn_fails_if_its_name_has_another_input(client, name):
    client.start({"return": 1}, name)
    assert client.start({"spawn": {"return": 1}, "as": name}).wait(PATIENCE).result == name
    refused = client.start({"spawn": {"return": 2}, "as": name}).wait(PATIENCE)
    assert "RunExistsError" in str(refused.error)


@pytest.mark.parametrize("operation", ["spawn", "next"])
def test_a_missing_function_fails_the_run(client, operation):
    run = client.start({operation: {}, "function": "missing:live"}).wait(PATIENCE)
    assert run.status == "FAILED"
    assert "of missing:live was not started" in run.error.message


def test_wait_until_waits_only_for_a_time_to_come(client):
    soon = datetime.now(UTC) + timedelta(seconds=1)
    waiting = client.start({"until": soon.isoformat()})
    late = client.start({"until": (soon - timedelta(days=1)).isoformat()})
    assert late.wait(PATIENCE).status == "SUCCEEDED"
    assert waiting.wait(PATIENCE).status == "SUCCEEDED"
    assert datetime.now(UTC) >= soon


def test_an_invoke_of_a_function_that_continues_raises(client):
    assert client.start({"invoke": chain({}, {})}).wait(PATIENCE).result == "ContinuedAsNew"


@pytest.mark.slow
def test_a_failure_at_any_call_starts_one_successor_and_one_spawned_run(aws, client):
    """The emulator waits five seconds before it invokes again, so all the cases run at once."""
    calls = defaultdict(int)
    faults = {}

    def intercept(request, forward):
        started = request.headers.get(NAME_HEADER)
        if started is None and not request.path.endswith("/checkpoint"):
            return forward()
        if started is None:
            name = aws.name_in(request)
        elif started.endswith("--1"):
            name = started.removesuffix("--1")
        else:
            name = request.json.get("note", "").removesuffix("-spawned")
        calls[name] += 1
        call, fault = faults.get(name, (None, None))
        if calls[name] != call:
            return forward()
        del faults[name]
        if fault != "failure":
            forward()
        if fault == "lost reply and moved alias":
            aws.refuses_repeats.add(started)
        return refusal(500, "ServiceException")

    def start(name, names_its_spawn):
        first = {"spawn": {"note": f"{name}-spawned"}, "state": "kept", "receive": 0}
        if names_its_spawn:
            first["as"] = f"{name}-spawned"
        return client.start(chain(first, {"note": f"{name}-next", "return": 1}), name)

    aws.intercept = intercept
    call_count = calls[start(uuid.uuid4().hex, False).wait(PATIENCE).name]
    assert call_count >= 8

    runs = []
    for call in range(1, call_count + 1):
        for fault, names_its_spawn in [
            ("failure", False),
            ("lost reply", False),
            ("lost reply and moved alias", False),
            ("lost reply and moved alias", True),
        ]:
            name = uuid.uuid4().hex
            faults[name] = (call, fault)
            runs.append(start(name, names_its_spawn))

    for run in runs:
        assert run.wait(PATIENCE).result == 1, run.error
        assert run.state == "kept"
        assert aws.status_of(run.name) == "SUCCEEDED"
        eventually(partial(effects.get, f"{run.name}-spawned"))
    assert not faults
    for run in runs:
        assert effects[f"{run.name}-spawned"] == ["ran"]
        assert effects[f"{run.name}-next"] == ["ran"]


# Following a chain


def test_a_client_follows_a_chain_under_its_first_name(client, new_client, name):
    event = chain({"state": "early"}, {}, {"approve": True}, {"state": "late", "return": 7})
    run = client.start(event, name)
    approval = eventually(lambda: run.callback("approval"))
    for found in (run, new_client().get(name), new_client().start(event, name)):
        assert found.name == name
        assert found.status == "RUNNING"
        assert found.result is None
        assert found.state == "early"
    assert [listed.name for listed in client.list(status="RUNNING", limit=1)] == [name]
    assert name not in [listed.name for listed in client.list(status="SUCCEEDED", limit=3)]

    approval.succeed()
    assert run.wait(PATIENCE).result == 7
    assert run.state == "late"
    assert new_client().get(f"{name}--2").name == name
    assert [listed.name for listed in client.list(limit=5) if name in listed.name] == [name]
    with pytest.raises(RunEndedError, match="handed over"):
        approval.succeed()
    with pytest.raises(RunEndedError, match=f"'{name}' has already ended"):
        run.stop()


def test_a_successor_that_has_stored_nothing_has_the_inherited_state(aws, client, name):
    is_released = threading.Event()

    def hold_the_successor(request, forward):
        if request.path.endswith("/checkpoint") and aws.name_in(request) == f"{name}--1":
            assert is_released.wait(PATIENCE)
        return forward()

    aws.intercept = hold_the_successor
    run = client.start(chain({"state": "kept"}, {}), name)
    try:
        eventually(lambda: aws.status_of(name) == "SUCCEEDED")
        assert run.state == "kept"
        assert json.loads(command("show", name, "--json").stdout)["custom_state"] == "kept"
    finally:
        is_released.set()


def test_a_chain_is_followed_into_another_function_with_a_payload_in_a_blob(new_client):
    last = {"return": 7, "padding": "x" * 400_000}
    run = new_client("plain:live").start(chain({"function": LIVE}, last))
    assert run.wait(PATIENCE).result == 7


def test_a_run_that_is_only_named_like_a_successor_is_a_run_of_its_own(client, new_client, name):
    other = client.start({"approve": True}, f"{name}--2")
    with pytest.raises(RunNotFoundError):
        new_client().get(name)
    assert client.start(chain({}, {"return": 7}), name).wait(PATIENCE).result == 7
    assert new_client().get(name).result == 7
    assert [run.name for run in client.list(limit=2)] == [name, other.name]
    other.stop()


def test_a_run_fails_if_its_successors_name_is_taken(client, name):
    client.start({"return": "another run's"}, f"{name}--1")
    run = client.start(chain({}, {}), name).wait(PATIENCE)
    assert "RunExistsError" in str(run.error)


def test_a_chain_is_found_after_its_first_executions_are_deleted(aws, new_client, name):
    run = new_client().start(chain({"approve": True}, {}, {"receive": 1, "key": name}), name)
    old_handle = new_client().get(name)
    old_source = open_deployment(LIVE).find(name)
    eventually(lambda: run.callback("approval")).succeed()
    eventually(lambda: aws.status_of(f"{name}--1") == "SUCCEEDED")
    aws.deleted |= {name, f"{name}--1"}

    assert old_source.read().status == "RUNNING"
    assert old_handle.status == "RUNNING"
    found = new_client().get(name)
    assert found.name == name
    command("send", name, "chat", "hello")
    assert found.wait(PATIENCE).status == "SUCCEEDED"
    assert effects[name] == ["hello"]
    assert new_client().get(name).status == "SUCCEEDED"


@pytest.mark.slow
def test_the_commands_follow_a_chain(aws, name, tmp_path):
    event = chain({"state": "kept"}, {}, {"approve": True}, {"wait": name})
    command("run", "--name", name, "--input", json.dumps(event), code=3)
    shown = json.loads(command("show", name, "--json").stdout)
    assert shown["status"] == "RUNNING"
    assert shown["custom_state"] == "kept"
    assert [callback["name"] for callback in shown["callbacks"]] == ["approval"]
    earlier = json.loads(command("show", f"{name}--1", "--json").stdout)
    assert earlier["status"] == "SUCCEEDED"
    assert earlier["result"] is None
    assert earlier["continued_as"] == f"{name}--2"
    assert "__durable" not in command("show", f"{name}--1").output

    saved = tmp_path / "history.json"
    saved.write_text(command("history", name, "--json").stdout)
    handler = tmp_path / "handler.py"
    handler.write_text(
        "from durable_runtime import durable\n"
        "@durable(cancellable=True)\n"
        "def handler(event, ctx):\n"
        "    assert event['approve']\n"
        "    ctx.wait_for_callback(str, name='approval')\n"
    )
    replayed = CliRunner().invoke(main, ["replay", str(saved), str(handler)])
    assert replayed.exit_code == 0, replayed.output

    command("callback", "succeed", name, "approval")
    eventually(lambda: effects[name])
    command("stop", name)
    listed = json.loads(command("list", "--json").stdout)
    assert [(run["name"], run["state"]) for run in listed if name in run["name"]] == [
        (name, "stopped")
    ]


def test_a_cloud_runner_returns_the_last_result(aws):
    assert CloudRunner(LIVE).run(chain({}, {}, {"return": 7})).result == 7


# Racing a handover


@at_each_stage
def test_a_message_sent_during_a_handover_arrives_once_and_in_order(aws, client, name, stage):
    event = chain({"receive": 0, "approve": True}, {"receive": 3, "key": name})
    # Once the sender can see that the inbox is closed, it answers nothing, and only watches.
    until = "/succeed" if stage == "closing" else "/history"
    with handover_held(aws, name, stage, until) as is_held:
        run = client.start(event, name)
        run.send("chat", "before", id="1")
        eventually(lambda: run.callback("approval")).succeed()
        assert is_held.wait(PATIENCE)
        run.send("chat", "during", id="2")
    run.send("chat", "before, again", id="1")
    run.send("chat", "during, again", id="2")
    run.send("chat", "after")
    assert run.wait(PATIENCE).status == "SUCCEEDED"
    assert effects[name] == ["before", "during", "after"]


@pytest.mark.slow
def test_senders_that_race_every_handover_are_received_once_and_in_order(client, name):
    run = client.start(chain(*[{"receive": 1, "key": name}] * 6))

    def send_all(sender):
        for number in "012":
            for _ in range(2):
                run.send("chat", sender + number, id=sender + number)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send_all, "ab"))
    assert run.wait(PATIENCE).status == "SUCCEEDED"
    by_sender = sorted(effects[name], key=lambda text: text[0])
    assert by_sender == ["a0", "a1", "a2", "b0", "b1", "b2"]


@at_each_stage
def test_a_cancellation_during_a_handover_reaches_the_successor(aws, client, name, stage):
    with handover_held(aws, name, stage, until="/succeed") as is_held:
        run = client.start(chain({}, {"wait": name}), name)
        assert is_held.wait(PATIENCE)
        run.cancel()
    assert_cancelled(run)
    assert aws.status_of(f"{name}--1") == "FAILED"


@at_each_stage
def test_a_stop_during_a_handover_leaves_no_successor_running(aws, client, name, stage):
    with handover_held(aws, name, stage, until="/stop") as is_held:
        run = client.start(chain({}, {"wait": name}), name)
        assert is_held.wait(PATIENCE)
        run.stop()
    assert run.status == "STOPPED"
    if stage in ("invoking", "started"):
        assert aws.status_of(f"{name}--1") == "STOPPED"
    else:
        assert f"{name}--1" not in aws.arns


def test_a_successor_is_found_if_its_predecessor_was_cut_short(aws, client, name):
    """This is what a timeout does, or a stop from AWS's console."""
    with handover_held(aws, name, "started", until="/stop") as is_held:
        run = client.start(chain({}, {"approve": True}), name)
        assert is_held.wait(PATIENCE)
        aws.lambda_client.stop_durable_execution(DurableExecutionArn=aws.arns[name])
    assert run.status == "RUNNING"
    run.stop()
    assert aws.status_of(f"{name}--1") == "STOPPED"


# Cancelling


def test_a_run_can_be_cancelled_as_soon_as_it_is_started(client, name):
    run = client.start({"wait": name})
    run.cancel()
    assert_cancelled(run)
    with pytest.raises(RunEndedError, match="FAILED"):
        run.cancel()


def test_an_async_run_undoes_its_task_and_then_its_handler(new_client, name):
    run = new_client("async:live").start(name)
    eventually(lambda: effects[name])
    run.cancel()
    assert_cancelled(run)
    assert effects[name] == ["waiting", "task undone", "handler undone"]


def test_cancelling_twice_undoes_once(aws, client, name):
    is_released = threading.Event()

    def hold_the_run(request, forward):
        if request.path.endswith("/checkpoint") and aws.name_in(request) == name:
            assert is_released.wait(PATIENCE)
        return forward()

    run = client.start({"wait": name}, name)
    eventually(lambda: effects[name])
    with pytest.raises(LookupError):
        run.callback("cancel request")
    aws.intercept = hold_the_run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("durable_aws._runs.cancelling._SHORT_WATCH_SECONDS", 0)
        patch.setattr("durable_aws._runs.cancelling._LONG_WATCH_SECONDS", 0)
        run.cancel()
        run.cancel()
    is_released.set()
    assert_cancelled(run)
    assert effects[name] == ["waiting", "undone"]


@pytest.mark.slow
def test_the_cancel_command_reaches_the_last_execution(client, name):
    run = client.start(chain({}, {}, {"wait": name}), name)
    eventually(lambda: effects[name])
    command("cancel", name)
    assert_cancelled(run)
    assert effects[name] == ["waiting", "undone"]
    assert "already ended" in command("cancel", name, code=2).stderr


def test_a_run_that_is_not_cancellable_is_refused(new_client, name):
    run = new_client("plain:live").start({"wait": name})
    with pytest.raises(RunnerError, match="cancellable=True"):
        run.cancel()
    assert run.status == "RUNNING"
    run.stop()


@pytest.mark.slow
def test_a_cancellation_reaches_the_parts_of_a_recurse(aws, name):
    run = CloudRunner(LIVE).start({"recurse": {"recurse": {"parts": name}}})
    eventually(lambda: len(effects[name]) == 2)
    run.cancel()
    assert run.resume().error.error_type == "Cancelled"
    assert effects[name] == ["waiting", "waiting", "undone", "undone"]


def test_a_cancellation_reaches_a_recurse_that_starts_just_after_it(aws, client, name, monkeypatch):
    monkeypatch.setattr("durable_aws._runs.cancelling._SHORT_WATCH_SECONDS", 0)
    is_held = threading.Event()
    is_released = threading.Event()

    def start_after_the_client_has_looked(request, forward):
        if request.path.endswith("/checkpoint") and b"CHAINED_INVOKE" in request.data:
            is_held.set()
            assert is_released.wait(PATIENCE)
        reply = forward()
        if "/history" in request.path and b"CallbackSucceeded" in reply[1]:
            is_released.set()
        return reply

    aws.intercept = start_after_the_client_has_looked
    run = client.start({"recurse": {"wait": name}})
    assert is_held.wait(PATIENCE)
    run.cancel()
    assert_cancelled(run)


def test_a_cancellation_does_not_reach_an_invoked_function(client, name):
    run = client.start({"invoke": {"wait": name}})
    eventually(lambda: effects[name])
    run.cancel()
    assert_cancelled(run)
    assert effects[name] == ["waiting"]
