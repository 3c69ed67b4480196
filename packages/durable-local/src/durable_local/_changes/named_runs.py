"""Describes the code of a named run, whose fingerprint is stored and must stay comparable."""

import os
import re
import sys
from types import FunctionType
from typing import Any

from durable_core.extend.fingerprints import Fact, Policy
from durable_local._changes.description import Description, Parts, Reached, versions_of
from durable_local._changes.names import digest_of
from durable_local._changes.on_disk import Buffers

# This part is stored with each fingerprint, and holds the number of its format. Format 2 had none.
_KIND = "the kind of fingerprint"
_UNKNOWN = "not comparable"
_ADDRESS = re.compile(r"(tcp|tls|ucx|wss?)://\S+:\d+")
_PLACEMENTS = {
    ("distributed", "Client"),
    ("durable_parallel", "Dask"),
    ("durable_parallel", "Processes"),
    ("durable_parallel", "Threads"),
}


class RunDescription(Description):
    """The description that tells whether a run's name is used again with the same code and data.

    A run is not observed, so the environment variables that its strings name count, and so does
    `sys.argv`. The content of open files does not, since a run may well write to them.
    """

    counts_surroundings = False

    def __init__(self, fn: Any, buffers: Buffers) -> None:
        super().__init__(fn, buffers)
        values = dict(self._reached.values)
        self._inherited: Parts = {}
        """The parts that come from the process: environment variables and `sys.argv`."""
        names = self.attribute_names | self.global_names
        if "environ" in names or "getenv" in names:
            for name in self.strings & os.environ.keys():
                self._inherited[f"${name}"] = digest_of(os.environ[name])
                values[f"${name}"] = os.environ[name]
        if "sys" in self.libraries and "argv" in self.attribute_names:
            self._inherited["sys.argv"] = digest_of(sys.argv[1:])

        self.placements = {
            name for name, value in values.items() if _is_placement(value, "Dask" in names)
        }
        """The parts that say only where maps run."""
        self.parts |= self._inherited
        self.parts[_KIND] = "3"
        self.digest = digest_of(sorted(self.parts.items()))

    def is_code(self, name: str) -> bool:
        """Return whether a part is a function or a class, and not data."""
        return isinstance(self._reached.values.get(name), FunctionType | type)


class Format2Description(RunDescription):
    """Describes code as format 2 did, as far as the rules are still the same.

    Functions, classes and plain data are compared. Clients and libraries' objects are not.
    """

    def __init__(self, fn: Any, buffers: Buffers) -> None:
        super().__init__(fn, buffers)
        reached = Reached(fn, Policy(is_cautious=True), buffers)
        self.parts = reached.parts | versions_of(reached.survey.libraries) | self._inherited
        self.digest = digest_of(sorted(self.parts.items()))
        for name, facts in reached.facts.items():
            if (Fact.NEW_RULE, "") in facts:
                self.parts[name] = _UNKNOWN
                self.digest = _UNKNOWN

    def names_changed(self, earlier: Parts) -> list[str]:
        # The rules for what is reached have changed too. An edit that adds or removes a part also
        # changes the code or the data that leads to it.
        changed = []
        for name in super().names_changed(earlier):
            digests = (self.parts.get(name), earlier.get(name))
            if _UNKNOWN in digests:
                continue
            is_in_both = None not in digests
            is_environment_variable = name.startswith("$")
            if is_in_both or is_environment_variable:
                changed.append(name)
        return changed


def kind_of(stored: Parts) -> type[RunDescription]:
    """Return the class whose descriptions can be compared with a stored one."""
    if _KIND in stored:
        return RunDescription
    return Format2Description


def _is_placement(value: object, names_dask: bool) -> bool:
    """Return whether a value is an executor, a Dask client, or the address of a Dask cluster."""
    if type(value) is str:
        return names_dask and _ADDRESS.fullmatch(value) is not None
    cls = type(value)
    package = str(cls.__module__).partition(".")[0]
    return (package, cls.__name__) in _PLACEMENTS
