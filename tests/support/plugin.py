"""Settings and fixtures for every test. pyproject.toml loads this as a plugin."""

import gc
import importlib
import itertools
import os
import random
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

import durable_parallel as dp
from support import Flag, Tally
from support.command_line import HEADER
from support.processes import TESTS, write

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=3000
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for another process, or for one of the emulator's real timers."""
    return min(3 * os.cpu_count() // 2, 16)


def pytest_configure():
    confine_to_loopback()
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # or its idle threads spin, in each such program
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """In a new clone, workers that import in different orders share the work of compiling."""
    report = yield
    if isinstance(collector, pytest.Dir):
        random.Random(os.environ.get("PYTEST_XDIST_WORKER", "")).shuffle(report.result)
    return report


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "offline" in item.fixturenames:  # it installs into a new environment
            item.add_marker("slow")
    # The long tests come first, so that none is left for the end.
    items.sort(key=lambda item: (not item.path.is_relative_to(TESTS), item.path))
    items.sort(key=lambda item: item.path.name != "test_emulator.py")  # it waits for real timers


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the libraries that the tests have imported


def confine_to_loopback():
    """Whatever the machine's AWS settings are, a test can reach only 127.0.0.1."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
    )


@pytest.fixture(params=[dp.Threads, dp.Processes], ids=["threads", "processes"])
def workers(request):
    return request.param(2)


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "tally")


@pytest.fixture
def new_flag(tmp_path):
    numbers, held = itertools.count(), []

    def make():
        os.mkfifo(path := tmp_path / f"flag-{next(numbers)}")
        held.append(os.open(path, os.O_RDWR))  # a FIFO keeps its bytes only while it is open
        return Flag(path)

    yield make
    for descriptor in held:
        os.close(descriptor)


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job(tmp_path):
    return lambda source: write(tmp_path / "job.py", HEADER + source).name


@pytest.fixture
def new_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def make(name, source):
        write(tmp_path / f"{name}.py", source)
        names.append(name)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _hearing_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and some tests send that signal."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _line_for_every_cached_call(monkeypatch):
    """Many tests tell a hit from a miss by its line, which a loop of calls would leave out."""
    monkeypatch.setattr("durable_local._cache.messages.CALLS_ALWAYS_SHOWN", 10**9)
