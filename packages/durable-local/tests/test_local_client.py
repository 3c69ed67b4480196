"""What only the local client does. tests/test_client.py has what it shares with that of AWS."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_core import RunEndedError, RunExistsError, RunNotFoundError
from durable_local import Client
from durable_local._service.store import Store
from support import runner_for
from support.command_line import cli
from support.sqlite_inspection import query

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
STORE = ".durable/runs.db"


def names(runs):
    return [run.name for run in runs]


def listed(*options):
    return [run["name"] for run in json.loads(cli("list", "--json", *options).stdout)]


def ask(ctx):
    return ctx.create_callback(name="approval").result()


def test_a_client_sees_only_its_own_functions_runs():
    Client("orders:live").start({}, "order")
    runner_for(ask, store=STORE).run({}, "job")
    mail = Client("mail")
    for name in ("order", "job"):
        with pytest.raises(RunNotFoundError):
            mail.get(name)
        with pytest.raises(RunExistsError, match="share their names"):
            mail.start({}, name)
    assert mail.list() == []
    assert names(Client("orders").list()) == ["order"]


def test_running_runs_are_listed_newest_first_whatever_they_are_doing():
    client = Client("orders")
    for name in "abcde":
        client.start({}, name)
    for name in "bd":
        runner_for(ask, store=STORE).run({}, name)
    client.get("e").stop()
    assert names(client.list("RUNNING", limit=3)) == ["d", "c", "b"]
    assert names(client.list("STOPPED", limit=10**30)) == ["e"]


def test_a_handle_never_stands_for_a_later_run_with_its_name():
    client = Client("orders")
    removed = client.start({}, "a")
    cli("rm", "a")
    later = client.start({}, "a")
    with pytest.raises(RunNotFoundError, match="removed"):
        removed.stop()
    assert later.status == "RUNNING"


def test_threads_that_share_a_client_start_each_name_once():
    client = Client("orders")
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: client.start({}, f"run-{n // 4}").send("a", "b", id="1"), range(40))
        )
    assert len(client.list()) == 10
    assert query(STORE, "SELECT count(*) FROM log") == [(20,)]


def test_an_answer_that_arrives_during_a_step_is_not_lost():
    in_step = threading.Event()
    answered = threading.Event()

    def body(ctx):
        callback = ctx.create_callback(name="approval")
        ctx.step(lambda: in_step.set() or answered.wait(30))
        return callback.result()

    run = Client("orders").start({}, "a")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runner_for(body, store=STORE).run, {}, "a")
        assert in_step.wait(30)
        run.callback("approval").succeed("yes")
        answered.set()
    assert run.result == "yes"


def test_the_list_command_filters_by_status_age_and_number():
    client = Client("orders")
    for name in ("old", "stopped", "new"):
        client.start({}, name)
    client.get("stopped").stop()
    query(STORE, "UPDATE runs SET started = started - 3 * 86400000 WHERE name = 'old'")
    assert listed("--status", "running") == ["old", "new"]
    assert listed("--since", "2d") == ["stopped", "new"]
    assert listed("--status", "STOPPED", "--limit", "1") == ["stopped"]
    assert listed("--limit", "2") == ["stopped", "new"]


def test_list_and_show_call_a_run_blocked_and_say_why():
    for name in ("stuck", "fine"):
        Client("orders").start({}, name)
    Store(STORE).set_blocked("stuck", "The step 'pay' is gone.")
    for command in (["list", "--status", "blocked"], ["show", "stuck"]):
        done = cli(*command)
        assert "blocked" in done.stdout
        assert "fine" not in done.stdout
        assert "The step 'pay' is gone." in done.stderr
    shown = json.loads(cli("show", "stuck", "--json").stdout)
    assert shown["state"] == "blocked"
    assert shown["blocked"] == "The step 'pay' is gone."


def test_a_sender_sees_what_others_have_done_since_its_last_message():
    def receive_three(ctx):
        inbox = ctx.inbox("notes")
        return [inbox.receive() for _ in range(3)]

    first = Client("orders").start({}, name="r")
    second = Client("orders").get("r")
    first.send("notes", "a", id="a")
    second.send("notes", "b", id="b")
    first.send("notes", "b again", id="b")
    first.send("notes", "c")
    assert runner_for(receive_three, store=STORE).run({}, "r").result == ["a", "b", "c"]
    with pytest.raises(RunEndedError):
        first.send("notes", "too late")


def test_a_new_run_of_the_same_name_does_not_inherit_message_ids():
    client = Client("orders")
    client.start({}, name="r").send("notes", "old", id="a")
    cli("rm", "r")
    client.start({}, name="r").send("notes", "new", id="a")
    runner = runner_for(lambda ctx: ctx.inbox("notes").receive(), store=STORE)
    assert runner.run({}, "r").result == "new"
