"""A worker follows what the parent has changed in the user's modules, or the map is refused."""

import itertools
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest

import durable_parallel as dp
from support import ONE, error_of, mapped
from support.processes import output_of, write

SETTINGS = "RATE = 1\nUNUSED = 1\n"
JOB = """
    import functools, os, threading
    import numpy
    import SETTINGS_MODULE as settings

    RATE, TABLE, WEIGHTS, MISSING = 1, {"rate": 1}, numpy.ones(3), object()
    OPTIONS, MIXED = {"rate": 1}, {"rate": 1, "lock": threading.Lock()}
    client, loads = None, []

    class Model:
        rate = 1

        def __call__(self, _=None):
            return self.rate * helper()

    class App:
        def __init__(self):
            self.rate, self.lock = 1, threading.Lock()

    APP = App()

    def helper():
        return RATE

    def scaled(options):
        return lambda fn: functools.wraps(fn)(lambda n: fn(n) * options["rate"])

    @scaled(OPTIONS)
    def decorated(_):
        return 1

    @functools.cache
    def cached():
        return helper

    def lazily():
        from SETTINGS_MODULE import RATE
        return RATE

    def total(_, table=TABLE, marker=MISSING):
        assert marker is MISSING
        found = [helper(), settings.RATE, lazily(), table["rate"], int(WEIGHTS[0]), Model()()]
        return [*found, MIXED["rate"], APP.rate, decorated(0), cached()()]

    def connect(_):
        global client
        if client is None:
            client = threading.Lock()
            loads.append(os.getpid())
        return loads.count(os.getpid())
"""
_numbers = itertools.count()


@pytest.fixture
def job(new_module):
    settings = new_module(f"settings_{next(_numbers)}", SETTINGS)
    return new_module(f"job_{next(_numbers)}", JOB.replace("SETTINGS_MODULE", settings.__name__))


@pytest.mark.slow
def test_every_kind_of_change_is_followed_and_so_is_its_undoing(job):
    changes = [
        mock.patch.object(job, "RATE", 2),
        mock.patch.object(job.settings, "RATE", 3),
        mock.patch.dict(job.TABLE, rate=4),
        mock.patch.object(job, "WEIGHTS", np.full(3, 5)),
        mock.patch.object(job.Model, "rate", 6),
        mock.patch.dict(job.MIXED, rate=7),
        mock.patch.object(job.APP, "rate", 8),
        mock.patch.dict(job.OPTIONS, rate=9),
        mock.patch.object(job, "helper", lambda: 10),  # noqa: PT008 (a mock cannot travel)
        mock.patch.object(job.Model, "__call__", lambda self: 11),  # noqa: PT008
    ]
    before = job.total(0)
    for change in changes:
        with change:
            assert mapped(job.total) == [job.total(0)] != [before]
        assert mapped(job.total) == [before]


def test_what_an_item_or_a_lambda_reaches_is_followed_too(job):
    job.RATE, job.settings.RATE = 2, 3
    settings = job.settings
    assert mapped(lambda _: settings.RATE) == [3]
    assert mapped(lambda each: each(), [int, job.Model(), job.helper]) == [0, 2, 2]
    assert mapped(partial(job.total, marker=job.MISSING)) == [job.total(0)]
    assert mapped(lambda name: getattr(settings, name), ["rate".upper()]) == [3]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("helper", mock.MagicMock),
        ("helper", lambda: mock.create_autospec(lambda: 1)),
        ("helper", lambda: threading.Lock().locked),
        ("APP", mock.Mock),
        ("RATE", lambda: (n for n in [1])),
    ],
)
def test_a_replacement_that_cannot_travel_is_refused_by_name(job, name, make):
    setattr(job, name, make())
    error = error_of(lambda ctx: dp.map_steps(ctx, job.total, [0], workers=ONE))
    assert f"{job.__name__}.{name} has been replaced" in error.message


def test_a_client_or_a_cache_is_the_workers_own_and_lasts(job):
    job.settings.UNUSED = mock.Mock()
    assert mapped(job.connect) == mapped(job.connect) == [1]
    job.client = threading.Lock()
    assert mapped(job.connect) == [1]


def divide(_):
    try:
        return str(np.float64(1) / 0)
    except FloatingPointError:
        return "raised"


def test_numpys_handling_of_errors_is_followed(workers):
    for mode, expected in [("raise", "raised"), ("ignore", "inf")]:
        with np.errstate(divide=mode):
            assert mapped(divide, workers=workers) == [expected]
    with np.errstate(divide="raise"):
        mapped(divide, workers=workers)
    with pytest.warns(RuntimeWarning):
        assert mapped(divide, workers=workers) == ["inf"]


@pytest.mark.slow
def test_no_two_items_draw_the_same_numbers(tmp_path):
    draws = """
        import random as module, numpy, scipy.stats
        from random import random, uniform
        from numpy.random import rand
        OWN, OLD, NEW = module.Random(1), numpy.random.RandomState(1), numpy.random.default_rng(1)
        bound, normal = module.Random(2).random, scipy.stats.norm()

        def draw(_):
            found = random(), uniform(0, 1), rand(), OWN.random(), OLD.rand(), NEW.random()
            return [*found, bound(), float(normal.rvs())]
    """
    write(tmp_path / "draws.py", draws)
    rounds = """
        import draws
        for fn in (draw, draws.draw):
            rows = [row for _ in range(2) for row in mapped(fn, range(4), TWO)]
            print({len(set(column)) for column in zip(*rows)})
    """
    assert output_of(tmp_path, draws + rounds) == "{8}\n{8}"


def test_a_seed_gives_the_numbers_of_a_plain_loop():
    own, expected = np.random.default_rng(1), np.random.default_rng(1).random(2).tolist()
    assert mapped(lambda _: own.random(), range(2)) == expected
    seeds = [np.random.default_rng(1)] * 2
    assert mapped(lambda each: each.random(), seeds, dp.Processes(2)) == expected[:1] * 2


BESIDE_LOCKS = """
    import enum, functools, threading

    Tax = enum.Enum("Tax", "LOW HIGH ZERO", module=__name__)
    HOOKS = [threading.Lock(), "a", "b", "c"]
    RATES = {"lock": threading.Lock(), ("eu", "vat"): 1, Tax.LOW: 1, Tax.HIGH: 1, None: 1}
    FACTOR, OTHER = 1, 1

    def hooks(_):
        return [hook for hook in HOOKS if isinstance(hook, str)]

    def rates(_):
        return [RATES.get(key) for key in [("eu", "vat"), None, *Tax]]

    @functools.cache
    def factor(_=None):
        return FACTOR

    def read_factor(_):
        return factor()

    def bare_factor(_):
        return FACTOR

    def count_hits(_):
        factor()
        return [OTHER, factor.cache_info().hits]

    factor()
"""


@pytest.fixture
def locked(new_module):
    return new_module(f"locked_{next(_numbers)}", BESIDE_LOCKS)


def test_a_list_that_holds_a_lock_is_shortened_and_restored(locked):
    del locked.HOOKS[1:]
    assert mapped(locked.hooks) == [[]]
    locked.HOOKS += ["a", "b", "c"]
    assert mapped(locked.hooks) == [["a", "b", "c"]]


def test_a_list_whose_elements_would_move_is_refused(locked):
    locked.HOOKS += [threading.Lock(), "d"]
    error = error_of(lambda ctx: dp.map_steps(ctx, locked.hooks, [0], workers=ONE))
    assert "A global list has gained" in error.message


def test_a_dictionary_that_holds_a_lock_is_followed_under_any_key(locked):
    changes = {("eu", "vat"): 2, None: 3, locked.Tax.LOW: 4, locked.Tax.ZERO: 5}
    with mock.patch.dict(locked.RATES, changes):
        del locked.RATES[locked.Tax.HIGH]
        assert mapped(locked.rates) == [[2, 3, 4, None, 5]]
    assert mapped(locked.rates) == [[1, 1, 1, 1, None]]


@pytest.mark.parametrize("name", ["read_factor", "factor"])
def test_a_cache_is_emptied_when_a_variable_that_it_reads_changes(locked, name):
    for factor in (2, 3, 1):
        locked.FACTOR = factor
        locked.factor.cache_clear()
        assert mapped(locked.bare_factor) == [factor]
        assert mapped(getattr(locked, name)) == [factor]


def test_a_cache_survives_a_change_to_another_variable(locked):
    assert mapped(locked.count_hits) == [[1, 1]]
    locked.OTHER = 2
    assert mapped(locked.count_hits) == [[2, 2]]


def test_a_data_frame_does_not_get_in_the_way_of_subclasses(new_module):
    source = """
        import pandas
        FRAME = pandas.DataFrame({"a": [1, 2, 3]})
        class Plugin: pass
        class First(Plugin): pass
        def count(_):
            return len(globals()["FRAME"]) + len(FRAME) + len(Plugin.__subclasses__())
    """
    assert mapped(new_module(f"frames_{next(_numbers)}", source).count) == [7]
