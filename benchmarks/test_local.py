import pytest

from benchmarks.contenders.ours import build
from benchmarks.work import checksum
from durable_local import LocalRunner
from durable_runtime import durable

STEPS = build("steps", 500, 0, None)


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "sqlite"])
def test_500_steps(benchmark, tmp_path, stored):
    runner = LocalRunner(STEPS, store=tmp_path / "runs.db" if stored else None)
    assert benchmark(lambda: runner.run().result) == checksum(500)


def test_opening_a_stored_run_of_500_steps(benchmark, tmp_path):
    runner = LocalRunner(STEPS, store=tmp_path / "runs.db")
    runner.run(name="job")
    operations = benchmark(lambda: runner.open(name="job").operations)
    assert sum(each.result for each in operations) == checksum(500)


def test_100_waits_of_a_day(benchmark):
    runner = LocalRunner(durable(lambda event, ctx: [ctx.wait(86400) for _ in range(100)]))
    assert benchmark(lambda: runner.run().invocations) == 101
