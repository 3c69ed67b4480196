"""Warns of things that work locally, but that AWS would refuse."""

import warnings

from durable_core.extend.hosts import size_in_bytes
from durable_core.limits import MIB
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService

# AWS may take a chain of this many invokes for a recursive loop.
_LOOP_DEPTH = 16


def check_invoke(service: LocalService, callee: Execution, is_plain: bool) -> None:
    """Warn if AWS would refuse the invoke that has started `callee`."""
    if callee.caller is None:
        return
    caller_index, invoke_id = callee.caller
    target = service.executions[caller_index].starts[invoke_id]["FunctionName"]
    if not is_plain and ":" not in target.split(":function:", 1)[-1]:
        caution(
            f"AWS would refuse to invoke the durable function {target!r} by an unqualified name. "
            f"Add a version or an alias, as in '{target}:live'."
        )
    if callee.depth + 1 == _LOOP_DEPTH:
        caution(
            f"A chain of {_LOOP_DEPTH} invokes may be stopped on AWS as a recursive loop. "
            "Make the tree wider and less deep, or set RecursiveLoop: Allow on the function."
        )


def check_result(execution: Execution) -> None:
    """Warn if a run's result is too large for an asynchronous start on AWS."""
    if execution.caller is not None:
        return
    size = size_in_bytes(execution.result or "")
    if size > MIB:
        caution(
            f"The result is {size / MIB:.1f} MiB. AWS allows 1 MB if the execution is started "
            "asynchronously, as one that may last over 15 minutes must be. Return a reference."
        )


def caution(message: str) -> None:
    """Issue a warning that never raises."""
    try:
        warnings.warn(message, stacklevel=1)
    except UserWarning:  # A filter has made it an error, but the run must go on.
        import logging

        logging.getLogger("durable").warning(message)


def is_caution(file: str) -> bool:
    """Return whether a warning that was issued in `file` is one of this module's."""
    return file == __file__
