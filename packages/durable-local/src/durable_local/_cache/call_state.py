"""What looking results up and storing them have in common, during one call."""

from collections import Counter
from collections.abc import Iterable

from durable_local._cache.checkers import make_checkers
from durable_local._cache.dependencies import CallInfo
from durable_local._cache.files.checker import FileChecker
from durable_local._cache.nesting import OuterItems
from durable_local._cache.options import CacheOptions
from durable_local._cache.table import Entry, Table
from durable_local._cache.tally import Tally
from durable_local._cache.tasks import Tasks
from durable_local._cache.validity import Validator, uncheckable_in

samples_given: Counter[tuple[bytes, str]] = Counter()
"""For each key and version, how many random samples this process has been given."""


class CallState:
    def __init__(
        self, table: Table, options: CacheOptions, info: CallInfo, outer: OuterItems
    ) -> None:
        self.table = table
        self.options = options
        self.info = info
        self.outer = outer
        self.tally = Tally()
        self.checkers = make_checkers(info, table)
        [self.files] = [checker for checker in self.checkers if isinstance(checker, FileChecker)]
        self.validator = Validator(table, options, self.checkers, info.age_limit)
        self.is_recorded = False
        """Whether the table knows of this call, which it needs to for results from the network."""

    def recorded_id(self) -> str:
        if not self.is_recorded:
            self.table.begin_call(self.info.id)
            self.is_recorded = True
        return self.info.id

    def hand_out(self, tasks: Tasks, positions: Iterable[int], entry: Entry) -> None:
        """Note that the program is given some results of one entry, whether stored or new."""
        if entry.is_sample:
            for position in positions:
                samples_given[tasks.keys[position], tasks.functions[position].version] += 1
        if self.outer:
            states = self.validator.states_of_chain(entry.chain) | entry.states
            self.outer.count(states | entry.declared, entry.is_sample)
            fetched_at = uncheckable_in(states).fetched_at
            self.outer.count_age(min(entry.computed_at, fetched_at), self.options.max_age)
