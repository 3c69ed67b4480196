"""A job spares its own observers most successes of a map's items, but nobody else's."""

import durable_local
import durable_parallel as dp
from durable_runtime import durable


def test_handlers_observer_hears_of_every_item_of_a_job(tmp_path):
    ended_steps = []

    class StepObserver:
        def operation_ended(self, operation):
            if operation.type == "STEP":
                ended_steps.append(operation.id)

    @durable(observers=[StepObserver()])
    def handler(event, ctx):
        dp.map_steps(ctx, abs, range(50))

    durable_local.run(handler, store=tmp_path / "runs.db")
    assert len(ended_steps) == 50
