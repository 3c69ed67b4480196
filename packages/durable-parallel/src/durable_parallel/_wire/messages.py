"""What a worker and its parent say to each other. `framing` turns these messages into bytes.

Messages hold the SDK's own data only. Users' objects travel inside them as bytes, so that one
which cannot be loaded spoils a task and not the stream.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from durable_core.extend.operations import Abort, Invocation, LeftBlobs, Update, Verdict
from durable_parallel._tasks import Cell, Ended, Halted, Pace, Ran, Suspended, Task
from durable_parallel._wire.buffers import Packed
from durable_parallel._wire.exceptions import SentError, receive_error, send_error
from durable_parallel._wire.logs import SentRecord

if TYPE_CHECKING:  # A worker imports this only if it has variables to follow.
    from durable_core.extend.fingerprints import Variable

Route = tuple[Any, ...]
"""The keys that lead from a variable to a part of its value."""

Surroundings = dict[str, Any]
"""The settings of the parent's interpreter that a worker process takes over, by name."""

# From the parent.


class Setup(NamedTuple):
    """What the tasks of a batch have in common. It is sent before a worker's first task."""

    invocation: Invocation
    body: Packed
    storage: bytes | None
    surroundings: Surroundings
    idle_seconds: float | None
    is_first: bool
    """Whether this is the first worker to be set up for the batch."""
    leaves_blobs: bool = False
    """Whether the parent syncs the blobs of an item's result."""


class Follow(NamedTuple):
    """The parent's variables that the next task reaches, and that the worker has not heard of."""

    variables: Sequence[tuple["Variable", str]]


class Start(NamedTuple):
    """An order to run one task."""

    task: Task
    item: Packed
    pace: Pace
    refusal: BaseException | None
    """What to raise instead of doing anything new, when a history is only being checked."""
    start_by: float | None = None
    """If it is queued behind another task, when it expires. See processes/queueing.py."""


class Release(NamedTuple):
    """Let go of the batch's function, which holds large buffers."""


class Answer(NamedTuple):
    """The reply to the `Ask` that has the same number."""

    number: int
    value: Any


class VariableReply(NamedTuple):
    """The parent's value of a variable or of a part, which answers an `AskVariable`."""

    pickled: bytes | None
    type_name: str
    part_fingerprints: dict[Any, str]
    """The fingerprint of each part, if the value may not be able to travel whole."""
    modules: list[str]
    """In that case also the user's modules whose code it holds."""
    is_mock: bool
    has_copied_code: bool
    """Whether the pickle holds one of the user's functions by value."""
    cache_fingerprint: str | None = None
    """For a `functools.cache` helper whose entries can be pickled, the fingerprint of those."""
    has_weak_references: bool = False
    """Whether the pickle holds a weak container or reference."""
    strong_fingerprint: str | None = None
    """Beside the parts' fingerprints, the value's own without what it holds weakly."""
    is_required: bool = False
    """Whether it is a script's code in a registry, of which a worker cannot make its own."""


class Unfollowable(Exception):
    """The parent has changed a variable in a way that a worker cannot take over."""


# From a worker: questions, each of which gets an answer.


class Commit(NamedTuple):
    """Asks the parent to store updates. The answer says whether they were stored."""

    updates: Sequence[Update]


class Get(NamedTuple):
    """Asks for the record of one operation."""

    id: str


class Children(NamedTuple):
    """Asks for the records that lie directly in one context."""

    id: str


class Count(NamedTuple):
    """Asks how many operations the history holds."""


class Watch(NamedTuple):
    """Asks for an answer once any of the awaited records has changed."""

    awaits: Mapping[str, str]


class FindClass(NamedTuple):
    """Asks for a pickle of the class that the parent knows by this name."""

    name: str


class AskVariable(NamedTuple):
    """Asks for the parent's value of a variable, or of the part of it that `route` leads to."""

    variable: "Variable"
    route: Route


class AskTurn(NamedTuple):
    """Asks whether the map's `rate` lets an attempt start."""

    limiter: str
    key: int
    attempts: int


Question = AskTurn | Commit | Get | Children | Count | Watch | FindClass | AskVariable


class Ask(NamedTuple):
    """A question, with the number by which its answer will be recognised."""

    number: int
    question: Question


# From a worker: news.


class Raised(NamedTuple):
    """A `Halted` report, with its exception made fit to travel."""

    error: SentError | None
    is_abort: bool
    finished: Mapping[int, Cell] | None = None

    @classmethod
    def of(cls, report: Halted) -> "Raised":
        signal = report.signal
        if not isinstance(signal, Abort):
            return cls(send_error(signal), is_abort=False)
        if signal.error is None:
            return cls(None, is_abort=True)
        return cls(send_error(signal.error), is_abort=True, finished=report.finished)

    def signal(self) -> BaseException:
        if self.error is None:
            return Abort(None)
        error = receive_error(self.error)
        if self.is_abort:
            return Abort(cast(Exception, error))
        return error


class Finished(NamedTuple):
    """Says how the task ended, and that the worker is free for another."""

    report: Ended | Ran | Suspended | Raised
    seconds: float
    seconds_storing: float
    is_spoiled: bool
    """Whether the task has left a thread running that nothing but an exit will stop."""
    left_blobs: LeftBlobs | None = None
    """What the parent must sync before the report counts."""

    @property
    def lets_queue_go_on(self) -> bool:
        """Whether a task that is queued behind this one may begin."""
        return isinstance(self.report, Ended) and not self.is_spoiled


class Skipped(NamedTuple):
    """Says that the worker has passed over a queued `Start`."""


class Post(NamedTuple):
    """Updates for the parent to store, which the worker does not wait for."""

    updates: Sequence[Update]


class ClockSet(NamedTuple):
    """Has the parent kill the worker if this attempt is still running at its timeout."""

    attempt: str
    ends: float
    """On the monotonic clock, which all of a machine's processes share."""


class ClockStopped(NamedTuple):
    """Says that the attempt of the last `ClockSet` has ended in time."""


class ItemEnded(NamedTuple):
    """Says how one item of a chunk ended, in case the worker dies before the rest do."""

    item: int
    verdict: Verdict


class Warned(NamedTuple):
    """A warning for the parent to show."""

    warning: SentError
    file: str
    line: int


class Printed(NamedTuple):
    """Text for the parent to write to its own "stdout" or "stderr"."""

    stream: str
    text: str


class Leaving(NamedTuple):
    """Says that the worker has been idle for long, and will begin no more tasks."""


ToWorker = Setup | Follow | Start | Release | Answer
ToParent = (
    Ask
    | Finished
    | Skipped
    | Post
    | ClockSet
    | ClockStopped
    | ItemEnded
    | SentRecord
    | Warned
    | Printed
    | Leaving
)
