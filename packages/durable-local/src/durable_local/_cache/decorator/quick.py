"""Finds a single call's stored result without setting up a whole call.

Most of a call's time goes on work that comes out the same in each turn of a loop: opening the
table, describing the function, and comparing the settings and the libraries. Here each of these is
kept for as long as a cheap check shows that it is still right:

    what is kept                         for as long as
    the open table                       its file is the same one
    the function's description           `Steadiness` holds
    the dependencies that have held      `_surroundings` returns the same

The result itself is read from the table each time, and files and code are checked each time, by
the usual checkers. Whatever is not a plain hit is left to a *whole call*, which is a map over one
item. That also tells the user the reason for a miss.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from durable_core.extend.hosts import DEFAULT_SERDE, ThisProcess
from durable_local._cache.call_state import samples_given
from durable_local._cache.chains import StoredLinks
from durable_local._cache.checkers import make_checkers
from durable_local._cache.code import facts
from durable_local._cache.dependencies import States, kind_of
from durable_local._cache.files.checker import FileChecker
from durable_local._cache.functions.arguments import Named, Parameters
from durable_local._cache.functions.body import body_of
from durable_local._cache.functions.definition import Definition
from durable_local._cache.lookup import MISSING as MISSING
from durable_local._cache.messages import count_hit, has_shown_calls
from durable_local._cache.nesting import OuterItems
from durable_local._cache.options import CacheOptions, read_options
from durable_local._cache.reports import Report
from durable_local._cache.running import is_async, item_threads
from durable_local._cache.session import describe_call
from durable_local._cache.surroundings import keys
from durable_local._cache.surroundings.settings import raw_settings
from durable_local._cache.table import Entry, Row, Table, kept_table
from durable_local._cache.tasks import EqualItems
from durable_local._cache.validity import Validator
from durable_local._changes.description import Description
from durable_local._changes.names import name_of, short_name
from durable_local._changes.plain_items import encode_plain
from durable_local._changes.steady import Steadiness
from durable_parallel import Processes

# `_surroundings` shows every change to a dependency of these kinds.
_SURROUNDINGS_KINDS = frozenset(
    {keys.VARIABLE, keys.SETTING, kind_of(keys.ENVIRONMENT), kind_of(keys.ARGUMENTS)}
    | {facts.DISTRIBUTION}
)
_NO_LIBRARY_SETTINGS = (keys.LIBRARY_SETTINGS, "[false, {}]")
"""A worker process starts with the libraries' defaults, whatever the caller's settings are."""
_MAX_DESCRIPTIONS = 64
_MAX_CHAINS = 256


class QuickHits:
    """What this process keeps between the calls of one cached function."""

    def __init__(self, definition: Definition) -> None:
        self.options = read_options(**definition.given_options)
        self._fn = definition.fn
        self._wrapper = definition.wrapper
        self._label = short_name(name_of(definition.fn))
        self._lock = threading.Lock()
        self._parameters: tuple[list[Any], Parameters] | None = None
        self._descriptions: dict[tuple[str, ...], tuple[Description, Steadiness]] = {}
        """By the names of the arguments that are bound."""
        self._surroundings: list[Any] = []
        self._valid_dependencies: set[tuple[str, str]] = set()
        """The dependencies that have been found valid since `_surroundings` last changed."""
        self._left_in_chains: dict[str, set[tuple[str, str]]] = {}
        """By a chain's id, those of its dependencies that were not among the valid ones."""

    def parameters(self) -> Parameters:
        """Return the function's parameters, which a reload or a patch may have changed."""
        sources = _sources_of_signature(self._fn)
        known = self._parameters
        if known is None or list(map(id, known[0])) != list(map(id, sources)):
            known = self._parameters = sources, Parameters(self._fn)
        return known[1]

    def find(self, item: Any, others: Named, options: CacheOptions) -> Any:
        """Return a call's stored result, or MISSING if it takes a whole call to tell."""
        if ThisProcess.is_worker or item_threads:
            return MISSING  # An outer item may have to hear what the result depends on.
        if options.refresh or type(options.workers) is not Processes:
            return MISSING
        if options.progress and not has_shown_calls(self._label):
            return MISSING  # The first few calls print a line, which takes a whole call.
        [encoded_item] = encode_plain([item])
        if encoded_item is None or (others and encode_plain([(item, others)]) == [None]):
            return MISSING
        # A thread that would have to wait, or a signal's handler, makes a whole call instead.
        if not self._lock.acquire(blocking=False):
            return MISSING
        try:
            result = self._find(encoded_item, others, options)
        except OSError:
            return MISSING
        finally:
            self._lock.release()
        if result is not MISSING and options.progress:
            count_hit(self._label)
        return result

    def _find(self, encoded_item: bytes, others: Named, options: CacheOptions) -> Any:
        description = self._describe(others)
        if description is None:
            return MISSING
        version = description.digest_with(others)
        [slot] = EqualItems().keys_for(description, [encoded_item], options.is_batched)
        if (slot, version) in samples_given:
            return MISSING

        folder = os.getcwd()
        table = kept_table(folder, options.store)
        for row in table.find(description.name, [slot], version):
            offset = row.slots.index(slot) if slot in row.slots else -1
            for entry in row.entries:
                if not entry.start <= offset < entry.stop:
                    continue
                if entry.is_sample or row.call_id is not None:
                    return MISSING
                if not self._is_valid(entry, table, folder, description, options):
                    return MISSING
                return _load(table, row, offset)
        return MISSING

    def _describe(self, others: Named) -> Description | None:
        """Return a description with arguments of these names, or None if none can be kept."""
        names = tuple(others)
        if names in self._descriptions:
            description, steadiness = self._descriptions[names]
            if steadiness.holds():
                return description
            if not steadiness.is_known:
                return None
        if len(self._descriptions) >= _MAX_DESCRIPTIONS:
            self._descriptions.clear()

        body = body_of(self._wrapper, dict.fromkeys(names))
        first = Description(body, {}, self.options.ignore)
        steadiness = Steadiness(self._fn, first, (Definition,))
        if steadiness.is_known:
            # Another thread may have changed a value between the two walks.
            second = Description(body, {}, self.options.ignore)
            if second.digest != first.digest or not steadiness.holds():
                return None
        self._descriptions[names] = first, steadiness
        return first if steadiness.is_known else None

    def _is_valid(
        self,
        entry: Entry,
        table: Table,
        folder: str,
        description: Description,
        options: CacheOptions,
    ) -> bool:
        surroundings = _surroundings(folder)
        if surroundings != self._surroundings:
            self._surroundings = surroundings
            self._valid_dependencies = {_NO_LIBRARY_SETTINGS}
            self._left_in_chains.clear()
        unchecked = self._unchecked_states(entry, table)
        if unchecked is None:
            return False
        if not unchecked and options.max_age is None and not options.inputs:
            return True

        # Making the checkers is most of their cost, so we make only those that are needed.
        kinds = set(map(kind_of, unchecked))
        if options.inputs:
            kinds.update(FileChecker.kinds)
        call = describe_call(table, options, options.workers, OuterItems([]), is_async(self._fn))
        checkers = make_checkers(call, table, kinds)
        declared: States = {}
        for checker in checkers:
            if isinstance(checker, FileChecker):
                checker.note_ignored_variables(description.ignored_names)
                declared = checker.declared_states(options.inputs_of(None))
        try:
            validator = Validator(table, options, checkers, options.max_age)
            verdict = validator.judge(entry._replace(states=unchecked, chain=""), declared, None)
            if verdict.refusal is not None:
                return False
            for checker in checkers:
                checker.note_reused(entry.states)
        finally:
            for checker in checkers:
                checker.end_call()

        kept = [pair for pair in unchecked.items() if kind_of(pair[0]) in _SURROUNDINGS_KINDS]
        if kept and _surroundings(folder) == surroundings:
            self._valid_dependencies.update(kept)
        return True

    def _unchecked_states(self, entry: Entry, table: Table) -> States | None:
        """Return the dependencies that are not known to hold, or None if they cannot be listed."""
        in_chain = self._left_in_chains.get(entry.chain)
        if in_chain is None:
            in_chain = _read_chain(entry.chain, table)
            if in_chain is None:
                return None
            if len(self._left_in_chains) >= _MAX_CHAINS:
                self._left_in_chains.clear()
        in_chain = in_chain - self._valid_dependencies
        self._left_in_chains[entry.chain] = in_chain
        pairs = in_chain | (entry.states.items() - self._valid_dependencies)
        states = dict(pairs)
        return states if len(states) == len(pairs) else None  # A key may have two states.


# This state is kept here and not on the functions, so that it is never fingerprinted or pickled.
_by_definition: dict[Definition, QuickHits] = {}
_MAX_FUNCTIONS = 256
os.register_at_fork(after_in_child=_by_definition.clear)


def quick_hits_of(definition: Definition) -> QuickHits:
    """Return this process's state for a cached function, creating it at the first call."""
    quick = _by_definition.get(definition)
    if quick is None:
        if len(_by_definition) >= _MAX_FUNCTIONS:
            _by_definition.clear()
        quick = _by_definition[definition] = QuickHits(definition)
    return quick


def _read_chain(link_id: str, table: Table) -> set[tuple[str, str]] | None:
    """Return a chain's dependencies, or None if a link is missing. A link never gains any."""
    pairs: set[tuple[str, str]] = set()
    links = StoredLinks(table)
    while link_id:
        link = links.read(link_id)
        if link is None:
            return None
        pairs.update(link.lasting.items(), link.maybe_kept.items())
        link_id = link.previous
    return pairs


def _load(table: Table, row: Row, offset: int) -> Any:
    try:
        report = Report.unpack(table.storage.read(DEFAULT_SERDE, row.report), with_parts=False)
        result = report.values[offset]
        if type(result) is tuple:
            result = report.unpickle(offset)
    except Exception:
        return MISSING
    table.note_use(row)
    table.save_uses()
    return result


def _surroundings(folder: str) -> list[Any]:
    """Return values that differ once the environment, a setting or an installed version does."""
    variables = getattr(os.environ, "_data", os.environ)  # Decoding them all would be slow.
    values = [folder, variables.copy(), list(sys.argv), raw_settings(), sys.path.copy()]
    for entry in sys.path:
        # Installing a distribution adds a folder to one of these, and so changes its time.
        if os.access(entry or ".", os.F_OK):
            values.append(os.stat(entry or ".").st_ctime_ns)
    return values


def _sources_of_signature(fn: Callable[..., Any]) -> list[Any]:
    """Return the objects that a function's parameters and their defaults are read from."""
    sources = [getattr(fn, name, None) for name in ("__code__", "__defaults__", "__signature__")]
    sources += (getattr(fn, "__kwdefaults__", None) or {}).values()
    return sources
