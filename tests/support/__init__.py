"""What the tests of all the packages share."""

import os
import select
from collections import Counter
from pathlib import Path

import durable_parallel as dp
from durable_core import Retry

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"
PATIENCE = 60  # seconds; only a test that is failing waits this long
NEVER = Retry.never()
ALL = dp.Completion.all_completed()
ONE = dp.Processes(1)


def runner_for(body, **options):
    """A runner for the handler `body(ctx)`."""
    from durable_local import LocalRunner  # late, since hundreds of workers import this module
    from durable_runtime import durable

    return LocalRunner(durable(lambda event, ctx: body(ctx)), **options)


def run(body, **options):
    return runner_for(body, **options).run()


def result_of(body, **options):
    finished = run(body, **options)
    assert finished.status == "SUCCEEDED", (
        f"{finished.tree()}\n{finished.error and finished.error.stack_trace}"
    )
    return finished.result


def error_of(body, **options):
    finished = run(body, **options)
    assert finished.status == "FAILED", finished.tree()
    return finished.error


def mapped(fn, items=(0,), workers=ONE, **options):
    """The results of a `map_steps` that must succeed."""
    options |= {"workers": workers, "retry": NEVER}
    return result_of(lambda ctx: dp.map_steps(ctx, fn, items, **options).results())


def answer_all(waiting, answer="yes"):
    """Answer callbacks, and resume, until there are none."""
    while callbacks := waiting.callbacks:
        for callback in callbacks:
            callback.succeed(answer)
        waiting.resume()
    return waiting


def swept(points):
    """All of them in the long sweep. Otherwise about eight, evenly spread, and the last."""
    from hypothesis import settings

    points = list(points)
    step = 1 if settings.get_current_profile_name() == "long" else max(1, round(len(points) / 8))
    return points[::-step][::-1]


def event_types(finished):
    return [event["EventType"] for event in finished.history]


def throw(error):
    raise error


class Tally:
    """Counts what happens, in any thread or process."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def __call__(self, mark="ran"):
        """Note `mark`, and return how often it has now been noted."""
        with self.path.open("a") as file:
            file.write(f"{mark}\n")
        return self[mark]

    def __getitem__(self, mark):
        return self.counts[str(mark)]

    @property
    def marks(self):
        return self.path.read_text().splitlines()

    @property
    def counts(self):
        return Counter(self.marks)


class Flag:
    """An event that any thread or process can set or wait for: a FIFO that is never drained."""

    def __init__(self, path):
        self.path = str(path)

    def set(self):
        with open(self.path, "wb", buffering=0) as fifo:
            fifo.write(b"!")

    def wait(self, seconds=PATIENCE):
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            assert select.select([descriptor], [], [], seconds)[0], "the flag was never set"
        finally:
            os.close(descriptor)
