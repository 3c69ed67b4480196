"""`durable cache list`, `durable cache rm` and `durable prune --cache`."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_map
from durable_local._cache.storing import Storer
from durable_local._cli.shared import read_size
from support.command_line import cli
from support.processes import TESTS

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BLOBS = Path(".durable/runs.db.cache/blobs")
MEGABYTE = 10**6


def large(n):
    return bytes([n]) * MEGABYTE


def slow(n):
    time.sleep(0.05)
    return n


class Other:
    @staticmethod
    def slow(n):
        return -n


def call(fn, items):
    return cached_map(fn, items, workers=dp.Threads(1), inputs=[])


def listed(*options):
    rows = json.loads(cli("cache", "list", "--json", *options).stdout)
    return {row["function"].rpartition(":")[2]: row for row in rows}


@pytest.mark.slow
def test_list_gives_each_functions_results_size_and_time():
    call(large, [1, 2])
    call(slow, [1, 2, 3])
    rows = listed()
    assert list(rows) == ["large", "slow"]
    assert rows["large"]["results"] == 2
    assert 2 * MEGABYTE < rows["large"]["bytes"] < 3 * MEGABYTE
    assert rows["slow"]["seconds_saved"] >= 0.15
    header, _, last = cli("cache", "list").stdout.splitlines()
    assert header.split() == ["FUNCTION", "RESULTS", "SIZE", "AGE", "TIME", "SAVED"]
    assert last.split()[:2] == [f"{__name__}:slow", "3"]


@pytest.mark.slow
def test_rm_frees_one_functions_results_and_blobs(capsys):
    call(large, [1, 2])
    call(slow, [1])
    assert "Removed 2 cached results." in cli("cache", "rm", "large").stderr
    assert list(BLOBS.iterdir()) == []
    capsys.readouterr()
    call(slow, [1])
    assert call(large, [1]) == [large(1)]
    said = capsys.readouterr().err
    assert "slow: reused 1 of 1" in said
    assert "large: reused 0 of 1 results: none is stored yet" in said


def test_rm_refuses_an_unknown_or_ambiguous_name():
    call(slow, [1])
    call(Other.slow, [1])
    assert "durable cache list" in cli("cache", "rm", "slo", code=2).stderr
    assert f"{__name__}:Other.slow or {__name__}:slow" in cli("cache", "rm", "slow", code=2).stderr
    cli("cache", "rm", f"{__name__}:slow")
    assert list(listed()) == ["Other.slow"]


def test_max_size_removes_the_least_recently_used(capsys):
    for n in (1, 2, 3, 1):
        call(large, [n])
    assert "Removed 0" in cli("prune", "--cache", "--max-size", "1 gb").stderr
    assert "Removed 1 cached result." in cli("prune", "--cache", "--max-size", "2.9MB").stderr
    assert sum(blob.stat().st_size for blob in BLOBS.iterdir()) <= 2.9 * MEGABYTE
    capsys.readouterr()
    call(large, [1, 3])
    assert "reused 2 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"),
    [("10GB", 10**10), ("10 gb", 10**10), ("500M", 5 * 10**8), ("1.5GiB", 3 * 2**29), ("0", 0)],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert read_size(text) == size


@pytest.mark.parametrize("size", ["", "-1GB", "big", "1,5GB", "10 XB", "nan", "1iB"])
def test_a_bad_size_removes_nothing(size):
    call(slow, [1])
    assert "is not a size" in cli("prune", "--cache", "--max-size", size, code=2).stderr
    assert list(listed()) == ["slow"]


def test_max_size_without_cache_is_refused():
    assert "Add --cache" in cli("prune", "--max-size", "1GB", code=2).stderr


def test_no_command_creates_a_store():
    assert "no cached results" in cli("cache", "list").stderr
    assert listed() == {}
    cli("cache", "rm", "slow", code=2)
    cli("prune", "--cache", "--max-size", "1GB")
    assert os.listdir() == []


def test_prune_keeps_a_blob_that_is_on_its_way_to_a_running_call(monkeypatch):
    finish = Storer.finish
    said = []

    def prune_first(*arguments):
        said.append(cli("prune", "--cache").stderr)
        return finish(*arguments)

    monkeypatch.setattr(Storer, "finish", prune_first)
    assert cached_map(large, [1], workers=dp.Processes(1)) == [large(1)]
    assert "a running call may need" in said[0]
    cli("prune", "--cache")
    assert list(BLOBS.iterdir()) == []


def test_an_earlier_releases_results_stay_until_they_are_pruned():
    shutil.copytree(TESTS / "saved" / "format-2-cache", ".durable")
    BLOBS.parent.chmod(0o700)
    count = listed()["(earlier release)"]["results"]
    call(slow, [1])
    cli("cache", "rm", "slow")
    assert listed()["(earlier release)"]["results"] == count
    call(slow, [1])
    cli("prune", "--cache", "--max-size", "1GB")
    assert len(listed()) == 2
    assert f"Removed {count + 1} " in cli("prune", "--cache", "--max-size", "0").stderr
    assert listed() == {}
