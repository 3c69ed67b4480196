"""The runs that one runner can find by name, and add to: those of its store, or in its memory."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from weakref import WeakKeyDictionary, WeakValueDictionary

from durable_core.extend.clients import split_successor_name
from durable_local._runner.source import Source
from durable_local._service.execution import Entry
from durable_local._service.log import Log, MemoryLog, name_of_a_link
from durable_local._service.run_log import RunLog
from durable_local._service.service import LocalService
from durable_local._service.store import Store


class MemoryRuns:
    """Runs that live in this process. Only those that were spawned are kept alive here."""

    def __init__(self) -> None:
        self._by_name: WeakValueDictionary[str, LocalService] = WeakValueDictionary()
        self._spawned: list[LocalService] = []
        self._children: WeakKeyDictionary[LocalService, list[LocalService]] = WeakKeyDictionary()

    def find(self, name: str) -> LocalService | None:
        """Return the run with this name, or None if there is none."""
        return self._by_name.get(name)

    def find_link(self, name: str) -> str | Log | None:
        """Return an earlier execution's log or, for a chain's last execution, the run's name."""
        first_name, _ = split_successor_name(name) or (name.removesuffix("--0"), 0)
        service = self._by_name.get(first_name)
        if service is None or service.chain is None or name in self._by_name:
            return None
        if service.root.name == name:
            return first_name
        assert isinstance(service.log, MemoryLog)
        return service.log.earlier_link(name)

    def find_or_add(self, name: str, entries: Sequence[Entry]) -> LocalService:
        """Return the run with this name. If there is none, add one that begins with `entries`."""
        service = self._by_name.get(name)
        if service is None:
            if self.find_link(name) is not None:
                raise name_of_a_link(name)
            service = LocalService(MemoryLog(entries))
            self._by_name[name] = service
        return service

    def spawn(
        self,
        parent: LocalService,
        name: str,
        entries: Sequence[Entry],
        prepare: Callable[[Log], None],
    ) -> LocalService:
        """Return the run with this name, which `parent` starts if there is none.

        `prepare` is given a new run's log, before anybody can drive it.
        """
        is_new = name not in self._by_name
        service = self.find_or_add(name, entries)
        if is_new:
            prepare(service.log)
            self._spawned.append(service)
            self._children.setdefault(parent, []).append(service)
        return service

    def unfinished_descendants(self, ancestor: LocalService) -> list[str]:
        """Return the names of the running runs that one has spawned, directly or not."""
        family = [ancestor]
        for service in family:  # The list grows as we go.
            family += self._children.get(service, ())
        return [service.run_name for service in family[1:] if service.has_work_left]


class StoredRuns:
    """The runs of a store. It has the methods of `MemoryRuns`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def find(self, name: str) -> LocalService | None:
        row = self._store.find(name)
        if row is None:
            return None
        return LocalService(RunLog(self._store, row))

    def find_link(self, name: str) -> str | Log | None:
        link = self._store.find_link(name)
        if link is None:
            return None
        if link.ends is None:
            return link.run.name
        return RunLog(self._store, link.run).read_link(link)

    def find_or_add(self, name: str, entries: Sequence[Entry]) -> LocalService:
        (first,) = entries
        return LocalService(self._store.find_or_add(name, first))

    def spawn(
        self,
        parent: LocalService,
        name: str,
        entries: Sequence[Entry],
        prepare: Callable[[Log], None],
    ) -> LocalService:
        assert isinstance(parent.log, RunLog)
        parent_row = self._store.log_of(parent.log.run.name).run
        first, *later = entries
        function = first["Local"]["Function"]

        def finish_adding(log: RunLog) -> None:
            log.join_family(parent_row, later)
            if parent_row.source is not None:
                source = _source_of(function, Source.read(parent_row.source), parent.first_function)
                log.set_source(json.dumps(asdict(source)))
            prepare(log)

        served_function = function if parent.log.is_served else None
        return LocalService(self._store.find_or_add(name, first, served_function, finish_adding))

    def unfinished_descendants(self, ancestor: LocalService) -> list[str]:
        assert isinstance(ancestor.log, RunLog)
        return self._store.unfinished_descendants(ancestor.log.run)


def _source_of(function: str, parent_source: Source, parent_function: str) -> Source:
    """Return where a spawned run's code is, so that the command line can resume it by itself."""
    functions = {parent_function: parent_source.handler, **parent_source.functions}
    return replace(
        parent_source, handler=functions.get(function, parent_source.handler), functions=functions
    )


Runs = MemoryRuns | StoredRuns
