"""Chains, spawned runs and cancelling in a store: the commands, a client and a server."""

import json
import subprocess
from pathlib import Path

import pytest

import durable_local
from durable_core import RunExistsError
from durable_local import Client, LocalRunner
from durable_local._service.store import Store
from durable_runtime import durable
from support import PATIENCE
from support.command_line import cli, suggested
from support.processes import started, write

STORE = ".durable/runs.db"
PLAN = """
from durable_runtime import durable

@durable(cancellable=True)
def handler(event, ctx):
    received = event.get("received", [])
    ctx.set_state(received)
    with ctx.compensating() as undo:
        undo.add(lambda: print("refunded"), name="refund")
        text = ctx.inbox("mail").receive()
        if text == "nap":
            ctx.step(lambda: print("napping", flush=True), name="announce")
            ctx.wait(600, name="nap")
    if text == "end":
        return [received, len(event.get("padding", ""))]
    if text == "spawn":
        ctx.spawn("invoice", len(received), run_name="invoice")
    if text == "forget":
        ctx.start_invoke("invoice", 7, name="forgotten")
    ctx.continue_as_new({**event, "received": [*received, text]})

@durable
def invoice(number, ctx):
    answer = ctx.create_callback(name="paid").result()
    ctx.step(lambda: open("paid", "w").write(answer), name="book")
    return [number, answer]
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "plan.py", PLAN)


def start_chain(*texts, event="{}"):
    """Start the run p1 with `durable run`, and have it renew once for each text."""
    invoice = "invoice=plan.py:invoice"
    cli("run", "plan.py", "--name", "p1", "--input", event, "--function", invoice, code=3)
    for text in texts:
        cli("send", "p1", "mail", text)
    return cli("resume", "p1", code=3)


def shown(name):
    return json.loads(cli("show", name, "--json").stdout)


def listed():
    return [run["name"] for run in json.loads(cli("list", "--json").stdout)]


@pytest.mark.slow
def test_the_commands_follow_a_chain():
    waiting = start_chain("a", "b")
    assert ["send", "p1", "mail", "TEXT"] in suggested(waiting.stderr)
    assert listed() == ["p1"]
    assert shown("p1")["custom_state"] == ["a", "b"]
    assert "execution: p1--2" in cli("show", "p1").stdout
    assert "p1--2" in cli("history", "p1").stderr

    first = shown("p1--0")
    assert first["continued_as"] == "p1--1"
    assert first["result"] is None
    assert durable_local.load("p1--1", "continue_as_new") == "p1--2"
    assert "started p1--2" in cli("show", "p1--1").stdout
    assert "earlier execution of the run 'p1'" in cli("stop", "p1--1", code=2).stderr
    for name in ("p1--1", "p1"):
        Path("saved.json").write_text(cli("history", name, "--json").stdout)
        cli("replay", "saved.json", "plan.py")

    cli("send", "p1", "mail", "end")
    invoice = "invoice=plan.py:invoice"
    done = cli("run", "plan.py", "--name", "p1", "--function", invoice)
    assert json.loads(done.stdout) == [["a", "b"], 0]
    cli("rm", "p1")
    cli("show", "p1--1", code=2)
    assert Store(STORE).query("SELECT count(*) FROM log") == [(0,)]


@pytest.mark.slow
def test_prune_drops_old_links_and_leaves_the_chain_its_large_input():
    Path("event.json").write_text(json.dumps({"padding": "x" * 1_200_000}))
    start_chain("a", "b", event="@event.json")
    assert "earlier" not in cli("prune", "--older-than", "1d").stderr
    blobs_before = [path for path in Path(f"{STORE}.blobs").rglob("*") if path.is_file()]

    assert "Removed 2 earlier executions" in cli("prune").stderr
    blobs = [path for path in Path(f"{STORE}.blobs").rglob("*") if path.is_file()]
    assert len(blobs) == 1 < len(blobs_before)
    cli("show", "p1--1", code=2)
    cli("send", "p1", "mail", "end")
    assert json.loads(cli("resume", "p1").stdout) == [["a", "b"], 1_200_000]
    assert "Removed 1 run." in cli("prune").stderr


@pytest.mark.slow
def test_a_job_drives_what_it_spawns_and_leaves_it_ready_to_resume():
    waiting = start_chain("a", "spawn")
    assert "The spawned run invoice has not ended" in waiting.stderr
    assert listed() == ["p1", "invoice"]

    cli("rm", "p1")
    cli("callback", "succeed", "invoice", "paid", "--result", "yes")
    assert json.loads(cli("resume", "invoice").stdout) == [1, "yes"]


@pytest.mark.slow
def test_a_script_sits_out_the_waits_of_a_spawned_run_beside_its_own():
    effects = []

    @durable
    def handler(event, ctx):
        if event == "parent":
            ctx.spawn("handler", "child")
        ctx.step(lambda: effects.append(f"{event} began"), name="began")
        ctx.wait(1)
        ctx.step(lambda: effects.append(f"{event} ended"), name="ended")

    durable_local.run(handler, "parent")

    assert effects[:2] == ["parent began", "child began"]
    assert sorted(effects[2:]) == ["child ended", "parent ended"]


@pytest.mark.slow
def test_cancel_wakes_a_job_that_waits_in_place():
    start_chain("a")
    cli("send", "p1", "mail", "nap")
    with started("-m", "durable_local", "resume", "p1") as job:
        while "napping" not in job.stderr.readline():
            assert job.poll() is None
        assert "Asked p1 to cancel." in cli("cancel", "p1").stderr
        assert job.wait(PATIENCE) == 1
        output = job.stderr.read()
    assert output.index("is winding up") < output.index("refunded")

    tree = cli("show", "p1").stdout
    assert "asked to cancel" in tree
    assert tree.index("Cancelled was raised here") < tree.index("refund")
    assert "never takes that back" in cli("retry", "p1", code=2).stderr


def test_show_tells_of_a_request_and_never_offers_its_callback():
    start_chain()
    assert "callback" not in cli("show", "p1").stderr
    cli("cancel", "p1")

    assert shown("p1")["asked_to_cancel"] is True
    assert suggested(cli("show", "p1").stderr) == [["resume", "p1"]]


@pytest.fixture
def server():
    arguments = "serve", "plan.py", "invoice=plan.py:invoice", "--concurrency", 1
    with started("-m", "durable_local", *arguments, stdout=subprocess.DEVNULL) as process:

        def expect(text):
            while text not in process.stderr.readline():
                assert process.poll() is None

        yield expect
        process.kill()


def test_a_server_drives_successors_and_spawned_runs(server):
    client = Client("plan", store=STORE)
    run = client.start(name="p1")
    for text in ("a", "spawn", "b"):
        run.send("mail", text, id=text)
    server("invoice waiting")
    invoice = Client("invoice", store=STORE).get("invoice")
    invoice.callback("paid").succeed("yes")
    assert invoice.wait(PATIENCE).result == [1, "yes"]

    run.send("mail", "a", id="a")
    assert run.status == "RUNNING"
    assert run.state == ["a", "spawn", "b"]
    assert [each.name for each in client.list()] == ["p1"]
    assert client.start(name="p1").name == "p1"
    assert client.get("p1--1").name == "p1"
    with pytest.raises(RunExistsError):
        client.start(name="p1--1")
    run.send("mail", "end")
    assert run.wait(PATIENCE).result == [["a", "spawn", "b"], 0]

    other = client.start(name="p2")
    other.send("mail", "nap")
    server("p2 waiting")
    other.cancel()
    assert other.wait(PATIENCE).error.error_type == "Cancelled"


def test_a_function_that_an_earlier_execution_invoked_runs_to_its_end(server):
    run = Client("plan", store=STORE).start(name="p1")
    run.send("mail", "forget")
    server("p1--0 succeeded")
    assert listed() == ["p1"]

    cli("callback", "succeed", "p1--0", "paid", "--result", "late")
    server("p1--0 succeeded")
    assert Path("paid").read_text() == "late"
    cli("rm", "p1")
    assert Store(STORE).runs() == []


class Killed(KeyboardInterrupt):
    pass


@pytest.mark.slow
def test_a_kill_at_any_transaction_loses_nothing(monkeypatch):
    executions = set()

    @durable(cancellable=True)
    def handler(received, ctx):
        executions.add(ctx.execution_arn)
        if received is None:
            return None
        received = [*received, ctx.inbox("mail").receive()]
        if len(received) == 2:
            return received
        ctx.spawn("handler", None)
        ctx.continue_as_new(received)

    atomically = Store.atomically
    remaining = None

    def die_before_commit(store, action):
        def act():
            nonlocal remaining
            action()
            if remaining is not None:
                remaining -= 1
                if remaining < 0:
                    raise Killed

        atomically(store, act)

    monkeypatch.setattr(Store, "atomically", die_before_commit)
    for number in range(1000):
        executions.clear()
        remaining = None
        run = LocalRunner(handler, store=f"{number}.db").open([], name="p1")
        run.send("mail", "a")
        run.send("mail", "b")
        remaining = number
        try:
            run.resume()
        except Killed:
            remaining = None
        else:
            break
        again = LocalRunner(handler, store=f"{number}.db").run([], name="p1")
        assert again.result == ["a", "b"], number
        assert len(executions) == 3, number
        assert [row.state for row in Store(f"{number}.db").runs()] == ["SUCCEEDED"] * 2
    assert number > 20
