"""Where a stored run's handler is, so that the command line can go on with it."""

import json
import os
from dataclasses import asdict, dataclass

from durable_core.limits import INVOCATION_SECONDS
from durable_local._service.store import Store


@dataclass
class Source:
    """It is stored as JSON."""

    handler: str
    functions: dict[str, str]
    directory: str
    invocation_timeout: float = INVOCATION_SECONDS
    is_strict: bool = False

    def remember(self, store: str | os.PathLike[str], name: str) -> None:
        with (log := Store(store).log_of(name)).claimed():  # a refused runner changes nothing
            log.set_source(json.dumps(asdict(self)))
