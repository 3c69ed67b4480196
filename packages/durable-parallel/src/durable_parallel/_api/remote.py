"""Running a part of a map on `Lambdas`.

A part is a range of a map's items, which runs as another execution of the same function. Its event
names the map's function, so `@remote` keeps a registry of the functions that may be named.
"""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from durable_core import Context, SerializationError, ServiceError, UsageError
from durable_core.extend.operations import (
    DEFAULT_STORAGE,
    USE_BLOBS,
    Extensions,
    Invocation,
    Kinds,
    Outcomes,
    StepPlan,
    ThisProcess,
    require_callable,
    scope_of,
)
from durable_core.limits import INVOKE_BYTES
from durable_parallel._batch.run import Batch, run_batch
from durable_parallel._batch.spec import Job, MapPlan, check_batch_size
from durable_parallel._part_event import PartEvent, is_part_event, read_retry, read_workers
from durable_parallel._rates import limiter_for
from durable_parallel._values.settings import check_count

F = TypeVar("F", bound=Callable[..., Any])

_TOP_LEVEL = (
    "Define it with def at the top of a module, mark it with @dp.remote, and pass what else it "
    "needs with functools.partial."
)


class _Marked(NamedTuple):
    """A function that `@remote` has registered."""

    fn: Callable[..., Any]
    is_too_late: bool
    """Whether it was marked inside a handler, which a part never runs."""


_marked: dict[str, _Marked] = {}


def remote(fn: F) -> F:
    """Mark a function so that `map` and `map_steps` may run it on `Lambdas`.

    Use it as the outermost decorator of a function at the top level of a module. That module
    must be imported before the handler runs, so that other executions can find the function.

    Args:
        fn: The function to mark.

    Returns:
        The same function, which can still be called directly.

    Raises:
        TypeError: If `fn` is not callable.
    """
    require_callable(fn, "@remote")
    _marked[_name_of(fn)] = _Marked(fn, Extensions.is_serving.get())
    with suppress(TypeError):
        # A script's function reaches a worker process as a copy, which the registry lacks.
        vars(fn)["_is_remote"] = True
    return fn


def registered_name(fn: Callable[..., Any]) -> str:
    """Return a function's name in the registry. Raise `UsageError` if a part would not find it."""
    name = _name_of(fn)
    inner = inspect.unwrap(fn)
    marked = _marked.get(name)
    if name.endswith("<lambda>"):
        problem = "it is a lambda"
    elif "<locals>" in name and getattr(inner, "__closure__", None):
        problem = "it is a closure"
    elif ThisProcess.is_worker and hasattr(fn, "_is_remote"):
        return name
    elif marked is None:
        problem = "it is not marked with @dp.remote"
    elif marked.fn is not fn:
        problem = "@dp.remote is not its outermost decorator, or it has been defined again"
    elif marked.is_too_late:
        problem = "it is defined, or its module is first imported, inside the handler"
    else:
        return name
    raise UsageError(f"{name.partition(':')[2]} cannot run on Lambdas: {problem}. {_TOP_LEVEL}")


def _name_of(fn: Callable[..., Any]) -> str:
    named: Any = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def claim_input(invocation: Invocation) -> Callable[[str, Context], Any] | None:
    """Return what runs in place of the user's handler, if the input is the event of a part."""
    if is_part_event(invocation.input_text, invocation.runner.is_part):
        return _run_part
    return None


def _run_part(text: str, ctx: Context) -> Any:
    """Run a part as an ordinary map, under the path that the map has in the parent."""
    scope = scope_of(ctx)
    invocation = scope.routine.invocation
    try:
        event = PartEvent.read(text, invocation.runner.is_part)
        job = _job_for(event, invocation)
    except ServiceError as error:  # The blob store has failed.
        raise scope.routine.abort(error) from error
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError | SerializationError) else repr(error)
        message = f"This event is not a valid part of a map, so nothing ran: {cause.rstrip('.')}."
        raise UsageError(message) from None
    invocation.derive_keys_from(event.key_prefix)
    if event.is_async:
        invocation.allow_async()
    identity = scope.next_identity(Kinds.MAP, event.name)._replace(path=event.path)
    return json.loads(_pack(run_batch(scope.routine, identity, job), event.first_index))


def _job_for(event: PartEvent, invocation: Invocation) -> Job:
    """Return the job that an event describes. Raise `ValueError` if it is not valid."""
    marked = _marked.get(event.function)
    if marked is None or marked.is_too_late:
        raise ValueError(f"{event.function!r:.100} is not a function that @dp.remote has marked")
    check_count("its first_index", event.first_index, least=0)
    check_batch_size(event.batch_size, "its batch_size")
    # An event is outside input, so we never use the handler's own serde, which may be Pickle.
    read = partial(invocation.storage.read, DEFAULT_STORAGE.serde)
    match read(event.arguments), read(event.items):
        case [list(positional), dict(keywords)], [list(items), list() | None as names] if (
            names is None or len(names) == len(items)
        ):
            fn = marked.fn
        case _:
            raise ValueError("its arguments or its items are not what a map sends")
    if positional or keywords:
        fn = partial(fn, *positional, **keywords)
    steps = None
    if event.retry is not None:
        steps = StepPlan(fn, read_retry(event.retry), None, event.timeout)
    elif event.batch_size != 1:
        raise ValueError("only steps have a batch_size")
    plan = MapPlan(
        fn=fn,
        steps=steps,
        batch_size=event.batch_size,
        flat=event.flat,
        limiter=limiter_for(event.rate, event.first_delay or 0),
        item_name=(lambda item, index: names[index - event.first_index]) if names else None,
        max_concurrency=event.max_concurrency,
        defers_decoding=True,  # Only the parent reads the results.
    )
    return plan.job(read_workers(event.inside), items, len(items), event.first_index)


def _pack(batch: Batch, first_index: int) -> str:
    """Return the outcomes of a part's items as JSON, or raise if they are too large to return."""
    slot = batch.slot
    outcomes = batch.outcomes
    text = Outcomes.of(outcomes).write(INVOKE_BYTES, slot.put_text)
    size = len(text.encode())
    if size <= INVOKE_BYTES:
        return text
    largest = max(len(Outcomes.of([outcome]).write(INVOKE_BYTES).encode()) for outcome in outcomes)
    remedy = f"Return less, or {USE_BLOBS}"
    fitting = INVOKE_BYTES // largest
    if fitting:
        remedy = f"Pass Lambdas(part_size={fitting}) or less, or {USE_BLOBS}"
    part = slot.identity.chunk(Kinds.PART, 0, "", range(first_index, first_index + len(outcomes)))
    raise SerializationError(
        f"The results of {part.path} come to {size:,} bytes, but a part may return "
        f"{INVOKE_BYTES:,}. {remedy}"
    )
