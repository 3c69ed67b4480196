"""Which results are random samples, and what draws each item gets."""

import copy
import os
import random
import secrets
import tempfile
import uuid

import numpy as np
import polars as pl
import pytest

import durable_parallel as dp
from durable_local import cached_map
from durable_local._cache.call_state import samples_given

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREAD = dp.Threads(1)


@pytest.fixture(autouse=True)
def restored_generators():
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def start_another_program():
    samples_given.clear()


def seed_then_draw():
    random.seed(1)
    np.random.seed(1)
    return random.random() + np.random.rand()


def draw_then_seed():
    number = random.random()
    random.seed(1)
    return number


def name_a_file():
    with tempfile.TemporaryDirectory():
        return 1


SAMPLES = {
    "random": lambda: random.random(),
    "numpy.random": lambda: np.random.normal(),
    "Random": lambda: random.Random().random(),
    "default_rng": lambda: np.random.default_rng().random(),
    "RandomState": lambda: np.random.RandomState().rand(),
    "Polars": lambda: pl.Series(range(999)).sample(9).to_list(),
    "urandom": lambda: os.urandom(8),
    "secrets": lambda: secrets.token_hex(),
    "uuid4": lambda: uuid.uuid4(),
    "drawn before seeding": draw_then_seed,
}
NOT_SAMPLES = {
    "seeded first": seed_then_draw,
    "Random": lambda: random.Random(1).random(),
    "default_rng": lambda: np.random.default_rng(1).random(),
    "RandomState": lambda: np.random.RandomState(1).rand(),
    "a copy": lambda: copy.deepcopy(np.random.default_rng(1)).random(),
    "Polars": lambda: pl.Series(range(999)).shuffle(1).sample(9, seed=1).to_list(),
    "tempfile": name_a_file,
}


def sample(name):
    return SAMPLES[name]()


def not_sample(name):
    return NOT_SAMPLES[name]()


def draw(_):
    return random.random(), np.random.rand()


@pytest.mark.slow
def test_one_process_is_never_given_a_sample_twice(workers):
    first = cached_map(sample, SAMPLES, workers=workers)
    second = cached_map(sample, SAMPLES, workers=workers)
    assert [name for name, a, b in zip(SAMPLES, first, second, strict=True) if a == b] == []


@pytest.mark.slow
def test_an_item_that_seeds_its_generator_is_no_sample(workers):
    if isinstance(workers, dp.Threads):
        workers = dp.Threads(1)  # Two threads would seed the global generator under each other.
    start_another_program()
    results = cached_map(not_sample, NOT_SAMPLES, workers=workers)
    assert not samples_given
    assert results == [not_sample(name) for name in NOT_SAMPLES]


@pytest.mark.parametrize("seed_generator", [random.seed, np.random.seed])
@pytest.mark.slow
def test_a_seed_counts_as_data(seed_generator, workers):
    def program(seed):
        start_another_program()
        random.seed(5)
        np.random.seed(5)
        seed_generator(seed)
        return cached_map(draw, [1], workers=workers, inputs=[])

    first = program(0)
    assert program(0) == first
    assert program(1) != first


def test_a_later_program_that_sets_no_seed_reuses_a_sample(workers):
    def program():
        start_another_program()
        random.seed()
        return cached_map(sample, ["random"], workers=workers, inputs=[])

    assert program() == program()


def test_a_widened_map_repeats_no_draw(workers, capsys):
    def program(count):
        start_another_program()
        random.seed(0)
        held = {"numbers": np.random.default_rng(0)}
        return cached_map(
            lambda _: (random.random(), held["numbers"].random()),
            range(count),
            workers=workers,
            inputs=[],
        )

    narrow = program(2)
    wide = program(4)
    assert "reused 2 of 4" in capsys.readouterr().err
    assert wide[:2] == narrow
    assert len({number for pair in wide for number in pair}) == 8


def test_a_generator_inside_an_item_is_its_seed(workers):
    items = [np.random.default_rng(seed) for seed in range(2)]
    expected = [np.random.default_rng(seed).random() for seed in range(2)]
    assert cached_map(lambda numbers: numbers.random(), items, workers=workers) == expected


def test_a_spare_normal_draw_is_not_left_for_the_next_item():
    start_another_program()
    cached_map(sample, ["numpy.random"] * 2, workers=dp.Processes(1))
    assert len(+samples_given) == 2


def test_threads_leave_the_callers_seeded_generators_as_they_were():
    random.seed(3)
    np.random.seed(3)
    expected = draw(None)
    random.seed(3)
    np.random.seed(3)
    cached_map(draw, range(3), workers=THREAD)
    assert draw(None) == expected
