"""Results that used the network are reused only under `max_age`, or to finish a call."""

import functools
import os
import signal
import time
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from durable_local import cached_map
from durable_local._cache import validity, warm
from support import ONE
from support.http_servers import serving
from support.processes import python, script

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture
def server():
    """It notes each path that it is asked for, and fails for those in `broken`."""
    state = SimpleNamespace(asked=[], broken=set())

    def respond(request):
        state.asked.append(request.path)
        return 500 if request.path in state.broken else 200, len(state.asked), {}

    with serving(respond) as url:
        state.address = url.removeprefix("http://")
        yield state


@pytest.fixture
def skip_time(monkeypatch):
    """Move the clock by which the cache judges ages."""

    def skip(seconds):
        clock = SimpleNamespace(time=lambda: time.time() + seconds)
        monkeypatch.setattr(validity, "time", clock)
        monkeypatch.setattr(warm, "time", clock)

    return skip


def fetch(address, n):
    connection = HTTPConnection(address)
    connection.request("POST", f"/{n}", "{}")
    response = connection.getresponse()
    body = response.read()
    connection.close()
    if response.status != 200:
        raise ConnectionError(n)
    return int(body)


fetch_once = functools.cache(fetch)


@pytest.mark.slow
def test_replies_are_fetched_again_unless_max_age_allows_them(server, workers, capsys, skip_time):
    get = partial(fetch, server.address)
    cached_map(get, [1], workers=workers)
    assert capsys.readouterr().err.count("pass max_age") == 1
    assert cached_map(get, [1], workers=workers) == [2]
    assert cached_map(get, [1], workers=workers, max_age=600) == [2]
    skip_time(601)
    assert cached_map(get, [1], workers=workers, max_age=600) == [3]


@pytest.mark.slow
def test_a_call_that_raised_is_finished_once_and_only_within_an_hour(server, capsys, skip_time):
    def paths_asked_for():
        server.asked.clear()
        try:
            cached_map(partial(fetch, server.address), [1, 2], workers=ONE)
        except ConnectionError:
            server.broken.clear()
        return server.asked

    server.broken.add("/2")
    assert paths_asked_for() == ["/1", "/2"]
    assert paths_asked_for() == ["/2"]
    assert "by an unfinished call" in capsys.readouterr().err

    server.broken.add("/2")
    assert paths_asked_for() == ["/1", "/2"]
    skip_time(3601)
    assert paths_asked_for() == ["/1", "/2"]


KILLED = """
    import durable_local, http.client, signal, sys
    ADDRESS, CALLER = sys.argv[1], os.getpid()
    def fetch(n):
        connection = http.client.HTTPConnection(ADDRESS)
        connection.request("POST", f"/{n}", "{}")
        if connection.getresponse().read() == b"2":
            os.kill(CALLER, signal.SIGKILL)
            signal.pause()
    durable_local.cached_map(fetch, [1, 2], workers=ONE, ignore=["CALLER"])
"""


def test_a_call_that_was_killed_is_finished(server, tmp_path):
    file = script(tmp_path, KILLED)
    assert python(file, server.address).returncode == -signal.SIGKILL
    assert python(file, server.address).returncode == os.EX_OK
    assert server.asked == ["/1", "/2", "/2"]


def read_kept_reply(address, _):
    return fetch_once(address, 0)


def test_a_reply_that_a_warm_worker_has_kept_is_not_served_again(server):
    get = partial(read_kept_reply, server.address)
    assert cached_map(get, [1], workers=ONE) == [1]
    assert cached_map(get, [1], workers=ONE) == [2]


def test_max_age_runs_from_the_fetch_of_a_kept_reply(server, monkeypatch, skip_time):
    get = partial(read_kept_reply, server.address)
    assert cached_map(get, [1], workers=ONE, max_age=600) == [1]
    skip_time(400)
    monkeypatch.setattr("durable_local._cache.storing.time", validity.time)
    assert cached_map(get, [2], workers=ONE, max_age=600) == [1]
    skip_time(800)
    assert cached_map(get, [2], workers=ONE, max_age=600) == [2]
