"""The `@durable` decorator, and the Lambda handler that it makes of a workflow."""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib import import_module
from types import CodeType
from typing import Any, overload

from durable_core import Blobs, Context, Observer, Serde, UsageError
from durable_core.extend.hosts import (
    DEFAULT_STORAGE,
    DecoratedAsyncScope,
    Host,
    Storage,
    ThisProcess,
    receiver,
    scope_of,
    serve,
    signature,
)
from durable_core.service import Response, ServiceClient
from durable_runtime._host import LambdaHost
from durable_runtime._input import InputReader

Workflow = Callable[[Any, Context], object] | Callable[[Any, Any], Awaitable[object]]


class DurableHandler:
    """The Lambda handler that `@durable` makes of a workflow.

    Use the decorator to create one. Its arguments have the same meanings as there.
    """

    def __init__(
        self,
        workflow: Workflow,
        client: ServiceClient | None,
        announce_steps: bool,
        observers: Sequence[Observer],
        blobs: Blobs | None = None,
        serde: Serde[Any] | None = None,
        cancellable: bool = False,
    ) -> None:
        _check_workflow(workflow)
        functools.update_wrapper(self, workflow)
        self._workflow = workflow
        self._decorated_async_code = _decorated_async_code(workflow)
        self._client = client
        self._announce_steps = announce_steps
        self.cancellable = cancellable
        """Whether `run.cancel()` may ask its runs to wind up."""
        self._observers = tuple(observers)
        self.__durable__ = DEFAULT_STORAGE
        if blobs is not None or serde is not None:
            self.__durable__ = Storage(serde or DEFAULT_STORAGE.serde, blobs)
        if _is_lambda_init():
            self._warm_up()

    def __call__(self, event: Any, context: object) -> Response:
        """Run one invocation of a durable execution. Lambda and `LocalRunner` call this.

        Args:
            event: The invocation's event, which names the execution and holds its history.
            context: Lambda's context object.

        Returns:
            The response which tells the service that the execution has succeeded, has failed, or
            is waiting.

        Raises:
            UsageError: The event is not from a durable execution.
        """
        if not _is_durable_event(event):
            raise UsageError(
                "This event is not from a durable execution: it has no DurableExecutionArn or "
                "CheckpointToken. On Lambda, give the function a DurableConfig. In a test, use "
                "durable_local.LocalRunner."
            )
        return serve(self._call_workflow, event, context, self._host(context))

    def _call_workflow(self, input_text: str, ctx: Context) -> object:
        if self._decorated_async_code is not None:
            DecoratedAsyncScope.take_over(scope_of(ctx), self._decorated_async_code)
        return self._input_reader.call_handler(input_text, ctx)

    @functools.cached_property
    def _input_reader(self) -> InputReader:
        # This is not made at decoration, since the annotation may name a class that is defined
        # further down the module.
        return InputReader(self._workflow)

    def _warm_up(self) -> None:
        """Create the client during Lambda's init.

        The init runs at full speed, and ahead of time if concurrency is provisioned.
        """
        # If this fails, the first invocation meets the same fault, and reports it properly.
        with suppress(Exception):
            connect = getattr(self._service_client(), "connect", None)
            if connect:
                connect()

    def _service_client(self) -> ServiceClient:
        """Return the client that was given, or else a `LambdaClient`, which is made only once."""
        if not self._client:
            self._client = _lambda_client()
        return self._client

    def _host(self, context: object) -> Host:
        # The local runner's host wins over `client`, so that a test never reaches AWS.
        host = getattr(context, "durable_host", None)
        if not isinstance(host, Host):
            host = LambdaHost(self._service_client())
        return host.with_options(
            self._announce_steps, self._observers, self.__durable__, self.cancellable
        )


@overload
def durable(workflow: Workflow, /) -> DurableHandler: ...
@overload
def durable(
    *,
    client: ServiceClient | None = ...,
    announce_steps: bool = ...,
    observers: Sequence[Observer] = ...,
    blobs: Blobs | None = ...,
    serde: Serde[Any] | None = ...,
    cancellable: bool = ...,
) -> Callable[[Workflow], DurableHandler]: ...
def durable(
    workflow: Workflow | None = None,
    /,
    *,
    client: ServiceClient | None = None,
    announce_steps: bool = False,
    observers: Sequence[Observer] = (),
    blobs: Blobs | None = None,
    serde: Serde[Any] | None = None,
    cancellable: bool = False,
) -> DurableHandler | Callable[[Workflow], DurableHandler]:
    """Make a function of `(event, ctx)` a durable Lambda handler.

    Write `@durable` above the function, or `@durable(...)` to pass options.

    Args:
        workflow: The function, which may be an `async def`. If its first parameter is annotated
            with a dataclass or a pydantic model, the event is converted to that type.
        client: The `ServiceClient` that stores the checkpoints on Lambda. The default is a
            `LambdaClient`. A local run does not use it.
        announce_steps: Whether each step's start is stored before the step runs. That gives true
            durations in the history, and costs one more call for each step.
        observers: The observers that are told what each invocation does.
        blobs: The store for whatever is too large for a checkpoint.
        serde: The serde that is used wherever an operation names none, instead of the default.
        cancellable: Whether `run.cancel()` may ask a run to wind up, which raises `Cancelled` in
            it. That costs one more call for each execution, and for each step.

    Returns:
        The handler, or a decorator that makes one if `workflow` is left out.

    Raises:
        TypeError: `client`, `blobs` or `serde` is the wrong kind of object. Or the function does
            not take two arguments, is async while durable-parallel is not installed, or is a plain
            function under an async decorator.
    """
    if client is not None and not hasattr(client, "checkpoint"):
        raise TypeError("client must be a ServiceClient. Wrap a boto3 client in LambdaClient.")
    if blobs is not None and not (hasattr(blobs, "put") and hasattr(blobs, "get")):
        raise TypeError(f"blobs must be a store, such as DirectoryBlobs(path), not {blobs!r}.")
    if serde is not None and (isinstance(serde, type) or not hasattr(serde, "dumps")):
        raise TypeError(f"serde must be an object such as Pickle(), not {serde!r}.")

    def decorate(workflow: Workflow) -> DurableHandler:
        return DurableHandler(
            workflow, client, announce_steps, observers, blobs, serde, bool(cancellable)
        )

    if workflow is None:
        return decorate
    return decorate(workflow)


def _is_durable_event(event: object) -> bool:
    if not isinstance(event, dict):
        return False
    return bool(event.get("DurableExecutionArn") and event.get("CheckpointToken"))


def _check_workflow(workflow: Workflow) -> None:
    """Raise `TypeError` if a function cannot be a durable handler."""
    name = getattr(workflow, "__name__", "The handler")
    if inspect.iscoroutinefunction(inspect.unwrap(workflow)):
        try:
            # Importing it registers the bridge through which durable_core runs async code.
            import_module("durable_parallel")
        except ImportError as error:
            raise TypeError(
                f"{name} is async, which needs the durable-parallel package."
            ) from error
    elif _has_async_wrapper(workflow) and _is_plain_handler(inspect.unwrap(workflow)):
        raise TypeError(
            f"{name} is a plain function under an async decorator, so its operations would not "
            "wait for one another. Make it an async def that awaits them, or use a plain decorator."
        )
    try:
        signature(receiver(workflow), follow_wrapped=False).bind("event", "ctx")
    except TypeError:
        raise TypeError(f"{name} must take two arguments, (event, ctx).") from None


def _has_async_wrapper(workflow: Workflow) -> bool:
    """Return whether a function, or any function that it wraps, is async."""
    return inspect.iscoroutinefunction(inspect.unwrap(workflow, stop=inspect.iscoroutinefunction))


def _is_plain_handler(innermost: object) -> bool:
    """Return whether this is a plain def. One with `*args` may be a wrapper without `wraps`."""
    if not inspect.isfunction(innermost):
        return False
    takes_varargs = innermost.__code__.co_flags & inspect.CO_VARARGS
    return not takes_varargs


def _decorated_async_code(workflow: Workflow) -> CodeType | None:
    """Return the code of an async handler whose outermost decorator is plain, or else None."""
    innermost = inspect.unwrap(workflow)
    if inspect.iscoroutinefunction(workflow) or not inspect.iscoroutinefunction(innermost):
        return None
    return getattr(innermost, "__code__", None)


def _is_lambda_init() -> bool:
    """Return whether this is Lambda's own process, and not a worker that it has started."""
    lambda_variables = ("AWS_LAMBDA_FUNCTION_NAME", "AWS_LAMBDA_RUNTIME_API")
    is_on_lambda = any(name in os.environ for name in lambda_variables)
    return is_on_lambda and not ThisProcess.is_worker


def _lambda_client() -> ServiceClient:
    try:
        from durable_aws import LambdaClient
    except ImportError as error:
        message = "Running on Lambda needs the durable-aws package, or @durable(client=...)."
        raise UsageError(message) from error
    return LambdaClient()
