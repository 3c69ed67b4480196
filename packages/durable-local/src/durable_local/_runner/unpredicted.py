"""The code that a job has used although its fingerprint did not predict it, such as a plugin.

This is compared by its source and not by its values. A run may change those itself, and a check
that refuses a run must not import what only a step imports.
"""

import os
import sys
import threading
import time
from collections.abc import Iterable
from types import CodeType

from durable_core.extend.hosts import is_users_own
from durable_local._changes.description import Parts
from durable_local._usage import sources
from durable_local._usage.functions import digest_of_code, named_functions, scope_of
from durable_local._usage.recording import (
    Loaded,
    Ran,
    Recording,
    Requested,
    Use,
    loaded_at,
    was_saved_since,
)
from durable_local._usage.roots import Prediction, candidate_roots, covers

# Looking for new uses takes at most one part in this many of a run's time.
_POLL_RATIO = 100


class UnpredictedCode:
    """Records which code a job runs, and describes what its fingerprint had not covered.

    The description is in parts, whose names are `MODULE:PART` and whose texts are `DIGEST PATH`.

    Args:
        predicted: The code that the fingerprint covers already.
    """

    def __init__(self, predicted: Iterable[CodeType]) -> None:
        self.prediction = Prediction(predicted)
        self._recording = Recording()
        self._lock = threading.Lock()
        self._uses_taken = 0
        self._next_poll = 0.0

    def may_have_news(self) -> bool:
        """Return whether `take_parts` is worth calling. This is asked after every operation."""
        now = time.perf_counter()
        if now >= self._next_poll:
            self._recording.poll()
            self._next_poll = now + _POLL_RATIO * (time.perf_counter() - now)
        return len(self._recording.uses) != self._uses_taken

    def take_parts(self) -> Parts:
        """Return the parts for what has been used since the last call."""
        with self._lock:
            self._recording.poll()
            uses = self._recording.uses[self._uses_taken :]
            self._uses_taken += len(uses)
        parts = {}
        for use in uses:
            for module, part, path in self._places_of(use):
                digest = _digest_of(module, part, path)
                if path in loaded_at and was_saved_since(path, loaded_at[path]):
                    digest = "edited"  # The source is no longer what has run.
                parts[f"{module}:{part}"] = f"{digest} {path}"
        return parts

    def stop(self) -> None:
        self._recording.stop()

    def _places_of(self, use: Use) -> list[tuple[str, str, str]]:
        """Return the module, the part and the file of each piece of source that a use involves."""
        if isinstance(use, Ran):
            return self._places_of_function(use.module, use.code)
        if isinstance(use, Loaded):
            if sources.file_of(use.module) != use.path:
                return [(use.path, sources.WHOLE, use.path)]
            if use.path not in self.prediction.files:
                return [_place(use.module, sources.TOP_LEVEL)]
        if isinstance(use, Requested) and use.module in sys.modules and is_users_own(use.module):
            return [_place(use.module, sources.TOP_LEVEL)]
        return []

    def _places_of_function(self, module: str, code: CodeType) -> list[tuple[str, str, str]]:
        """Return the places of a function that has run, and of the variables that it reads."""
        digest = digest_of_code(code)
        if digest in self.prediction.digests_of(code.co_filename, code.co_qualname):
            return []
        if module not in sys.modules:
            return []  # Its whole file counts already.
        places = [_place(module, code.co_qualname.partition(".")[0])]
        if module != "__main__":
            is_anonymous = code.co_qualname.startswith("<")
            places.append(_place(module, sources.TOP_LEVEL if is_anonymous else sources.BARE))
        for root in candidate_roots(module, code.co_qualname):
            descriptions = root.describe({})
            if covers(descriptions, code.co_qualname, digest):
                for description in descriptions:
                    self.prediction.add(description.codes)
                    for variable in description.variables:
                        name = variable.owner.partition(".")[0] or variable.name
                        places.append(_place(variable.module, name))
                break
        return places


def changed_since(stored: Parts) -> list[str]:
    """Return the names, for a message, of the stored parts that have been edited."""
    changed = []
    for name, text in stored.items():
        module, _, part = name.rpartition(":")
        digest, _, stored_path = text.partition(" ")
        # The project may have moved. Or else only a step can find the module.
        path = stored_path
        if not os.path.isabs(module):
            path = sources.file_of(module) or stored_path
        if _digest_of(module, part, path) != digest:
            changed.append(module if part.startswith("<") else f"{module}.{part}")
    return changed


def _place(module: str, part: str) -> tuple[str, str, str]:
    return module, part, sources.file_of(module) or ""


def _digest_of(module: str, part: str, path: str) -> str:
    if path:
        return sources.digest_of_source(path, part)
    # A notebook has no file, so its functions are compared as they are loaded.
    codes = [function.__code__ for function in named_functions(scope_of(sys.modules.get(module)))]
    named = [code for code in codes if code.co_qualname.partition(".")[0] == part]
    return ",".join(sorted(map(digest_of_code, named)))
