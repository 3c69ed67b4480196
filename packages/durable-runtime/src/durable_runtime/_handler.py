"""Lambda's event and context in, its response out."""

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
    """What `@durable` returns: a Lambda handler, called with `(event, context)`."""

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
        if not (
            isinstance(event, dict)
            and event.get("DurableExecutionArn")
            and event.get("CheckpointToken")
        ):
            raise UsageError(
                "This event is not from a durable execution: it has no DurableExecutionArn or "
                "CheckpointToken. On Lambda, give the function a DurableConfig. In a test, use "
                "durable_local.LocalRunner."
            )
        return serve(self._call_workflow, event, context, self._host(context))  # type: ignore[arg-type]

    def _call_workflow(self, input_text: str, ctx: Context) -> object:
        if self._decorated_async_code is not None:
            DecoratedAsyncScope.take_over(scope_of(ctx), self._decorated_async_code)
        return self._input_reader.call_handler(input_text, ctx)

    @functools.cached_property
    def _input_reader(self) -> InputReader:
        # Not at decoration, when a class further down the module is still undefined.
        return InputReader(self._workflow)

    def _warm_up(self) -> None:
        """Lambda's init runs at full speed, and ahead of time if concurrency is provisioned."""
        with suppress(Exception):  # the first call meets the same fault, and reports it properly
            self._client = self._client or _lambda_client()
            if connect := getattr(self._client, "connect", None):
                connect()

    def _host(self, context: object) -> Host:
        # The local runner's host wins over `client`, so that a test never reaches AWS.
        host = getattr(context, "durable_host", None)
        if not isinstance(host, Host):
            self._client = self._client or _lambda_client()
            host = LambdaHost(self._client)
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
) -> Any:
    """Make `workflow(event, ctx)` a durable Lambda handler.

    `announce_steps` stores each step's start before it runs, which gives true durations in the
    history for one more call a step. Whatever is too large for a checkpoint goes to `blobs`.
    `serde` replaces the default serde wherever an operation names none.

    The runs of a `cancellable` handler can be asked to wind up, by `run.cancel()`, which raises
    `Cancelled` in them. That costs one more call for each execution, and for each step.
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

    return decorate if workflow is None else decorate(workflow)


def _check_workflow(workflow: Workflow) -> None:
    name = getattr(workflow, "__name__", "The handler")
    if inspect.iscoroutinefunction(inspect.unwrap(workflow)):
        try:
            import_module("durable_parallel")  # which gives core its async bridge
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
    return inspect.iscoroutinefunction(inspect.unwrap(workflow, stop=inspect.iscoroutinefunction))


def _is_plain_handler(innermost: object) -> bool:
    """Return whether this is a plain def. One with `*args` may be a wrapper without `wraps`."""
    return inspect.isfunction(innermost) and not innermost.__code__.co_flags & inspect.CO_VARARGS


def _decorated_async_code(workflow: Workflow) -> CodeType | None:
    """Return the code of an async handler whose outermost decorator is plain, or else None."""
    innermost = inspect.unwrap(workflow)
    if inspect.iscoroutinefunction(workflow) or not inspect.iscoroutinefunction(innermost):
        return None
    return getattr(innermost, "__code__", None)


def _is_lambda_init() -> bool:
    names = "AWS_LAMBDA_FUNCTION_NAME", "AWS_LAMBDA_RUNTIME_API"
    return any(name in os.environ for name in names) and not ThisProcess.is_worker


def _lambda_client() -> ServiceClient:
    try:
        from durable_aws import LambdaClient
    except ImportError as error:
        message = "Running on Lambda needs the durable-aws package, or @durable(client=...)."
        raise UsageError(message) from error
    return LambdaClient()
