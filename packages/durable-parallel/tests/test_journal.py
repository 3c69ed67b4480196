"""The combining journal by itself, over a service that answers only when the test lets it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from durable_core import ServiceError
from durable_core.extend.operations import Abort, DirectJournal, Update
from durable_core.limits import CALL_BYTES, CALL_UPDATES
from durable_parallel._journal.combining import CombiningJournal
from durable_parallel._journal.gate import Abandoned, Gate
from support import PATIENCE


class HeldService:
    def __init__(self):
        self.calls, self.replies, self.tokens = SimpleQueue(), SimpleQueue(), []

    def checkpoint(self, arn, token, updates):
        self.tokens.append(token)
        self.calls.put([each["Id"] for each in updates])
        if isinstance(reply := self.replies.get(timeout=PATIENCE), Exception):
            raise reply
        operations = [{"Id": id, "Type": "WAIT", "Status": status} for id, status in reply.items()]
        state = {"Operations": operations}
        return {"CheckpointToken": str(len(self.tokens)), "NewExecutionState": state}

    def next_call(self):
        return self.calls.get(timeout=PATIENCE)

    def answer(self, **statuses):
        self.replies.put(statuses)


def update(id, size=0):
    return Update({"Id": str(id), "Type": "STEP", "Action": "START", "Payload": "x" * size})


@pytest.fixture
def service():
    return HeldService()


@pytest.fixture
def journal(service):
    direct = DirectJournal({"DurableExecutionArn": "arn", "CheckpointToken": "0"}, service)
    yield (made := CombiningJournal(direct, time.time))
    service.replies.put(ServiceError("the test is over"))
    made.close()


@pytest.fixture
def later():
    executor = ThreadPoolExecutor(4)
    yield executor.submit
    executor.shutdown(wait=False)


def hold_a_call(journal, service):
    journal.commit_then((update("held"),), int)
    assert service.next_call() == ["held"]


def test_a_post_is_sent_without_being_asked(journal, service):
    journal.post(update("a"))
    assert service.next_call() == ["a"]


def test_what_arrives_during_a_call_goes_in_the_next_in_order(journal, service):
    stored = SimpleQueue()
    hold_a_call(journal, service)
    journal.post(update("a"))
    journal.commit_then((update("b"), update("c")), lambda: stored.put("b"))
    journal.post(update("d"))
    service.answer()
    assert (service.next_call(), service.tokens) == (["a", "b", "c", "d"], ["0", "1"])
    assert stored.empty()
    service.answer()
    assert stored.get(timeout=PATIENCE) == "b"


def test_a_committer_never_starts_a_second_call(journal, service, later):
    hold_a_call(journal, service)
    committing = later(journal.commit, update("a"))
    with pytest.raises(TimeoutError):
        committing.result(0.1)
    assert service.calls.empty()
    service.answer()
    assert (service.next_call(), committing.done()) == (["a"], False)
    service.answer()
    committing.result(PATIENCE)


def test_a_call_is_capped_by_count_and_splits_no_group(journal, service):
    hold_a_call(journal, service)
    for n in range(100):
        journal.post(update(n), update(n), update(n))
    service.answer()
    assert len(service.next_call()) == CALL_UPDATES // 3 * 3


def test_a_call_is_capped_by_size(journal, service):
    hold_a_call(journal, service)
    for n in range(3):
        journal.post(update(n, CALL_BYTES // 3))
    service.answer()
    assert service.next_call() == ["0", "1"]


def test_a_poster_that_outruns_the_service_is_held_back(journal, service, later):
    hold_a_call(journal, service)
    posting = later(lambda: [journal.post(update(n, CALL_BYTES // 2)) for n in range(8)])
    with pytest.raises(TimeoutError):
        posting.result(0.2)
    service.answer()
    service.answer()
    posting.result(PATIENCE)


def test_a_failed_call_releases_everyone_and_nothing_follows_it(journal, service, later):
    released = threading.Event()
    hold_a_call(journal, service)
    journal.commit_then((update("a"),), released.set)
    committing = later(journal.commit, update("b"))
    service.replies.put(ServiceError("down"))
    assert isinstance(committing.exception(PATIENCE), Abort)
    assert released.wait(PATIENCE)
    for write in (journal.check, journal.commit, lambda: journal.post(update("c"))):
        with pytest.raises(Abort):
            write()
    assert service.calls.empty()


def test_a_watch_wakes_for_a_change_and_for_nothing_else(journal, service, later):
    woken = threading.Event()
    journal.watch({"w": "STARTED"}, woken.set)
    service.answer(w="STARTED", other="SUCCEEDED")
    journal.commit(update("a"))
    assert not woken.is_set()
    service.answer(w="SUCCEEDED")  # to a poll, since nobody commits
    assert woken.wait(PATIENCE)


def test_a_watch_wakes_at_once_for_a_change_that_a_reply_has_shown(journal, service):
    woken = threading.Event()
    service.answer(w="SUCCEEDED")
    journal.commit(update("a"))
    journal.watch({"w": "STARTED"}, woken.set)
    assert woken.is_set()


def test_a_cancelled_branch_writes_nothing_and_harms_no_other(journal, service):
    cancelled, other = Gate(journal), Gate(journal)
    cancelled.shut(Abandoned())
    cancelled.poison(Abort(None))
    for write in (cancelled.check, lambda: cancelled.post(update("orphan"))):
        with pytest.raises(Abandoned):
            write()
    other.post(update("a"))
    assert service.next_call() == ["a"]
