"""A program that was written against a release keeps working: names may only be added."""

import json
from itertools import zip_longest

import pytest

import durable_parallel as dp
from durable_core import Poll, Retry
from support import ROOT
from support.surface import surface

RELEASES = sorted((ROOT / "tests" / "saved").glob("surface-*.json"))


def breaks(old, new):
    """How a call that suited the parameters `old` could fail with `new`, or change its meaning."""
    # One that was required may become optional, which no call that worked can notice.
    new = [
        then if then and then[2] is None and then[:2] == now[:2] else now
        for then, now in zip_longest(old[: len(new)], new)
    ]
    positional = [each for each in old if each[1] != "KEYWORD_ONLY"]
    if new[: len(positional)] != positional:
        yield f"its positions were {positional}"
    yield from (f"{each[0]} has changed or gone" for each in old if each not in new)
    for name, kind, default in new:
        if [name, kind, default] not in old and default is None and not kind.startswith("VAR"):
            yield f"{name} is new, and required"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_parameters_and_flags_stay(release):
    today = surface()
    for name, then in json.loads(release.read_bytes()).items():
        assert name in today
        now = today[name]
        assert now.get("value") == then.get("value"), name
        assert set(then.get("bases", ())) <= set(now.get("bases", ())), name
        if "parameters" in then:
            assert not list(breaks(then["parameters"], now["parameters"])), name


def test_defaults_that_are_objects_stay():
    """The surface records only their classes."""
    options = dp.map_steps.__kwdefaults__
    assert options["retry"] == Retry(6, 5, 60, 2.0, "full", Exception)
    assert options["completion"] == dp.Completion(None, 0, None, None)
    assert options["workers"] == dp.Threads(None)
    assert Poll(bool) == Poll(bool, delay=5, backoff=1.0, max_delay=300, max_attempts=60)
