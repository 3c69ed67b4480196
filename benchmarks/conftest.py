import pytest

from benchmarks.contenders.ours import build
from benchmarks.service import Service, invoke


@pytest.fixture
def fresh_run():
    """Runs a workflow from its start, on a service of its own."""

    def run(shape, count, seconds=0, latency=0):
        service = Service(latency)
        return invoke(build(shape, count, seconds, service), service.event())

    return run
