"""The scheduler by itself: the test plays the workers, and reads what the journal is told."""

import math
import time
from types import SimpleNamespace

import pytest

from durable_core.extend.operations import Abort, Invocation, Outcome, Suspend
from durable_parallel._batch.running import run_to_end
from durable_parallel._batch.scheduler import Scheduler
from durable_parallel._tasks import Declined, Died, Ended, Halted, Killed, Suspended, Woken


class Branch:
    runs_elsewhere = False
    only_undoes = False
    has_begun = False
    is_chunk = False
    identity = None

    item = None

    def __init__(self, index, only_rebuilds=False):
        self.index, self.only_rebuilds, self.deaths = index, only_rebuilds, 0

    def plan(self, workers):
        return ()

    def begin(self):
        return [], SimpleNamespace(key=self.index)

    def note_death(self, verdicts):
        self.deaths += 1

    def note_kill(self, attempt, verdicts):
        pass

    def still_awaits(self):
        return None

    def note_suspension(self):
        pass

    def record_deaths(self):
        return [[f"{self.deaths} deaths"]] if self.deaths else []

    def give_up(self, cause, stack):
        return [f"give up {self.index}"], Outcome(error={})


class Stage:
    """Both the workers and the journal. Each of `reports` is handed in by itself."""

    is_stopping = False

    def __init__(self, branches, reports, room=2, places=None, seconds=math.inf, stop=None):
        self.log, self.running, self.reports, self.room, self.stop = [], set(), reports, room, stop
        invocation = Invocation("arn", "{}", None, deadline=time.monotonic() + seconds)
        self.scheduler = Scheduler(invocation, places, self.settle)
        for branch in branches:
            self.scheduler.add(branch if isinstance(branch, Branch) else Branch(branch))

    def play(self):
        try:
            run_to_end(self.scheduler, self, self)
        except (Suspend, Abort) as signal:
            self.signal = signal
            self.log.append(type(signal).__name__)
        return ", ".join(self.log)

    def settle(self, branch, outcome, has_unstored):
        if self.stop is not None:
            self.scheduler.stop(self.stop == "cancel")

    def drive(self, advance):
        is_over = advance([])
        for report in self.reports:
            assert not is_over, self.log
            self.running.discard(report.key)
            is_over = advance([report])
        assert is_over, self.log

    def has_room(self):
        return len(self.running) < self.room

    def start(self, task, item):
        self.running.add(task.key)
        self.log.append(f"start {task.key}")

    def withdraw(self):
        pass

    def wind_down(self):
        self.log.append("wind down")

    def cancel(self, key):
        self.log.append(f"cancel {key}")

    def report(self, report):
        pass

    def close(self, at_once):
        pass

    def post(self, *updates):
        self.log += updates

    def commit(self):
        self.log.append("commit")

    def watch(self, awaits, wake):
        self.log.append("watch")

    def poison(self, signal):
        self.log.append("poison")


def ended(key, has_written=True):
    return Ended(key, [f"end {key}"] * has_written, Outcome(), has_written, False)


def suspended(key):
    return Suspended(key, {f"wait {key}": "STARTED"}, False, True)


def died(key):
    return Died(key, "SIGKILL", "", {})


def test_branches_start_in_order_as_workers_come_free():
    log = Stage(range(3), [ended(1), ended(0), ended(2)]).play()
    assert log == "start 0, start 1, end 1, start 2, end 0, end 2"


def test_a_parked_branch_frees_its_worker_but_keeps_its_place():
    stage = Stage(range(3), [suspended(0), suspended(1)], room=1, places=2)
    assert stage.play() == "start 0, watch, start 1, watch, Suspend"
    assert (list(stage.signal.awaits), stage.signal.out_of_time) == (["wait 0", "wait 1"], False)


def test_a_woken_branch_goes_before_a_new_one():
    reports = [suspended(0), Woken(0), ended(1), ended(0), ended(2)]
    log = Stage(range(3), reports, room=1).play()
    assert log == "start 0, watch, start 1, end 1, start 0, end 0, start 2, end 2"


def test_an_early_end_joins_the_running_and_starts_and_resumes_nothing():
    reports = [suspended(0), ended(1), Woken(0), suspended(2)]
    assert Stage(range(4), reports, stop="join").play() == "start 0, start 1, watch, start 2, end 1"


def test_losers_are_cancelled_only_once_the_decision_is_stored():
    branches = [0, 1, Branch(2, only_rebuilds=True), 3]
    log = Stage(branches, [ended(0), ended(1), ended(2)], room=3, stop="cancel").play()
    assert log == "start 0, start 1, start 2, end 0, commit, cancel 1, end 2"


def test_a_dead_workers_posts_are_stored_before_its_branch_runs_again():
    log = Stage([0], [died(0)] * 3).play()
    assert log == "start 0, commit, start 0, commit, start 0, commit, give up 0"


@pytest.mark.parametrize("report", [Killed(0, "attempt", {}), Declined(0)])
def test_a_kill_or_a_refusal_is_no_death(report):
    assert (
        Stage([0], [*[report] * 3, ended(0)]).play() == "start 0, commit, " * 3 + "start 0, end 0"
    )


def test_near_the_deadline_nothing_starts_once_something_is_achieved():
    stage = Stage(range(4), [ended(0, has_written=False), ended(1)], room=1, seconds=1)
    assert stage.play() == "start 0, start 1, end 1, Suspend"
    assert stage.signal.out_of_time


def test_near_the_deadline_a_death_is_stored_and_a_timeout_is_still_judged():
    assert Stage([0], [died(0)], seconds=1).play() == "start 0, commit, 1 deaths, Suspend"
    log = Stage([0], [Killed(0, "attempt", {}), ended(0)], seconds=1).play()
    assert log == "start 0, commit, start 0, end 0"


def test_an_abort_keeps_what_has_come_in_and_then_stops_the_others():
    log = Stage(range(3), [ended(0), Halted(1, Abort(None))]).play()
    assert log == "start 0, start 1, end 0, start 2, commit, poison, Abort"
