"""`--aws` and `CloudRunner`, through real boto3 and against AWS's emulator."""

import json
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import boto3
import pytest
from botocore.stub import Stubber
from click.testing import CliRunner

import durable_parallel as dp
from durable_core import Retry
from durable_local import CloudRunner, LocalRunner, RunnerError
from durable_local._cli import main
from durable_runtime import durable
from support import ALL, NEVER, PATIENCE, throw
from support.emulator import MAIN, emulator_fixture

LIVE = f"{MAIN}:$LATEST"
STEERING = "\x1b[2J[red]"


@dp.remote
def ask(ctx, n):
    return n or ctx.wait_for_callback(int, name="inner")


def workflow(event, ctx):
    match event.get("do"):
        case "fail":
            ctx.step(lambda: throw(KeyError(STEERING)), name=STEERING, retry=NEVER)
        case "twins":
            return dp.map(ctx, ask, [0, 0], name="m").results()
        case "parts":
            workers = dp.Lambdas(2, inside=dp.Threads())
            return dp.map(ctx, ask, [1, 2, 0], name="m", workers=workers).results()
        case "chat":
            inbox = ctx.inbox("grüße")
            ctx.wait(event["pause"]) if "pause" in event else None
            return [inbox.receive() for _ in range(event["count"])]
        case "deadlines":
            late = Retry(2, 3600, 3600, jitter="none")
            branches = [lambda c: c.wait(3600), lambda c: c.step(lambda: 1 / 0, retry=late)]
            return dp.parallel(ctx, branches).results()
        case "sleep":
            return ctx.wait(1)
    ctx.step(int)
    options = {"completion": ALL, "max_concurrency": 1}
    dp.map_steps(ctx, (6).__floordiv__, [1, 0, 2], batch_size=2, retry=NEVER, **options)
    dp.map(ctx, lambda c, n: c.step(int), "ab", flat=True, name="flat", **options)
    dp.map(ctx, lambda c, n: n, "ab", item_name=str, name="é", **options)
    return ctx.wait_any([ctx.create_callback(name="approval")], timeout=50).result()


emulator = emulator_fixture(durable(workflow))


@pytest.fixture
def name():
    return uuid.uuid4().hex


def command(*arguments, code=0, aws=LIVE):
    done = CliRunner().invoke(main, [*arguments, *(["--aws", aws] if aws else [])])
    assert done.exit_code == code, (done.output, done.exception)
    return done


def timeless(tree):
    # Two runs may start in different seconds.
    tree = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME", tree)
    return [re.sub(r",? *[\d.]+ m?s\b", "", line).strip() for line in tree.splitlines()[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("is_local", [True, False], ids=["local", "cloud"])
def test_one_test_serves_both_runners(emulator, is_local):
    runner = LocalRunner(durable(workflow)) if is_local else CloudRunner(LIVE)
    run = runner.run({})
    assert (run.status, [each.path for each in run.callbacks]) == ("RUNNING", ["approval"])
    assert run.operation("map#2[2]").result == 3
    run.callback("approval").succeed("ja, größer")
    assert run.resume().result == "ja, größer"
    assert run.invocations == 2

    assert runner.run({"do": "sleep"}).status == "SUCCEEDED"
    assert runner.run({"do": "fail"}).error.caused_by(KeyError)
    (stopped := runner.run({})).stop()
    assert (stopped.status, stopped.callbacks) == ("STOPPED", [])
    with pytest.raises(RunnerError, match="already ended"):
        stopped.stop()

    spread = runner.run({"do": "parts"})
    spread.callback("inner").fail("No", "no")
    assert "m[2]" in spread.resume().error.message
    assert spread.operation("m[1]").result == 2
    assert "2/3 done, 1 failed, in 2 parts" in spread.tree()


def test_every_send_that_returns_is_received_once_and_in_its_senders_order(emulator):
    run = CloudRunner(LIVE).start({"do": "chat", "count": 9})

    def sender(name):
        for n in range(3):
            run.send("grüße", f"{name}{n}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sender, "abc"))
    received = run.resume().result
    assert sorted(received, key=lambda each: each[0]) == [a + n for a in "abc" for n in "012"]
    with pytest.raises(RunnerError, match="already ended"):
        run.send("grüße", "late")


@pytest.mark.slow
def test_a_send_whose_reply_is_lost_is_not_sent_again(emulator, monkeypatch, name):
    def lose_one_reply(request):
        if request.path.endswith("/succeed") and not lost:
            lost.append(request)
            emulator.front(request)
            return 500, {"message": "lost"}, {}

    lost = []
    run = CloudRunner(LIVE).start({"do": "chat", "count": 2, "pause": 2}, name)
    monkeypatch.setattr(emulator, "intercept", lose_one_reply)
    run.send("grüße", "once")
    command("send", name, "grüße", STEERING)
    assert (run.resume().result, len(lost)) == (["once", STEERING], 1)
    assert "\\u001b[2J[red]" in command("show", name).stdout


def test_a_send_to_an_inbox_that_never_opens_raises(emulator, monkeypatch):
    monkeypatch.setattr("durable_aws._runs.sending._SEND_SECONDS", 0)
    run = CloudRunner(LIVE).run({"do": "chat", "count": 1})
    assert (run.status, run.callbacks) == ("RUNNING", [])
    with pytest.raises(RunnerError, match="no inbox 'typo' is open"):
        run.send("typo", "hello")
    run.stop()


@pytest.mark.slow
def test_the_commands_start_show_answer_and_list(emulator, name, tmp_path):
    started = command("run", "--name", name, code=3).stderr
    (hint,) = re.findall(r"durable (callback .*)", started)
    assert hint == f"callback succeed {name} approval --result TEXT --aws '{LIVE}'"
    assert "map#2: ended with failures, 2/3 done, 1 failed" in started

    shown = command("show", name, "--timeline", str(tmp_path / "t.html"), aws=MAIN).stdout
    assert timeless(shown) == timeless(LocalRunner(durable(workflow)).run().tree())
    assert "waiting" in shown.splitlines()[0]
    assert "flat" in (tmp_path / "t.html").read_text()

    (saved := tmp_path / "h.json").write_text(command("history", name, "--json").stdout)
    assert timeless(command("show", str(saved), aws=None).stdout) == timeless(shown)
    assert "flat[1]/step#1" in command("history", name).stdout

    command("callback", "heartbeat", name, "approval")
    command("callback", "succeed", name, "approval", "--result", "yes")
    others = [command("run", "--detach").stdout.strip() for _ in range(4)]
    command("stop", others[0])
    listed = {each["name"]: each["state"] for each in json.loads(command("list", "--json").stdout)}
    assert listed.keys() >= {name, *others}
    assert listed[others[0]] == "stopped"


def test_show_says_when_waits_and_retry_delays_end(emulator, name):
    """The emulator's history omits a callback's timeout, so test_show.py covers that."""
    run = CloudRunner(LIVE).start({"do": "deadlines"}, name)
    give_up = time.monotonic() + PATIENCE
    while run.__durable__.state() != "waiting":
        assert time.monotonic() < give_up
    shown = CliRunner().invoke(main, ["show", name, "--aws", MAIN]).stdout
    run.stop()
    assert shown.count("waits until") == 2


def test_two_callbacks_with_one_name_are_refused_with_their_paths(emulator, name):
    command("run", "--name", name, "--input", '{"do": "twins"}', code=3)
    refusal = command("callback", "succeed", name, "inner", code=2).stderr
    assert "'m[0]/inner'" in refusal
    assert "'m[1]/inner'" in refusal
    command("callback", "succeed", name, "m[1]/inner")


def test_text_from_a_history_stays_text(emulator, name):
    outputs = [command("run", "--name", name, "--input", '{"do": "fail"}', code=1).output]
    outputs += [command(verb, name).output for verb in ("show", "history")]
    for output in outputs:
        assert "\x1b" not in output
        assert "[red]" in output


def refusing(status, code):
    return status, {"message": "Not\nnow."}, {"x-amzn-ErrorType": code}


def test_a_throttled_page_is_asked_for_again(emulator, name, monkeypatch):
    run = CloudRunner(LIVE).run({}, name)
    expected, pauses, refusals = run.history, [], iter([False, *[True] * 4])
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=pauses.append))

    def intercept(request):
        if run.arn[-8:] in request.path and next(refusals, False):
            return refusing(429, "TooManyRequestsException")

    monkeypatch.setattr(emulator, "intercept", intercept)
    assert run.history == expected
    assert len(pauses) == 4


def test_stop_ends_the_open_parts_too(emulator, name):
    run = CloudRunner(LIVE).run({"do": "parts"}, name)
    starts = [each.get("ChainedInvokeStartedDetails") for each in run.history]
    command("stop", name)
    client = boto3.client("lambda")
    parts = [{"DurableExecutionArn": each["DurableExecutionArn"]} for each in starts if each]
    statuses = [client.get_durable_execution(**each)["Status"] for each in parts]
    assert sorted(statuses) == ["STOPPED", "SUCCEEDED"]


def test_each_failure_is_one_clear_line(emulator, monkeypatch):
    def line(*arguments, **options):
        (only,) = command(*arguments, code=2, **options).stderr.splitlines()
        return only

    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    assert f"as in {MAIN}:live" in line("run", aws=MAIN)
    assert "no run named 'nobody'" in line("show", "nobody")
    assert "1 to 64 of" in line("run", "--name", "a b")
    assert "--store is for local runs" in line("list", "--store", "x")
    assert "Give either" in line("run", "job.py")
    with monkeypatch.context() as patch:
        patch.setattr(emulator, "intercept", lambda _: refusing(403, "AccessDeniedException"))
        assert "permission lambda:ListDurableExecutionsByFunction" in line("list")
    for variable, cause in [("AWS_ACCESS_KEY_ID", "credentials"), ("AWS_DEFAULT_REGION", "Region")]:
        monkeypatch.delenv(variable)
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
        assert cause in line("list")
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    assert "(nobody) could not be found" in line("list")


def test_resume_returns_from_a_paused_execution():
    client = boto3.client("lambda")
    events = [
        {"EventId": n, "EventType": kind, "EventTimestamp": 1, "Id": "id"}
        for n, kind in enumerate(["ExecutionStarted", "ExecutionPaused"], 1)
    ]
    with Stubber(client) as stubber:
        stubber.add_response("invoke", {"DurableExecutionArn": "arn"})
        for _ in range(2):
            stubber.add_response("get_durable_execution_history", {"Events": events})
        assert CloudRunner("f:1", client).run().status == "RUNNING"
