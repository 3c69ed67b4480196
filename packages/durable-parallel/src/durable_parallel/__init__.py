"""Durable map, parallel and flow, on threads, on worker processes or on many machines."""

from typing import TYPE_CHECKING

from durable_core.extend.operations import Extensions as _Extensions
from durable_core.extend.operations import lazily as _lazily
from durable_parallel._asyncio.bridge import AsyncBridge as _AsyncBridge

if TYPE_CHECKING:
    from typing import Any as _Any

    from durable_core.extend.operations import Invocation as _Invocation
    from durable_parallel._api.maps import map, map_steps, parallel
    from durable_parallel._api.remote import remote
    from durable_parallel._api.stream import imap
    from durable_parallel._asyncio.context import AsyncContext
    from durable_parallel._flow.graph import Flow
    from durable_parallel._flow.handles import Condition, FlowDefinitionError, Node, Output
    from durable_parallel._flow.results import (
        AsyncNodeContext,
        FlowError,
        FlowResult,
        NodeContext,
        NodeResult,
        NodeStatus,
    )
    from durable_parallel._flow.run import flow
    from durable_parallel._values.results import (
        BatchError,
        BatchItem,
        BatchResult,
        BatchStatus,
        CompletionReason,
        ItemStatus,
        WorkerDiedError,
    )
    from durable_parallel._values.settings import Completion, Dask, Lambdas, Processes, Threads
else:
    __getattr__ = _lazily(
        globals(),
        {
            "_api.maps": "map map_steps parallel",
            "_api.remote": "remote",
            "_api.stream": "imap",
            "_asyncio.context": "AsyncContext",
            "_flow.graph": "Flow",
            "_flow.handles": "Condition FlowDefinitionError Node Output",
            "_flow.results": "AsyncNodeContext FlowError FlowResult NodeContext NodeResult "
            "NodeStatus",
            "_flow.run": "flow",
            "_values.results": "BatchError BatchItem BatchResult BatchStatus "
            "CompletionReason ItemStatus WorkerDiedError",
            "_values.settings": "Completion Dask Lambdas Processes Threads",
        },
    )


def _claim_input(invocation: "_Invocation") -> "_Any":
    if '"durable:part"' not in invocation.input_text:  # spares every ordinary input a second parse
        return None
    from durable_parallel._api.remote import claim_input

    return claim_input(invocation)


def _head_start(handler: "_Any") -> "_Any":
    from durable_parallel._workers.processes.head_start import head_start

    return head_start(handler)


_Extensions.async_bridge = _AsyncBridge()
_Extensions.claim_input = _claim_input
_Extensions.head_start = _head_start

__all__ = [
    "AsyncContext",
    "AsyncNodeContext",
    "BatchError",
    "BatchItem",
    "BatchResult",
    "BatchStatus",
    "Completion",
    "CompletionReason",
    "Condition",
    "Dask",
    "Flow",
    "FlowDefinitionError",
    "FlowError",
    "FlowResult",
    "ItemStatus",
    "Lambdas",
    "Node",
    "NodeContext",
    "NodeResult",
    "NodeStatus",
    "Output",
    "Processes",
    "Threads",
    "WorkerDiedError",
    "flow",
    "imap",
    "map",
    "map_steps",
    "parallel",
    "remote",
]
