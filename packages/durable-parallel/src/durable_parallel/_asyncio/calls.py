"""The description of an operation that async code wants to start."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from durable_core.extend.operations import BaseAsyncContext, BaseContext, Scope, scope_of

if TYPE_CHECKING:
    from durable_parallel._asyncio.given import GivenValues


class OperationCall(NamedTuple):
    """What to run in an operation's fiber, and what the dispatcher must know of it beforehand."""

    run: Callable[[Scope], object]
    """The blocking operation. It is given a scope that stands at the calling task's position."""
    title: str
    """Names the operation in error messages, as in "The step 'pay' in the handler"."""
    has_own_record: bool = True
    """Whether a record at the task's next position will show its end."""
    awaited_id: str | None = None
    """If it has no record of its own, the id of an earlier record whose end it waits for."""
    is_child_context: bool = False
    """Whether it runs a function that may clean up, with operations, when it is cancelled."""
    is_ended_by_service: bool = False
    """Whether it waits for the service. This only saves markers, so it may be a guess."""
    starts_in_service: bool = False
    """Whether it starts a wait or an invoke, whose end comes later if it starts later."""
    is_race: bool = False
    """Whether it only picks the first of several answers, and so starts nothing new."""
    winds_up_inside: bool = False
    """Whether it holds operations, which are handed `Cancelled` in its place once it has begun."""
    is_cancellable: bool = True
    """Whether the request to cancel the run can end it, if its task is cancellable."""
    is_pure: bool = False
    """Whether it is a pure step, whose result is delivered before it is stored."""
    given: "GivenValues | None" = None
    """The values that the task gives it, if a retry may have to compare them."""
    may_hold_undo: bool = False
    """Whether compensating blocks may lie in it, whose undoing must outlast its cancelling."""
    name: str | None = None
    """The name of a virtual context, by which the undoing in it is found."""


def title_of(method: str, name: str | None, scope: Scope) -> str:
    """Return the words by which error messages name an operation."""
    if name:
        return f"The {method} {name!r} in {scope}"
    return f"The {method} in {scope}"


def perform(ctx: BaseContext, run: Callable[[Scope], Any], method: str, name: str | None) -> Any:
    """Run a batch or a flow and return its result. In async code, return a future of that."""
    scope = scope_of(ctx)
    if isinstance(ctx, BaseAsyncContext):
        title = title_of(method, name, scope)
        call = OperationCall(run, title, winds_up_inside=True, may_hold_undo=True)
        return scope.nursery.start(call)
    return run(scope)
