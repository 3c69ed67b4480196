"""Plans the retry of a run and of the executions that it invoked, and records it in one go."""

from collections.abc import Callable, Collection, Container
from typing import Any

from durable_core.service import ErrorObject
from durable_local._errors import RunnerError
from durable_local._invoker import Handler, is_durable
from durable_local._replay import take_survey
from durable_local._retry.history import SurveyedHistory
from durable_local._retry.plan import Plan
from durable_local._retry.refusals import Refusal, check_plan
from durable_local._service.execution import Execution, RunStatus, event
from durable_local._service.world import World

_SUPERSEDED: ErrorObject = {
    "ErrorType": "Execution.Stopped",
    "ErrorMessage": "Its caller was retried.",
}


def check_can_retry(world: World) -> None:
    if (status := world.root.status) == RunStatus.RUNNING:
        raise RunnerError(
            "Only a run that has failed or was stopped can be retried. Resume this one."
        )
    if status == RunStatus.SUCCEEDED:
        raise RunnerError("This run has succeeded, so there is nothing to retry.")


class Reopening:
    def __init__(self, world: World, handler_of: Callable[[Execution], Handler]) -> None:
        self._world = world
        self._handler_of = handler_of
        self._changes: list[tuple[Execution, dict[str, Any]]] = []
        self._superseded: list[Execution] = []

    def carry_out(self, path: str | None) -> None:
        check_can_retry(self._world)
        self._prepare(self._world.root, path)
        self._world.transact(self._record)

    def _prepare(self, execution: Execution, path: str | None, new_input: str = "") -> None:
        plan = self._plan(execution, path)
        check_plan(plan, is_from_path=path is not None)
        history, survey = plan.history, plan.history.survey
        for id, inner_path in plan.invokes.items():
            self._retry_invoke(plan, id, inner_path)
        for id, operation in execution.operations.items():
            if operation["Type"] == "CHAINED_INVOKE" and id not in plan.reopened:
                self._settle_invoke(plan, id)

        rerun = {id for id in plan.removed if history.record(id).status == "SUCCEEDED"}
        for part in (part for parts in survey.parts.values() for part in parts):
            dropped = plan.dropped_parts.get(part.record_id, ())
            if part.error is None and (part.record_id in rerun or part.id in dropped):
                rerun.add(part.id)
        changes: dict[str, Any] = {
            "Removed": sorted(plan.removed),
            "Reopened": sorted(plan.reopened - plan.removed),
            "Carried": {
                id: survey.without[id](parts)
                for id, parts in plan.dropped_parts.items()
                if id not in plan.removed
            },
            "Rerun": sorted(rerun),
        }
        if new_input:
            changes["Input"] = new_input
        self._changes.append((execution, changes))

    def _plan(self, execution: Execution, path: str | None) -> Plan:
        """A survey skips contexts that succeeded, so look again if the plan removes any."""
        operations = execution.operations
        enter: set[str] = set()
        for id in operations if path else ():
            if path == id:
                enter |= {each["Id"] for each in execution.ancestors(id)}
            elif path and path.startswith(execution.label(id).path):
                enter.add(id)
        handler, folder = self._handler_of(execution), self._world.log.blobs

        def reach(held: Collection[str]) -> Container[str]:
            return take_survey(execution, handler, folder, enter, set(held))[0].positions

        while True:
            survey, todays_error = take_survey(execution, handler, folder, enter)
            plan = Plan(SurveyedHistory(execution, survey), todays_error, reach)
            if path is None:
                plan.from_failure()
            else:
                plan.from_path(path)
            unseen = {
                id
                for id in plan.removed - enter
                if plan.history.children[id] and operations[id]["Status"] == "SUCCEEDED"
            }
            if not unseen:
                return plan
            enter |= unseen

    def _retry_invoke(self, plan: Plan, id: str, path: str | None) -> None:
        """A durable callee keeps what it has stored. Any other is invoked afresh."""
        callee = plan.history.execution.callees.get(id)
        if id in plan.removed or callee is None or not is_durable(self._handler_of(callee)):
            plan.removed.add(id)
            return
        write_input = plan.history.survey.inputs.get(id)  # a part gets today's options
        try:
            self._prepare(callee, path, write_input() if write_input else "")
        except Refusal as refusal:
            if callee.is_part:  # its paths are its caller's too
                raise
            reason = f"In the function that {plan.history.path(id)} invoked: {refusal.reason}"
            raise Refusal(reason, plan.history.name_for_from(id)) from None
        plan.reopened.add(id)

    def _settle_invoke(self, plan: Plan, id: str) -> None:
        if (callee := plan.history.execution.callees.get(id)) is None:
            return
        if callee.status != RunStatus.RUNNING:
            if plan.history.record(id).status != "STARTED":
                return
            # Its end found nobody to tell. A part ends again, with the items that it has stored.
            if callee.is_part:
                self._retry_invoke(plan, id, None)
            else:
                plan.removed.add(id)
        elif id in plan.removed:
            self._superseded.append(callee)

    def _record(self) -> None:
        world = self._world
        check_can_retry(world)
        for callee in self._superseded:  # before their callers reopen, so that these hear nothing
            world.finish(callee, "Stopped", error=_SUPERSEDED)
        for execution, changes in self._changes:
            own = execution.operations[execution.id]
            world.record(execution, event("ExecutionRetried", own, world.now(), **changes))
