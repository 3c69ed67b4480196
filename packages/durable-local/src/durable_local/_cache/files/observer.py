"""The observer that turns a worker's events into dependencies."""

import os
import stat
import time
from collections.abc import Callable
from typing import Any

from durable_core.extend.hosts import distribution_of, is_own_file
from durable_local._cache import watch
from durable_local._cache.dependencies import (
    NETWORK,
    UNWATCHED,
    CallInfo,
    Gauges,
    Observed,
    Observer,
    States,
    Work,
)
from durable_local._cache.events import Action, Event, EventReader, Identity
from durable_local._cache.files import keys, places
from durable_local._cache.files.uses import Uses, without_blind_writes

_OPENING = (Action.READ, Action.REPLACE, Action.UPDATE, Action.APPEND)

_lasting_in_process: States = {}
"""What a worker process has reported as `lasting`. It must report that again in each call."""
os.register_at_fork(after_in_child=_lasting_in_process.clear)


class FileObserver(Observer):
    def __init__(
        self, call: CallInfo, fn: Callable[[Any], Any], reader: EventReader | None = None
    ) -> None:
        super().__init__(call, fn)
        self._reader = reader or watch.open_reader(call)
        self._lasting: States = _lasting_in_process if call.workers == "processes" else {}
        self._unreported = dict(self._lasting)
        self._is_elsewhere = os.uname().nodename != call.machine
        self._before_item: list[Event] = []
        """What has happened outside any item, such as loading the function."""

    def begin_item(self, work: Work) -> None:
        events = self._reader.take()
        # Between the items of an inner call, it is the outer item that runs.
        if self.call.workers != "threads" or not self.call.is_nested:
            self._before_item += events

    def gauges(self) -> Gauges | None:
        if self._before_item or self._unreported:
            return None
        return self._reader.gauges()

    def end_quiet_items(self, work: Work, observed: Observed) -> None:
        observed.is_unwatched = not self._reader.sees_everything

    def held(self) -> States:
        events = self._reader.peek()
        if not events and not self._before_item:
            return self._lasting.copy()
        # Another observer does the sums, since the item's events must be reported again at its end.
        summing = FileObserver(self.call._replace(workers="threads"), self.fn, self._reader)
        summing._before_item = self._before_item.copy()
        found = Observed()
        summing._report(events, found)
        used = found.on_import | found.concurrent | found.inputs | found.outputs
        return used | summing._lasting | self._lasting

    def end_item(self, work: Work, observed: Observed) -> None:
        observed.is_unwatched = not self._reader.sees_everything
        events = self._reader.take()
        if events or self._before_item:
            self._report(events, observed)
        if self._unreported:
            observed.lasting |= self._unreported
            self._unreported = {}

    def _report(self, events: list[Event], observed: Observed) -> None:
        own = []
        on_import = []
        concurrent = []
        for event in self._before_item:
            if event.is_concurrent:
                concurrent.append(event)
            elif event.action is not Action.STAT or event.path != self.call.folder:
                on_import.append(event)  # A worker's move to the caller's folder is left out.
        self._before_item = []
        for event in events:
            if event.is_importing:
                on_import.append(event)
            elif event.is_concurrent:
                concurrent.append(event)
            else:
                own.append(event)

        self._reduce(own, observed.inputs, observed.outputs)
        self._reduce(on_import, observed.on_import, observed.on_import)
        self._reduce(without_blind_writes(concurrent), observed.concurrent, observed.concurrent)

    def _reduce(self, events: list[Event], inputs: States, outputs: States) -> None:
        """Add the dependencies that some events amount to."""
        if not events:
            return
        uses = Uses()
        inside = os.path.join(self.call.folder, "")
        uses_directory = False
        has_relative_path = False
        for reported in events:
            event = self._screen(reported, uses)
            if event is not None:
                uses.add(event)
                has_relative_path |= event.is_relative
                # A path inside the working directory may well have been made from it.
                uses_directory |= event.is_relative or event.path.startswith(inside)

        found_inputs, found_outputs = uses.to_states(Identity.of)
        if self._is_elsewhere:
            for key, state in found_inputs.items():
                if state == keys.MISSING:  # The caller might not see it appear.
                    found_inputs[key] = keys.ELSEWHERE
        if any(event.action is Action.START_PROGRAM for event in events):
            inputs[keys.STARTED_PROGRAM] = ""
        if uses_directory:
            inputs[keys.WORKING_DIRECTORY] = self.call.folder
        if has_relative_path and self.call.workers == "dask" and not self._shares_directory():
            self._note_lasting(f"{UNWATCHED}:uses relative paths in another working directory", "")
        inputs |= found_inputs
        outputs |= found_outputs

    def _screen(self, event: Event, uses: Uses) -> Event | None:
        """Return the event if it is about a data file. Otherwise note what it stands for."""
        if event.action is Action.NETWORK:
            self._note_network(event.path, event)
            return None
        if event.action is Action.UNSEEN:
            self._note_lasting(f"{UNWATCHED}:{event.path}", "")
            return None

        path = _tidy(event.path)
        if path is not event.path or event.target:
            event = event._replace(path=path, target=event.target and _tidy(event.target))
        place = os.path.normpath(path) if "/.." in path else path
        if event.target and places.never_counts(event.target, self.call.store):
            event = event._replace(target="")
        if places.never_counts(place, self.call.store):
            if event.target:
                return Event(Action.REPLACE, event.target, is_relative=event.is_relative)
            return None
        if places.may_be_installed(place):
            return self._screen_installed(event, place)
        if _opens_stream(event) and not uses.has_made(path):
            self._note_network(path, event)  # Like a socket, it leads to another program.
            return None
        return event

    def _screen_installed(self, event: Event, place: str) -> Event | None:
        is_data = is_own_file(place) or places.is_in_other_environment(place)
        if not is_data:
            distribution = distribution_of(place)
            if distribution is not None:
                self._note_lasting(f"distribution:{distribution.name}", distribution.version)
                return None
            # Some libraries download their data into their own folder, where no record lists it.
            if not places.is_in_site_folder(place) or not os.path.isfile(place):
                return None
        if event.before is not None:
            return event
        # The watcher does not look at such paths, so this is the earliest sighting there is.
        before = Identity.of(event.path, event.action is not Action.STAT_LINK)
        if before is not None and before.changed_ns > event.seen_at_ns > 0:
            return event
        return event._replace(before=before)

    def _note_network(self, address: str, event: Event) -> None:
        if places.is_name_service(address):
            return
        if not any(key.startswith(f"{NETWORK}:") for key in self._lasting):
            used_at = event.seen_at_ns / 1e9 or time.time()
            self._note_lasting(f"{NETWORK}:{address}", str(used_at))

    def _note_lasting(self, key: str, state: str) -> None:
        if key not in self._lasting:
            self._lasting[key] = state
            self._unreported[key] = state

    def _shares_directory(self) -> bool:
        try:
            return os.getcwd() == self.call.folder
        except OSError:
            return False


def _tidy(path: str) -> str:
    """Give a path one spelling. `..` stays, since it means something else after a link."""
    if "/." not in path and "//" not in path and not path.endswith("/"):
        return path
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


def _opens_stream(event: Event) -> bool:
    """Return whether an event opens a FIFO or a disk device, whose content cannot be compared."""
    if event.before is None or event.action not in _OPENING:
        return False
    return stat.S_ISFIFO(event.before.mode) or stat.S_ISBLK(event.before.mode)
