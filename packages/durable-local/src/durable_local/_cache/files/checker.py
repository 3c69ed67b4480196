"""The checker for files, folders, links and the working directory."""

import os
import stat
from collections.abc import Sequence

from durable_local._cache.dependencies import CallInfo, Checker, Observed, States
from durable_local._cache.files import keys, write_order
from durable_local._cache.files.disk import (
    EXACT,
    LINKED_FOLDER,
    TIMED,
    Disk,
    Names,
    facts_of,
    type_of,
)
from durable_local._cache.files.outputs import Outputs
from durable_local._cache.files.patterns import Declared, Ignored
from durable_local._cache.files.questions import Code, Questions, questions_of
from durable_local._cache.files.settling import Settler, count_tests_as_reads
from durable_local._cache.files.sightings import MARK, Sighting
from durable_local._cache.files.write_order import Write, WriteOrder
from durable_local._cache.table import Table
from durable_local._changes.description import Description
from durable_local._changes.names import short_path

_MAX_SETTLED_FOR_WORKERS = 20_000
_settled_for_workers: dict[tuple[str, str, Questions], str] = {}
"""A warm worker reports its lasting sightings again in each call. The file may since have been
rewritten with the same bytes, and then only this still tells what the worker saw."""


class FileChecker(Checker):
    kinds = (*keys.PATH_KINDS, keys.DIRECTORY, keys.DECLARED)

    def __init__(self, call: CallInfo, table: Table) -> None:
        self.code_in_items: list[Code] = []
        """The code that items bring along, which may ask about files as the function's does."""
        self._call = call
        self._disk = Disk(table)
        self._ignored = Ignored(call)
        self._declared = Declared(call, self._disk, self._ignored)
        self._settler = Settler(self._disk, table)
        self._outputs = Outputs(self._disk, table, call.id)
        self.write_order = WriteOrder(self._is_in_place)
        self._questions: dict[tuple[int, int], Questions] = {}

    def declared_states(self, entries: tuple[str, ...]) -> States:
        """Return the present state of some entries of `inputs`."""
        return {f"{keys.DECLARED}:{entry}": self._declared.state_of(entry) for entry in entries}

    def note_ignored_variables(self, names: set[str]) -> None:
        """Hear which entries of `ignore` name variables or parameters, and so are no paths."""
        self._ignored.leave_out(names)

    def note_items(self, item_keys: list[bytes]) -> None:
        """Hear of the call's next items, before they are looked up."""
        self._outputs.items.add(item_keys)

    def note_writes(self, indexes: Sequence[int], states: States, is_reused: bool) -> bool:
        """Hear of the states of some items of the call. Return whether any may be a write."""
        has_write = False
        for key, state in states.items():
            kind, _, path = key.partition(":")
            if kind not in write_order.KINDS or self._ignored.covers(path):
                continue
            has_write = True
            is_covered = False
            if is_reused and kind == keys.OUTPUT:
                is_covered = self._outputs.is_covered(path, state, max(indexes))
            self.write_order.add(Write(kind, path, state, indexes, is_reused, is_covered))
        return has_write

    def look_afresh(self) -> None:
        """Forget how files were found, since the program may have written them meanwhile."""
        self._disk.look_afresh()
        self._declared.look_afresh()
        self._questions.clear()

    def why_changed(self, key: str, state: str) -> str | None:
        kind, _, name = key.partition(":")
        if kind == keys.DIRECTORY:
            return None if state == self._call.folder else "the working directory changed"
        if kind == keys.DECLARED:
            return None if state == self._declared.state_of(name) else f"{name} changed"
        if self._ignored.covers(name):
            return None
        # The path is looked at even for a state that cannot hold. If the item then rewrites the
        # file, we know what it held before.
        if self._holds(kind, name, state) and state != keys.UNSTEADY:
            return None
        return self._explain(kind, name, state)

    def review(self, observed: Observed, description: Description) -> None:
        questions = self._questions_of(description)
        if questions.asks_for_directory:
            observed.inputs[keys.WORKING_DIRECTORY] = self._call.folder
        all_states = (observed.inputs, observed.outputs, observed.lasting, observed.maybe_kept)
        for states in all_states:
            if states.pop(keys.STARTED_PROGRAM, None) is not None:
                questions = questions._replace(only_tests_existence=False, uses_only_content=False)

        if observed.is_unwatched:
            for states in all_states:
                count_tests_as_reads(states, questions)

        self._disk.look_afresh()
        settled: dict[tuple[str, str], str] = {}
        for states in all_states:
            for key, reported in states.items():
                is_removal = reported == keys.MISSING and key.startswith(f"{keys.OUTPUT}:")
                if not reported.startswith(MARK) and not is_removal:
                    continue
                state = settled.get((key, reported))
                if state is None and states is observed.lasting:
                    state = _settled_for_workers.get((key, reported, questions))
                if state is None:
                    state = settled[key, reported] = self._settle(key, reported, questions)
                if states is observed.lasting and not is_removal:
                    if len(_settled_for_workers) >= _MAX_SETTLED_FOR_WORKERS:
                        _settled_for_workers.clear()
                    _settled_for_workers[key, reported, questions] = state
                states[key] = state

    def note_reused(self, states: States) -> None:
        for key, state in states.items():
            kind, _, path = key.partition(":")
            if kind == keys.OUTPUT:
                self._outputs.note_reused(path, state)
                if self._call.is_nested:
                    # The outer item depends on what this call leaves, whichever item wrote that.
                    states[key] = self._outputs.present_state(path)

    def end_call(self) -> None:
        self._outputs.end_call(self.write_order)
        self._disk.hashes.save()

    def _is_in_place(self, write: Write) -> bool:
        self._disk.look_afresh()
        if write.kind == keys.OUTPUT and (write.is_covered or not write.is_reused):
            return self._outputs.has_own_content(write.path, write.state)
        return self._holds(write.kind, write.path, write.state)

    def _settle(self, key: str, state: str, questions: Questions) -> str:
        kind, _, path = key.partition(":")
        if kind not in keys.PATH_KINDS:
            return state
        if kind == keys.OUTPUT:
            return self._outputs.settle(path, state)
        return self._settler.settle(kind, path, Sighting.from_state(state), questions)

    def _questions_of(self, description: Description) -> Questions:
        # joblib hands out its tasks as the call goes on, so the items' code can grow.
        size = sum(
            len(code.attribute_names) + len(code.global_names) for code in self.code_in_items
        )
        key = (id(description), size)
        if key not in self._questions:
            self._questions[key] = questions_of(description, *self.code_in_items)
        return self._questions[key]

    def _holds(self, kind: str, path: str, state: str) -> bool:
        if kind == keys.OUTPUT:
            return self._outputs.holds(path, state)
        if kind == keys.LISTING:
            return self._is_listing_same(path, state)
        if kind == keys.LOG:
            return self._begins_the_same(path, state)

        identity = self._disk.identity(path, follow_links=kind != keys.LINK)
        if state == keys.MISSING_OR_EMPTY:
            return identity is None or identity.size == 0
        if state.startswith((TIMED, EXACT)):
            precision, facts, state = state.split(" ", 2)
            if identity is None or facts_of(identity, precision) != facts:
                return False
        if kind == keys.LINK:
            return self._disk.link(path) == state
        if state.startswith(LINKED_FOLDER):
            is_folder = type_of(identity) == keys.FOLDER
            return is_folder and LINKED_FOLDER + self._disk.real_path(path) == state
        if kind == keys.STATUS or state == keys.MISSING:
            return type_of(identity) == state
        return self._disk.content(path) == state

    def _is_listing_same(self, path: str, state: str) -> bool:
        present_state, names = self._disk.listing(path)
        self._settler.note_listing(path, present_state)
        if present_state == state:
            return True
        if self._ignored.is_empty or not present_state.startswith("#"):
            return False
        earlier_names = self._settler.names_of(state)
        if earlier_names is None:
            return False
        return self._counted(path, earlier_names) == self._counted(path, names)

    def _counted(self, folder: str, names: Names) -> Names:
        return [name for name in names if not self._ignored.covers(os.path.join(folder, name))]

    def _begins_the_same(self, path: str, state: str) -> bool:
        identity = self._disk.identity(path)
        size, _, beginning = state.partition(" ")
        if identity is None or not stat.S_ISREG(identity.mode) or not size.isdigit():
            return type_of(identity) == state
        if identity.size < int(size):
            return False
        return self._disk.hashes.beginning(path, identity, int(size)) == beginning

    def _explain(self, kind: str, path: str, state: str) -> str:
        name = short_path(path, self._call.folder)
        if path == self._call.folder:
            name = "the working directory"
        if state == keys.ELSEWHERE:
            return f"{name} was missing on another machine"
        if kind == keys.OUTPUT and self._outputs.is_of_other_items(path, state):
            return f"{name} was overwritten in a call with other items"
        if state.startswith(keys.UNSTEADY):
            return f"{name} changed while it was in use"
        if self._disk.identity(path, follow_links=kind != keys.LINK) is None:
            return f"{name} is missing"
        if state.startswith(keys.MISSING):
            return f"{name} has appeared"
        if kind == keys.LISTING:
            return f"the names in {name} changed"
        return f"{name} changed"
