"""The shop of docs/examples/shop, driven over HTTP while its `durable serve` is killed."""

import json
import random
import socket
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest
from click.testing import CliRunner

from durable_local._cli import main
from support import EXAMPLES, PATIENCE
from support.processes import started

pytestmark = pytest.mark.slow

SHOP = EXAMPLES / "shop"
ORDER_IDS = [f"order-{number}" for number in range(4)]
STEPS = ("reserve", "charge", "ship")
NEW_ORDER = {"total": "25.00", "address": "Old Street"}
TO_THE_TERMINAL = {"stdout": None, "stderr": None}  # A pipe that nobody reads would fill up.


@pytest.fixture
def web(tmp_path):
    """An HTTP client of the web application, which keeps its store in `tmp_path`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor = listener.fileno()
        command = ["-m", "uvicorn", "app:app", "--app-dir", SHOP, "--fd", descriptor]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = {"cwd": tmp_path, "pass_fds": [descriptor], "stdout": subprocess.DEVNULL}
        with (
            started(*command, **TO_THE_TERMINAL | options),
            httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
        ):
            listener.close()  # If the application fails to start, requests then fail at once.
            yield client


@contextmanager
def serving_orders(folder):
    """Run `durable serve`, and end it with SIGKILL."""
    command = ["-m", "durable_local", "serve", SHOP / "orders.py"]
    with started(*command, cwd=folder, **TO_THE_TERMINAL) as server:
        yield
        assert server.poll() is None, "the server has ended by itself"


def wait_until(is_done):
    give_up = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < give_up
        time.sleep(0.005)


def supplier_requests(folder):
    """What the steps have asked of the suppliers, one request for each time that a step ran."""
    file = folder / "requests.jsonl"
    if not file.exists():
        return []
    *whole_lines, _ = file.read_text().split("\n")
    return [json.loads(line) for line in whole_lines]


def count_runs(folder):
    return Counter((request["order"], request["action"]) for request in supplier_requests(folder))


def stored_steps(folder, order_id):
    store = folder / ".durable" / "runs.db"
    shown = CliRunner().invoke(main, ["show", order_id, "--json", "--store", str(store)])
    return [
        (order_id, operation["name"])
        for operation in json.loads(shown.stdout)["operations"]
        if operation["name"] in STEPS and operation["status"] == "SUCCEEDED"
    ]


@pytest.mark.slow
def test_requests_that_cannot_be_met_are_refused(web, tmp_path):
    assert web.get("/orders/a").status_code == 404
    assert web.put("/orders/a/address", json={"address": "New Road"}).status_code == 404
    assert web.post("/orders/a/approval").status_code == 404
    assert web.get("/orders/a").status_code == 404
    assert web.put("/orders/not a name", json=NEW_ORDER).status_code == 422

    assert web.put("/orders/a", json=NEW_ORDER).status_code == 202
    assert web.put("/orders/a", json=NEW_ORDER).status_code == 202
    assert web.put("/orders/a", json=NEW_ORDER | {"total": "1"}).status_code == 409
    assert web.post("/orders/a/approval").status_code == 409
    assert web.get("/orders/a").json() == {"id": "a", "status": "RUNNING", "state": None}
    assert supplier_requests(tmp_path) == []

    with serving_orders(tmp_path):
        wait_until(lambda: web.post("/orders/a/approval").status_code == 202)
        wait_until(lambda: web.get("/orders/a").json()["status"] != "RUNNING")
    assert count_runs(tmp_path) == {("a", step): 1 for step in STEPS}
    assert web.post("/orders/a/approval").status_code == 409
    assert web.put("/orders/a/address", json={"address": "New Road"}).status_code == 409


@pytest.mark.slow
def test_no_stored_step_runs_again_however_the_server_is_killed(web, tmp_path):
    chance = random.Random(7)
    unplaced = list(ORDER_IDS)
    unapproved = []
    runs_when_stored = {}

    def show(order_id):
        return web.get(f"/orders/{order_id}").json()

    def placed():
        return [order_id for order_id in ORDER_IDS if order_id not in unplaced]

    def place_an_order():
        order_id = unplaced.pop(0)
        web.put(f"/orders/{order_id}", json=NEW_ORDER).raise_for_status()
        web.put(f"/orders/{order_id}/address", json={"address": "Early Lane"}).raise_for_status()
        unapproved.append(order_id)

    def approve_those_that_wait():
        for order_id in list(unapproved):
            state = show(order_id)["state"]
            if state and state["stage"] == "awaiting approval":
                change = {"address": f"New Road, {order_id}"}
                web.put(f"/orders/{order_id}/address", json=change).raise_for_status()
                web.post(f"/orders/{order_id}/approval").raise_for_status()
                unapproved.remove(order_id)

    def have_all_ended():
        return not unplaced and all(show(order_id)["status"] != "RUNNING" for order_id in placed())

    def kill_a_server_at_work():
        before = [show(order_id) for order_id in placed()], supplier_requests(tmp_path)

        def has_made_progress():
            if supplier_requests(tmp_path) != before[1]:
                return True
            return [show(order_id) for order_id in placed()] != before[0] or have_all_ended()

        with serving_orders(tmp_path):
            wait_until(has_made_progress)
            time.sleep(chance.uniform(0, 0.06))

    # Each server is killed just after it has begun to work, and the last finishes what is left.
    for _ in range(7):
        if unplaced:
            place_an_order()
        approve_those_that_wait()
        kill_a_server_at_work()
        stored = [step for order_id in placed() for step in stored_steps(tmp_path, order_id)]
        runs = count_runs(tmp_path)
        for step in stored:
            runs_when_stored.setdefault(step, runs[step])
    with serving_orders(tmp_path):
        wait_until(lambda: approve_those_that_wait() or have_all_ended())

    runs = count_runs(tmp_path)
    assert runs_when_stored
    assert {step: runs[step] for step in runs_when_stored} == runs_when_stored
    assert set(runs) == {(order_id, step) for order_id in ORDER_IDS for step in STEPS}
    # A step that was killed before it was stored has run again, but under the same key.
    requests = supplier_requests(tmp_path)
    assert len({request["key"] for request in requests}) == len(runs)
    for order_id in ORDER_IDS:
        state = {"stage": "shipped", "address": f"New Road, {order_id}"}
        assert show(order_id) == {"id": order_id, "status": "SUCCEEDED", "state": state}
    for request in requests:
        if request["action"] == "ship":
            assert request["detail"] == f"New Road, {request['order']}"
