"""Durable map, parallel and flow, on threads or on worker processes."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from durable_parallel._branches import WorkerDiedError
    from durable_parallel._completion import Completion
    from durable_parallel._flow.graph import Flow
    from durable_parallel._flow.handles import Condition, FlowDefinitionError, Node, Output
    from durable_parallel._flow.results import (
        FlowError,
        FlowResult,
        NodeContext,
        NodeResult,
        NodeStatus,
    )
    from durable_parallel._flow.run import flow
    from durable_parallel._maps import map, map_steps, parallel
    from durable_parallel._results import (
        BatchError,
        BatchItem,
        BatchResult,
        BatchStatus,
        CompletionReason,
        ItemStatus,
    )
    from durable_parallel._settings import Processes, Threads
else:
    # Loaded on first use: a map needs none of the flow code, and a worker little of either.
    _MODULES = (
        "_settings",
        "_results",
        "_completion",
        "_branches",
        "_maps",
        "_flow.run",
        "_flow.handles",
        "_flow.results",
    )

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "BatchError",
    "BatchItem",
    "BatchResult",
    "BatchStatus",
    "Completion",
    "CompletionReason",
    "Condition",
    "Flow",
    "FlowDefinitionError",
    "FlowError",
    "FlowResult",
    "ItemStatus",
    "Node",
    "NodeContext",
    "NodeResult",
    "NodeStatus",
    "Output",
    "Processes",
    "Threads",
    "WorkerDiedError",
    "flow",
    "map",
    "map_steps",
    "parallel",
]
