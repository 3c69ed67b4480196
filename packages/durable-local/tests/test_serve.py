"""`durable serve`, as a process, with a client beside it."""

import os
import queue
import signal
import subprocess
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from durable_local import Client
from durable_local._runs import client as client_module
from durable_local._service.store import Store
from support import PATIENCE
from support.processes import has_ended, python, started, write

STORE = ".durable/runs.db"
ORDERS = """
import os, re, subprocess, sys, time
from durable_core import Retry
from durable_runtime import durable

def effect(name):
    with open("effects", "a") as file:
        file.write(name + "\\n")
    return name

def hold(name):
    effect(name)
    print("holding", os.getpid(), file=sys.stderr, flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)

def hog():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("hogging", os.getpid(), child.pid, file=sys.stderr, flush=True)
    re.match("(a+)+b", "a" * 99)  # This never lets go of the GIL.

@durable
def handler(event, ctx):
    match event:
        case "hold":
            ctx.step(lambda: effect("before"), name="before")
            ctx.step(lambda: hold("held"), name="held")
            return ctx.step(lambda: effect("after"), name="after")
        case "hog":
            ctx.step(hog, name="hog")
        case "crash":
            ctx.step(lambda: effect("crash") and os._exit(3), name="crash")
        case "wait":
            began = ctx.step(time.time, name="began")
            ctx.wait(1, name="second")
            return ctx.step(time.time, name="ended") - began
        case "answer":
            callback = ctx.create_callback(name="approval")
            ctx.step(lambda: hold("held"), name="held")
            return callback.result()
        case "invoke":
            return ctx.invoke("double", 21, name="double")
        case "fail":
            raise ValueError("one\\ntwo\\x1b[2J")
        case "forget":
            ctx.start_invoke("billing", "bill", name="bill")
        case "forget and hang":
            ctx.start_invoke("billing", "bill", name="bill")
            ctx.step(hog, name="hog")
        case "forget a slow one":
            ctx.start_invoke("billing", "hold", name="bill")
        case "bill":
            amount = ctx.create_callback(name="amount").result()
            ctx.step(lambda: effect(amount), name="charge")
        case "chdir":
            ctx.step(lambda: os.chdir("elsewhere"), name="chdir", retry=Retry.never())
        case "cwd":
            return ctx.step(os.getcwd, name="cwd")
        case "large":
            return len(ctx.step(lambda: "x" * 400_000, name="large"))
        case _:
            return ctx.step(lambda: effect(str(event)), name="only")

def double(event, context):
    return 2 * event
"""
APPROVAL = """
import functools, os
from durable_runtime import durable

def pay(amount):
    return amount

@durable
def handler(event, ctx):
    {first}
    answer = ctx.create_callback(name="approval").result()
    return [paid, answer]
"""
LATE_IMPORT = """
import importlib
import durable_parallel as dp
from durable_core import Retry
from durable_runtime import durable

def price(item):
    return importlib.import_module("prices").PRICE

@durable
def handler(event, ctx):
    return {second}
"""


class Server:
    def __init__(self, process):
        self.process = process
        self.lines = []
        self._unread = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.lines.append(line.rstrip("\n"))
            self._unread.put(line)

    def expect(self, text):
        """Wait for the next line of the log that holds `text`, and return what follows that."""
        while True:
            try:
                line = self._unread.get(timeout=PATIENCE / 2)
            except queue.Empty:
                pytest.fail(f"{text!r} is not in the log: {self.lines}")
            if text in line:
                return line.partition(text)[2].strip()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join(PATIENCE)  # The log ends once the workers have gone too.


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "orders.py", ORDERS)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(*arguments, program=("-m", "durable_local", "serve", "--concurrency", 2)):
            process = stack.enter_context(started(*program, *arguments, stdout=subprocess.DEVNULL))
            server = Server(process)
            stack.callback(server.kill)
            return server

        yield start


@pytest.fixture
def client(in_folder):
    return Client("orders", store=STORE)


def effects():
    return Path("effects").read_text().split()


def with_options(**options):
    """Return the arguments for a server with options that the command does not offer."""
    options = {"concurrency": 1, "is_strict": False} | options
    program = f"""
import signal
from durable_local._cli.serving import WORKER_COMMAND, _log
from durable_local._server.supervisor import ServerOptions, Supervisor
options = ServerOptions({STORE!r}, dict(orders="orders.py"), **{options})
supervisor = Supervisor(options, WORKER_COMMAND, _log)
signal.signal(signal.SIGTERM, lambda *_: supervisor.request_stop())
supervisor.serve()
"""
    return "-c", program


def command(*arguments):
    return python("-m", "durable_local", *arguments)


def stored_entries(name):
    return Store(STORE).log_of(name).news()


@pytest.mark.slow
def test_runs_wait_in_real_time_invoke_by_name_and_are_logged(serve, client):
    server = serve("orders.py", "double=orders.py:double")
    waiting = client.start("wait", name="timer")
    assert client.start("invoke").wait(PATIENCE).result == 42
    assert client.start("large").wait(PATIENCE).result == 400_000
    assert waiting.wait(PATIENCE).result >= 0.999
    server.expect("timer succeeded")
    statuses = [line.split()[3] for line in server.lines if " timer " in line]
    assert statuses == ["running", "waiting", "running", "succeeded"]

    client.start("fail", name="bad")
    assert server.expect("bad failed:") == r"ValueError: one\ntwo\u001b[2J"
    assert python("-m", "durable_local", "retry", "bad").returncode == 0
    server.expect("bad running")
    supervisor = psutil.Process(server.process.pid)
    for process in (supervisor, *supervisor.children()):
        assert process.net_connections("inet") == []


def test_one_runs_working_directory_does_not_reach_the_next(serve, client):
    Path("elsewhere").mkdir()
    serve("orders.py", "--concurrency", 1)
    assert client.start("chdir").wait(PATIENCE).status == "SUCCEEDED"
    assert client.start("cwd").wait(PATIENCE).result == os.getcwd()


@pytest.mark.slow
def test_invoked_function_runs_to_its_end_after_its_caller_and_a_restart(serve, client):
    run = client.start("forget", name="hasty")
    first = serve("orders.py", "billing=orders.py")
    assert "still running: billing" in first.expect("hasty succeeded")
    first.kill()
    assert run.status == "SUCCEEDED"
    assert Store(STORE).due_runs(["orders"], int(1000 * time.time()), 1) == []
    assert "Kept hasty" in command("prune").stderr

    run.callback("amount").succeed("5")
    assert serve("orders.py", "billing=orders.py").expect("hasty succeeded") == ""
    assert effects() == ["5"]
    assert Store(STORE).find("hasty").due is None


@pytest.mark.slow
def test_invoked_function_outlives_a_stop_of_its_hung_caller(serve, client):
    run = client.start("forget and hang", name="hung")
    server = serve("orders.py", "billing=orders.py")
    server.expect("hogging")
    assert "still running: billing" in command("stop", "hung").stderr
    server.expect("hung stopped: ")
    run.callback("amount").succeed("5")
    assert "still running" not in server.expect("hung stopped: ")
    assert effects() == ["5"]


@pytest.mark.slow
def test_function_that_outlives_its_caller_survives_a_crash_and_can_be_stopped(serve, client):
    run = client.start("forget a slow one", name="hasty")
    server = serve("orders.py", "billing=orders.py")
    os.kill(int(server.expect("holding")), signal.SIGKILL)
    worker = server.expect("holding")
    assert "Stopped what hasty had invoked: billing" in command("stop", "hasty").stderr
    server.expect("hasty succeeded")
    assert has_ended(worker)
    assert run.status == "SUCCEEDED"
    assert effects() == ["before", "held", "held"]


@pytest.mark.slow
def test_edited_step_of_a_function_that_outlives_its_caller_blocks_the_run(serve, client):
    source = APPROVAL.format(first="paid = ctx.step(functools.partial(pay, 5))")
    write(Path("billing.py"), source)
    run = client.start("forget", name="hasty")
    old = serve("orders.py", "billing.py")
    old.expect("hasty succeeded")
    old.kill()
    run.callback("approval").succeed("yes")
    write(Path("billing.py"), source.replace("pay, 5", "pay, 600"))
    assert "(in billing)" in serve("orders.py", "billing.py").expect("hasty blocked:")
    assert Store(STORE).find("hasty").blocked


@pytest.mark.slow
def test_blocked_run_times_out(serve, client, monkeypatch):
    write(Path("orders.py"), "def handler(event, context): pass")
    server = serve("orders.py")
    server.expect("Serving")
    monkeypatch.setattr(client_module, "DEFAULT_EXECUTION_TIMEOUT", timedelta(seconds=2))
    run = client.start(name="order")
    server.expect("order blocked:")
    assert run.wait(PATIENCE).status == "TIMED_OUT"
    assert Store(STORE).find("order").blocked is None


def test_served_run_is_never_told_to_resume(client):
    client.start(name="order")
    assert "while durable serve serves orders" in command("resume", "order").stderr
    advice = command("retry", "order").stderr
    assert "durable stop order" in advice
    assert "resume" not in advice.lower()


@pytest.mark.slow
def test_no_worker_starts_with_an_edited_file(serve, client):
    server = serve("orders.py", "--concurrency", 3)
    client.start("hold")
    server.expect("holding")
    assert client.start("spare").wait(PATIENCE).result == "spare"
    write(Path("orders.py"), ORDERS.replace("effect(str(event))", "'new'"))
    for worker in psutil.Process(server.process.pid).children()[1:]:
        worker.kill()
    assert "orders.py has been edited" in server.expect("No further worker can be started.")
    later = client.start("old")
    Path("go").touch()
    assert later.wait(PATIENCE).result == "old"


def test_server_that_has_lost_every_worker_loads_the_edited_file(serve, client):
    server = serve("orders.py", "--concurrency", 1)
    server.expect("Serving")
    write(Path("orders.py"), ORDERS.replace("effect(str(event))", "'new'"))
    psutil.Process(server.process.pid).children()[0].kill()
    assert client.start("old").wait(PATIENCE).result == "new"


@pytest.mark.slow
@pytest.mark.parametrize(
    "second",
    [
        "ctx.step(lambda: price(0), name='second', retry=Retry.never())",
        "dp.map_steps(ctx, price, [0], name='second', workers=dp.Processes(1)).results()[0]",
    ],
    ids=["import", "process"],
)
def test_run_that_would_load_an_edited_file_waits_for_a_restart(serve, client, second):
    write(Path("prices.py"), "PRICE = 1")
    write(Path("orders.py"), LATE_IMPORT.format(second=second))
    old = serve("orders.py", "--concurrency", 1)
    old.expect("Serving")
    write(Path("prices.py"), "PRICE = 22")
    run = client.start(name="order")
    assert "prices.py has been edited" in old.expect("order blocked:")
    old.kill()
    serve("orders.py", "--concurrency", 1)
    assert run.wait(PATIENCE).result == 22


@pytest.mark.slow
def test_run_counts_as_running_once_its_retry_is_accepted(serve, client):
    first = serve("orders.py")
    run = client.start("chdir", name="order")
    assert run.wait(PATIENCE).status == "FAILED"
    first.expect("order failed")
    first.kill()

    Path("elsewhere").mkdir()
    assert python("-m", "durable_local", "retry", "order").returncode == 0
    assert run.status == "RUNNING"
    serve("orders.py")
    assert run.wait(PATIENCE).status == "SUCCEEDED"


@pytest.mark.slow
def test_blocked_run_goes_on_when_its_advice_is_followed(serve, client):
    source = APPROVAL.format(first="paid = ctx.step(functools.partial(pay, 5))")
    write(Path("orders.py"), source)
    run = client.start(name="order")
    old = serve("orders.py")
    old.expect("order waiting")
    old.kill()
    run.callback("approval").succeed("yes")

    write(Path("orders.py"), source.replace("pay, 5", "pay, 600"))
    assert "stop the run and retry with --keep" in serve("orders.py").expect("order blocked:")
    run.stop()
    assert command("retry", "order").returncode == 0
    assert run.wait(PATIENCE).status == "STOPPED"
    assert "A server refused to retry it" in command("show", "order").stderr
    assert python("-m", "durable_local", "retry", "order", "--keep").returncode == 0
    assert run.wait(PATIENCE).result == [5, "yes"]


def test_invoking_a_function_that_is_not_served_says_how_to_serve_it(serve, client):
    client.start("invoke", name="order")
    assert "the same durable serve command" in serve("orders.py").expect("order failed:")


@pytest.mark.slow
def test_killed_server_loses_nothing_and_another_takes_over(serve, client):
    run = client.start("hold")
    first = serve("orders.py")
    worker = first.expect("holding")
    second = serve("orders.py")
    second.expect("Serving")
    others = [client.start(number) for number in range(20)]
    assert [other.wait(PATIENCE).result for other in others] == [str(n) for n in range(20)]
    assert sorted(effects()) == sorted(["before", "held", *map(str, range(20))])

    first.kill()
    assert has_ended(worker)
    second.expect("holding")
    Path("go").touch()
    assert run.wait(PATIENCE).result == "after"
    assert effects().count("before") == 1


@pytest.mark.slow
def test_hung_run_stops_no_other_and_its_processes_die_with_the_server(serve, client):
    client.start("hog")
    server = serve("orders.py")
    worker, child = server.expect("hogging").split()
    assert client.start("other").wait(PATIENCE).result == "other"
    server.kill()
    assert has_ended(worker)
    assert has_ended(child)


@pytest.mark.slow
def test_stopping_a_hung_run_frees_its_worker(serve, client):
    run = client.start("hog", name="hung")
    server = serve("orders.py", "--concurrency", 1)
    worker, _ = server.expect("hogging").split()
    run.stop()
    server.expect("hung stopped")
    assert has_ended(worker)


@pytest.mark.slow
def test_sigterm_stores_the_running_step_and_starts_no_other(serve, client):
    run = client.start("hold")
    server = serve("orders.py")
    worker = server.expect("holding")
    server.process.terminate()
    psutil.Process(int(worker)).send_signal(signal.SIGTERM)  # systemd signals every process.
    server.expect("Stopping")
    late = client.start("late")
    Path("go").touch()
    assert server.process.wait(PATIENCE) == 0
    assert effects() == ["before", "held"]

    serve("orders.py")
    run.wait(PATIENCE)
    late.wait(PATIENCE)
    assert sorted(effects()) == ["after", "before", "held", "late"]


def test_step_that_outlasts_the_grace_period_is_cut_short(serve, client):
    run = client.start("hold", name="slow")
    server = serve(program=with_options(grace_seconds=0.1))
    worker = server.expect("holding")
    server.process.terminate()
    server.expect("slow interrupted")
    assert server.process.wait(PATIENCE) == 0
    assert has_ended(worker)
    assert run.status == "RUNNING"


@pytest.mark.slow
def test_strict_server_ends_an_invocation_that_outlasts_its_timeout(serve, client):
    client.start("hog", name="hung")
    server = serve(program=with_options(is_strict=True, invocation_timeout=0.5))
    assert "timed out after 0.5 seconds" in server.expect("hung interrupted:")


@pytest.mark.slow
def test_run_that_always_kills_its_worker_fails_and_stops_no_other(serve, client):
    crashing = client.start("crash")
    other = client.start("other")
    serve("orders.py")
    assert other.wait(PATIENCE).result == "other"
    assert crashing.wait(PATIENCE).status == "FAILED"
    assert crashing.error.error_type == "Runtime.ExitError"
    assert effects().count("crash") == 5


def test_answer_that_arrives_during_a_step_is_not_missed(serve, client):
    run = client.start("answer")
    serve("orders.py").expect("holding")
    run.callback("approval").succeed("yes")
    Path("go").touch()
    assert run.wait(PATIENCE).result == "yes"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("paid = ctx.step(lambda: 5, name='pay')", "paid = ctx.step(int, name='bill')", "bill"),
        ("paid = ctx.step(lambda: 5, name='pay')", "paid = misspelt", "never reaches"),
        (
            "paid = ctx.step(functools.partial(pay, 5))",
            "paid = ctx.step(functools.partial(pay, 6))",
            "other steps",
        ),
    ],
    ids=["renamed", "broken", "unnamed"],
)
def test_run_is_blocked_until_a_server_has_matching_code(serve, client, before, after, reason):
    write(Path("orders.py"), APPROVAL.format(first=before))
    run = client.start(name="order")
    old = serve("orders.py", "--concurrency", 1)
    old.expect("order waiting")
    old.process.send_signal(signal.SIGSTOP)
    run.callback("approval").succeed("yes")
    entries = stored_entries("order")

    write(Path("orders.py"), APPROVAL.format(first=after))
    new = serve("orders.py", "--concurrency", 1)
    assert reason in new.expect("order blocked:")
    assert reason in Store(STORE).find("order").blocked
    assert stored_entries("order") == entries

    old.process.send_signal(signal.SIGCONT)
    assert run.wait(PATIENCE).result == [5, "yes"]
    assert Store(STORE).find("order").blocked is None
    assert sum("order blocked" in line for line in new.lines) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [("\n1 / 0", "line 2: ZeroDivisionError"), ("import os; os._exit(7)", "status 7")],
)
def test_file_that_fails_to_load_is_reported_at_the_start(source, message):
    write(Path("broken.py"), source)
    done = python("-m", "durable_local", "serve", "orders.py", "broken.py")
    assert done.returncode == 2
    assert "broken.py" in done.stderr
    assert message in done.stderr


def test_two_functions_of_one_name_are_refused():
    done = python("-m", "durable_local", "serve", "orders.py", "orders.py:double")
    assert done.returncode == 2
    assert "Two functions are named 'orders'" in done.stderr
