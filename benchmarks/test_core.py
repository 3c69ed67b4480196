import json
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal

import pytest

from benchmarks.contenders.ours import build
from benchmarks.service import Service, invoke
from benchmarks.work import checksum
from durable_aws import LambdaClient
from durable_core._history.ids import operation_id
from durable_core.extend.hosts import DEFAULT_SERDE
from durable_runtime import durable


@dataclass
class Line:
    item: str
    price: Decimal


@pytest.fixture(scope="module")
def finished():
    """A service that holds 1,000 finished steps."""
    invoke(build("steps", 1000, 0, service := Service()), service.event())
    return service


def test_1000_ids(benchmark):
    ids = benchmark(lambda: [operation_id("", n) for n in range(1, 1001)])
    assert (ids[0][:8], len(set(ids))) == ("1ced8f5b", 1000)


@pytest.mark.parametrize(
    "value",
    [
        [{"item": str(n), "price": n / 2} for n in range(1000)],
        [Line(str(n), Decimal(n)) for n in range(1000)],
    ],
    ids=["json", "tagged"],
)
def test_serde_round_trip(benchmark, value):
    assert benchmark(lambda: DEFAULT_SERDE.loads(DEFAULT_SERDE.dumps(value))) == value


def test_parsing_an_event_of_1000_operations(benchmark, finished):
    text = json.dumps(finished.event())
    handler = durable(client=LambdaClient(finished))(lambda event, ctx: ctx.is_replaying)
    assert benchmark(lambda: invoke(handler, json.loads(text))) is True


def test_replay_of_1000_steps(benchmark, finished):
    calls = finished.calls
    assert benchmark(invoke, build("steps", 1000, 0, finished), finished.event()) == checksum(1000)
    assert finished.calls == calls


def test_500_live_steps(benchmark, fresh_run):
    assert benchmark(fresh_run, "steps", 500) == checksum(500)


@pytest.mark.parametrize("modules", ["sys", "durable_core, durable_runtime, durable_parallel"])
def test_starting_python_and_importing(benchmark, modules):
    code = f"import sys, {modules}; print('boto3' in sys.modules)"
    assert benchmark(subprocess.check_output, [sys.executable, "-c", code]) == b"False\n"
