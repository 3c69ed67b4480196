"""Checks that a function gives on every kind of worker what it gives in a plain loop."""

import os
import textwrap

import pytest

from support.processes import output_of, write

_CHECK = """
from durable_local import cached_map

def check(fn, items):
    workers = dp.Dask(ADDRESS) if ADDRESS else ONE
    found = mapped(fn, items, workers)
    cached = cached_map(fn, items, workers=workers)
    expected = [fn(item) for item in items]
    assert found == expected, (found, expected)
    assert cached == expected, (cached, expected)
    print(found)
"""


@pytest.fixture(scope="module", params=["processes", "dask"])
def cluster_address(request):
    """The address of a Dask cluster, or None for worker processes."""
    if request.param == "processes":
        yield None
        return
    from support.cluster import local_cluster

    with local_cluster(1) as client:
        client.run(os.chdir, "/")  # So that it cannot import a test's modules.
        yield client.scheduler.address


@pytest.fixture
def checked(cluster_address, tmp_path):
    """Runs a script that calls `check(fn, items)`, beside some modules, and returns its lines."""

    def run(script, **modules):
        for name, source in modules.items():
            write(tmp_path / f"{name}.py", source)
        source = f"ADDRESS = {cluster_address!r}\n{_CHECK}\n{textwrap.dedent(script)}"
        return output_of(tmp_path, source).splitlines()

    return run
