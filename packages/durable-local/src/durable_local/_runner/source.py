"""Where a stored run's handler is, so that the command line can go on with it."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

from durable_core.limits import INVOCATION_SECONDS
from durable_local._service.store import Store

_EARLIER_DEFAULT_TIMEOUT = 900  # Formats 1 and 2 stored this where no timeout had been given.


@dataclass
class Source:
    """Where to find a run's handlers, and how to run them. Its JSON is a stored format."""

    handler: str
    functions: dict[str, str]
    directory: str
    invocation_timeout: float = INVOCATION_SECONDS
    is_strict: bool = False
    version: int = 2
    """Tells this record from those of formats 1 and 2, which have no version."""

    @classmethod
    def read(cls, text: str) -> Self:
        """Return the source that `remember` stored as this JSON, in any format."""
        stored = json.loads(text)
        source = cls(**stored)
        # A job takes the default timeout to mean no limit, so the old default must become today's.
        has_old_default = source.invocation_timeout == _EARLIER_DEFAULT_TIMEOUT
        if "version" not in stored and has_old_default and not source.is_strict:
            source.invocation_timeout = INVOCATION_SECONDS
        return source

    def remember(self, store: str | os.PathLike[str], name: str) -> None:
        """Store this with a run. If another runner has that, raise `RunInUse` and store nothing."""
        log = Store(store).log_of(name)
        with log.claimed():
            log.set_source(json.dumps(asdict(self)))
