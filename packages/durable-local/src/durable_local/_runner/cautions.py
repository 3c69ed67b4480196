"""Warns of what works here, but what AWS would refuse."""

import warnings

from durable_core.extend.hosts import size_in_bytes
from durable_core.limits import MIB
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService

_LONGEST_CHAIN = 16


def check_invoke(service: LocalService, callee: Execution, is_plain: bool) -> None:
    if callee.caller is None:
        return
    caller, id = service.executions[callee.caller[0]], callee.caller[1]
    target = caller.starts[id]["FunctionName"]
    if not is_plain and ":" not in target.split(":function:", 1)[-1]:
        caution(
            f"AWS would refuse to invoke the durable function {target!r} by an unqualified name. "
            f"Add a version or an alias, as in '{target}:live'."
        )
    if callee.depth + 1 == _LONGEST_CHAIN:
        caution(
            f"A chain of {_LONGEST_CHAIN} invokes may be stopped on AWS as a recursive loop. "
            "Make the tree wider and less deep, or set RecursiveLoop: Allow on the function."
        )


def check_result(execution: Execution) -> None:
    if execution.caller is None and (size := size_in_bytes(execution.result or "")) > MIB:
        caution(
            f"The result is {size / MIB:.1f} MiB. AWS allows 1 MB if the execution is started "
            "asynchronously, as one that may last over 15 minutes must be. Return a reference."
        )


def caution(message: str) -> None:
    try:
        warnings.warn(message, stacklevel=1)
    except UserWarning:  # a filter has made it an error, but the run must go on
        import logging

        logging.getLogger("durable").warning(message)


def is_caution(file: str) -> bool:
    """Whether a warning from `file` is one of these."""
    return file == __file__
