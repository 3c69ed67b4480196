"""Items that an iterator changes after yielding them, and arguments that a function changes."""

import asyncio
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import durable_parallel as dp
from durable_local import cached, cached_imap, cached_map, explain
from durable_local._cache import snapshots
from support import ONE

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def streamed(fn, items, **options):
    return list(cached_imap(fn, items, **options))


on_both = pytest.mark.parametrize("pool", [ONE, dp.Threads(2)], ids=["cores", "threads"])
both_maps = pytest.mark.parametrize("run_map", [cached_map, streamed])


@dataclass(slots=True)
class Holder:
    numbers: object


def first_number(item):
    return int(item.numbers[0])


def refilled(numbers, values):
    holder = Holder(numbers)
    for value in values:
        numbers[0] = value
        yield holder


@on_both
@both_maps
@pytest.mark.parametrize(
    "make",
    [lambda: [0], dict, lambda: np.zeros(3), lambda: np.zeros(50_000), lambda: [0] * 5000],
    ids=["list", "dict", "array", "large array", "large list"],
)
def test_a_reused_object_gives_the_answers_of_a_plain_loop(make, run_map, pool):
    values = [7, 7, 7, 7, *range(12)]
    assert run_map(first_number, refilled(make(), values), workers=pool) == values


def test_explain_sees_the_items_as_they_were_drawn():
    cached_map(first_number, [Holder([1]), Holder([2])], workers=ONE)
    assert explain(first_number, refilled([0], [1, 2]), workers=ONE).reused == 2


@on_both
@both_maps
@pytest.mark.parametrize("numbers", [np.zeros(50_000), [0] * 5000], ids=["array", "list"])
def test_a_late_change_to_a_large_shared_object_is_seen_although_it_is_undone(
    numbers, run_map, pool
):
    values = [1] * 30 + [2] + [1] * 5
    assert run_map(first_number, refilled(numbers, values), workers=pool) == values


@pytest.mark.parametrize("numbers", [np.zeros(50_000), dict.fromkeys(range(5000))])
def test_items_share_a_copy_of_a_large_object_until_it_changes(numbers):
    items = snapshots.draw_all(refilled(numbers, [1] * 100 + [2] * 100))
    assert len({id(holder.numbers) for holder in items}) == 3


def test_large_items_that_the_program_has_dropped_are_not_kept():
    taker = snapshots.Snapshots()
    references = []
    for _ in range(50):
        array = np.zeros(50_000)
        references.append(weakref.ref(array))
        taker.take(array)
    assert sum(reference() is not None for reference in references) <= 4


class Model:
    def __init__(self):
        self.seen = []

    @cached
    async def note(self, numbers):
        self.seen.append(1)
        numbers.append(1)
        return len(self.seen), len(numbers)

    @cached(workers=dp.Threads(1))
    async def note_on_thread(self, numbers):
        self.seen.append(1)
        numbers.append(1)
        return len(self.seen), len(numbers)


CALLS = {
    "awaited": lambda model, numbers: asyncio.run(model.note(numbers)),
    "on a thread": lambda model, numbers: asyncio.run(model.note_on_thread(numbers)),
    "map": lambda model, numbers: model.note.map([numbers])[0],
    "cached_map": lambda model, numbers: cached_map(model.note, [numbers])[0],
    "cached_imap": lambda model, numbers: streamed(model.note, [numbers])[0],
}


@pytest.mark.parametrize("way", CALLS)
def test_an_async_method_leaves_self_and_its_arguments_unchanged(way):
    model = Model()
    if way != "awaited":  # A lock cannot be sent to a process.
        model.lock = threading.Lock()
    numbers = []
    for _ in ("miss", "hit"):
        assert CALLS[way](model, numbers) == (1, 1)
        assert model.seen == []
        assert numbers == []
