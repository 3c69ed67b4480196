"""Turns messages into bytes and back. On a socket, each message is preceded by its length.

Most messages are pickled. But every item costs a `Start` and a `Finished`, and pickle looks up
each of their classes by name on both sides, which takes longer than the item's own step. So in
their usual form those two are flattened into plain tuples and written with `marshal`.
"""

import io
import marshal
import pickle
import struct
from collections.abc import Iterator
from typing import Any

from durable_core.extend.operations import Identity, Kind, Outcome, Update
from durable_parallel._tasks import Ended, Pace, Task
from durable_parallel._wire.buffers import Packed
from durable_parallel._wire.messages import Finished, Start, ToParent, ToWorker

READ_SIZE = 64 * 1024  # A larger buffer would be mapped afresh for each read, which is slow.

_LENGTH = struct.Struct("!Q")
_FLAT_START = 0
_FLAT_FINISHED = 1
_IDENTITY_FIELD = Task._fields.index("identity")


def frame(message: ToWorker | ToParent) -> bytes:
    """Return the bytes to write to a socket for one message."""
    data = dump(message)
    return _LENGTH.pack(len(data)) + data


def read_frames(buffer: bytearray, data: bytes) -> Iterator[Any]:
    """Add `data` to `buffer`, and take out each message that is now complete.

    Half of a message, from a worker that died as it wrote, stays in the buffer and is never seen.
    """
    buffer += data
    while len(buffer) >= _LENGTH.size:
        (length,) = _LENGTH.unpack_from(buffer)
        end = _LENGTH.size + length
        if len(buffer) < end:
            return
        message = load(buffer[_LENGTH.size : end])
        del buffer[:end]
        yield message


def dump(message: ToWorker | ToParent) -> bytes:
    """Return a message as bytes, without its length."""
    flat = None
    if type(message) is Start:
        flat = _flatten_start(message)
    elif type(message) is Finished:
        flat = _flatten_finished(message)
    if flat is not None:
        try:
            return marshal.dumps(flat)
        except ValueError:
            pass  # It holds more than plain data, so it has to be pickled after all.
    file = io.BytesIO()
    _MessagePickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


def load(data: bytes | bytearray) -> Any:
    """Return the message that `dump` has written."""
    if data.startswith(pickle.PROTO):
        return pickle.loads(data)
    tag, fields = marshal.loads(data)
    if tag == _FLAT_START:
        return _rebuild_start(*fields)
    return _rebuild_finished(*fields)


class _MessagePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A name or a payload may be of a user's subclass, which the other side need not have.
        if isinstance(value, str):
            return str, (str.__str__(value),)
        return NotImplemented


def _flatten_start(start: Start) -> tuple[Any, ...] | None:
    """Return the order as plain tuples, or None unless it is the first run of its task."""
    task = start.task
    if start.refusal is not None or not task.is_fresh or task.record or task.verdicts:
        return None
    if task.finished_items:
        return None
    # Every other field travels, so that one which is added to `Task` cannot be left behind.
    fields = tuple(task)
    pace = start.pace
    return _FLAT_START, (
        tuple(task.identity.kind),
        task.identity[1:],
        (fields[:_IDENTITY_FIELD], fields[_IDENTITY_FIELD + 1 :]),
        tuple(start.item),
        (pace.deadline, pace.longest, pace.has_progressed),
        start.start_by,
    )


def _rebuild_start(
    kind: Any, rest_of_identity: Any, fields: Any, item: Any, pace: Any, start_by: float | None
) -> Start:
    before_identity, after_identity = fields
    identity = Identity._make((Kind._make(kind), *rest_of_identity))
    task = Task._make((*before_identity, identity, *after_identity))
    return Start(task, Packed(*item), Pace(*pace), None, start_by)


def _flatten_finished(finished: Finished) -> tuple[Any, ...] | None:
    """Return the report as plain tuples, or None unless its branch has ended."""
    ended = finished.report
    if not isinstance(ended, Ended):
        return None
    return _FLAT_FINISHED, (
        ended.key,
        [tuple(update) for update in ended.updates],
        tuple(ended.outcome),
        (ended.has_written, ended.has_unstored, ended.answered_at),
        finished[1:],
    )


def _rebuild_finished(key: int, updates: Any, outcome: Any, flags: Any, rest: Any) -> Finished:
    ended = Ended(key, list(map(Update._make, updates)), Outcome._make(outcome), *flags)
    return Finished(ended, *rest)
