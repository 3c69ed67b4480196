"""A worker's log records go to its parent, whose handlers know the request and the format."""

import logging
import os
import pickle
from collections.abc import Callable
from typing import Any

Levels = dict[str, int]

_PLAIN = (str, int, float, bool, type(None))


def current_levels() -> Levels:
    loggers = dict(logging.root.manager.loggerDict)
    levels = {
        name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)
    }
    return levels | {"": logging.root.level}


def apply_levels(levels: Levels) -> None:
    for name, level in levels.items():
        if (logger := logging.getLogger(name)).level != level:
            logger.setLevel(level)


def forward_records(send: Callable[[dict[str, Any]], None]) -> None:
    """Send records instead of handling them.

    A root handler would not do: a module that adds its own handler on import has done so in both
    processes, and each line would appear twice.
    """
    handle_here = logging.Logger.callHandlers

    def forward(logger: logging.Logger, record: logging.LogRecord) -> None:
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            fields = {key: _portable(value) for key, value in fields.items()}
        except Exception:
            logging.Handler().handleError(record)
        else:
            send(fields)

    def install(method: Callable[..., None]) -> None:
        logging.Logger.callHandlers = method  # type: ignore[method-assign]

    install(forward)
    os.register_at_fork(after_in_child=lambda: install(handle_here))


def handle_forwarded(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, tuple):
            try:
                fields[key] = pickle.loads(value[0])
            except Exception:
                fields[key] = value[1]
    logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))


def _portable(value: Any) -> Any:
    """An `extra` value is pickled apart from its frame, with its repr to fall back on."""
    if type(value) in _PLAIN:
        return value
    try:
        return pickle.dumps(value), repr(value)
    except Exception:
        return repr(value)
