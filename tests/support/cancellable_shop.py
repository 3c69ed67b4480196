"""A cancellable handler whose effects are noted, for the tests of cancelling."""

from functools import partial

from durable_local import LocalRunner
from durable_runtime import durable

HOUR = 3600


class Shop:
    """Runs a cancellable handler `body(ctx)`, and notes the effects of its steps."""

    def __init__(self, faults):
        self.effects = []
        self.faults = faults

    def open(self, body, **options):
        handler = durable(cancellable=True)(lambda event, ctx: body(ctx))
        self.run = LocalRunner(handler, faults=self.faults, **options).open()
        return self.run

    def start(self, body, **options):
        """Run until the handler has to wait, and skip no time."""
        return self.open(body, **options).advance(0)

    def skip(self, seconds):
        """Let time pass without resuming the run."""
        service = self.run.__durable__.service
        service.transact(partial(service.skip, 1000 * seconds))

    def do(self, ctx, effect):
        return ctx.step(partial(self.effects.append, effect), name=effect)

    def undoing(self, effect):
        return partial(self.effects.append, effect)

    def cancel_during_step(self, ctx, effect):
        def work():
            self.run.cancel()
            self.effects.append(effect)
            return "done"

        return ctx.step(work, name=effect)


def assert_cancelled(run):
    assert run.status == "FAILED", run.tree()
    assert run.error.error_type == "Cancelled", run.error.stack_trace


def fail():
    raise ValueError("not yet")


def sleeper(event, ctx):
    ctx.wait(10 * HOUR)
