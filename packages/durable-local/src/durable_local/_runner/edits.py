"""Finds the stored steps at whose positions an edit may have put other steps.

A step that has no name, or shares one, is known only by its position. So are the other operations
that have a result, which are all called steps here. Say that a run stored `charge`, and that the
fix puts `look_up` before it:

    position   stored    today      what would happen
    step#1     charge    look_up    it gets the result of `charge`
    step#2               charge     it runs a second time

So edit_replays.py first replays the handler against the history as it would be. Here each step
that it reaches is compared with the `Step` fact at its position.

Some stored steps can be reached only once something new has run, as in the loop over an `imap`
whose window is retried. The real invocation compares those as it meets them, and fails the run.

Bound values may differ harmlessly, as a temporary folder does. They count only in a *strict* check,
which is for a retry or for code that is known to have changed. Otherwise only other code counts,
or a stored step that turns up at another position.

Even a strict check lets a value differ if nothing has been edited, one more replay shows that the
handler makes that value anew each time, and it does not tell the steps of a loop apart.

A step that has a name may be edited freely. If it shares that name, it is refused only for a value
that is the same in two replays of today's code, and is not the stored one, or if its code
has gone to another of those steps.

A large value that there was no time to read may have changed, so a strict check refuses its step.

A callback's values are all the simple variables of the code that creates it. Most have nothing to
do with it, so only the stable ones that tell it from the other callbacks of its group count.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from durable_core import Blobs
from durable_core.extend.hosts import Failure, Kinds, Record, StepDigest, StoredStep, wire_name
from durable_core.service import Operation
from durable_local._runner.edit_replays import ReachedStep, TodaysSteps
from durable_local._runner.namesakes import GroupSummary, Namesakes, group_of
from durable_local._runner.settings import Handler
from durable_local._service.execution import Execution


class StepComparison:
    """Compares the steps that an execution knows only by position with those of today's handler."""

    def __init__(
        self, execution: Execution, before: Execution, handler: Handler, folder: Blobs | None
    ) -> None:
        """Replay the user's handler, once or twice, without running any step.

        For a retry, `execution` lacks the operations that the retry removes, and `before` has them.
        """
        self._execution = execution
        self._before = before
        self.differing_variables: list[str] = []
        """The names of the differing values for which `find_edited` has returned a step."""
        self.unread_variables: list[str] = []
        """The names of the values, too large to read, for which it has returned a step."""
        self._facts = {
            id: StoredStep.read(facts["Step"])
            for id, facts in execution.facts.items()
            if "Step" in facts and id in execution.operations
        }
        self._kept = [id for id, operation in execution.operations.items() if _is_kept(operation)]
        self._today = TodaysSteps(execution, self._facts, handler, folder)
        self._reached = self._today.reached
        self._mismatches: list[str] = []
        if self._kept:
            self._today.replay_handler()
        if self._today.has_ended:
            self._mismatches.extend(self._abandoned_invokes())
        self._choose_steps()
        reached_before = len(self._reached)
        steps = [id for id in self._compared if not self._holds_steps(id)]
        self._today.replay_finished_contexts(steps)
        self._mismatches.extend(self._today.mismatches)
        if len(self._reached) > reached_before:
            self._choose_steps()

        # One step may count its calls in `client.count`, and the next one only hold that client.
        self._changed_fields: set[str] = set()
        for stored in self._facts.values():
            self._changed_fields.update(name for name in stored.changed_names if "." in name)
        self._stored_groups: defaultdict[str, list[StoredStep]] = defaultdict(list)
        for id, stored in self._facts.items():
            self._stored_groups[group_of(execution.path(id))].append(stored)
        self._todays_groups: defaultdict[str, list[StepDigest]] = defaultdict(list)
        for identity, digest in self._reached.values():
            self._todays_groups[group_of(identity.path)].append(digest)
        self._summaries: dict[str, GroupSummary] = {}

    def find_edited(self, is_strict: bool, is_unchanged: bool) -> set[str]:
        """Return the ids of the stored operations that today's code does not have in place.

        A stored step is *confirmed* if today's at its position has the same code and values. It is
        *unconfirmed* if it was not reached, or differs in a way that is allowed. An unconfirmed one
        still counts as edited if today's code has it at another position.

        `is_unchanged` says that nothing is known to have been edited.
        """
        edited_ids = set(self._mismatches) if is_strict else set()
        edited_ids |= self._with_displaced_code()
        if is_strict and not is_unchanged:
            edited_ids |= self._indistinct_callbacks()
        unconfirmed: dict[str, StoredStep] = {}
        confirmed = set()
        for id in self._compared:
            stored = self._facts.get(id)
            if stored is None:
                continue
            if id not in self._reached:
                if self._is_unnamed(id):
                    unconfirmed[id] = stored
                continue
            today = self._reached[id].digest
            if not self._is_code_allowed(id, is_strict):
                edited_ids.add(id)
            elif is_strict and (names := self._differing_values(id, is_unchanged)):
                edited_ids.add(id)
                self.differing_variables += names
            elif is_strict and (names := self._unread_values(id)):
                edited_ids.add(id)
                self.unread_variables += names
            elif today.code == stored.code and not today.differences(stored):
                confirmed.add(id)
            elif self._is_unnamed(id) or self._stable_differences(id):
                unconfirmed[id] = stored
        return edited_ids | self._moved(unconfirmed, confirmed)

    def _abandoned_invokes(self) -> Iterable[str]:
        """Yield the invokes that the retry would continue, but that today's code has dropped."""
        for id in self._kept:
            operation = self._execution.operations[id]
            is_reopened = operation["Status"] != self._before.operations[id]["Status"]
            is_invoke = operation.get("SubType") == Kinds.INVOKE.subtype
            if is_invoke and is_reopened and id not in self._reached:
                yield id

    def _choose_steps(self) -> None:
        """Find the kept operations that are known only by position, as far as replay has shown."""
        todays = [(identity, digest.code) for identity, digest in self._reached.values()]
        self._namesakes = Namesakes(self._before, todays)
        self._compared = [
            id for id in self._kept if self._is_unnamed(id) or self._namesakes.is_repeated(id)
        ]
        operations = self._execution.operations
        self._parents = {operation.get("ParentId") for operation in operations.values()}

    def _is_unnamed(self, id: str) -> bool:
        operations = self._execution.operations
        parent = operations.get(operations[id].get("ParentId", ""))
        if parent is not None and parent.get("SubType") == Kinds.WAIT_FOR_CALLBACK.subtype:
            # The names inside are made by the SDK, and the submitter stands for the whole.
            return operations[id]["Type"] == "STEP" and not parent.get("Name")
        return not operations[id].get("Name")

    def _holds_steps(self, id: str) -> bool:
        """Return whether this is a map, or a context with operations that can be compared."""
        is_map = self._execution.operations[id].get("SubType") == Kinds.MAP.subtype
        return is_map or id in self._parents

    def _is_code_allowed(self, id: str, is_strict: bool) -> bool:
        """Return whether today's code at a position may be that of the stored operation."""
        stored = self._facts[id]
        today = self._reached[id].digest
        operation = self._execution.operations[id]
        if today.has_code_of(stored, is_strict):
            return True
        if operation.get("SubType") == Kinds.MAP.subtype:
            # Editing its function is the usual fix for a map that has failed items.
            is_being_fixed = operation["Status"] != "SUCCEEDED"
            is_same_function = today.has_name_of(stored) and (is_being_fixed or not today.is_lambda)
            return is_same_function or not is_strict
        if self._holds_steps(id):
            return True
        if self._is_unnamed(id):
            return False
        if operation["Type"] == "CHAINED_INVOKE" or operation.get("SubType") == Kinds.SPAWN.subtype:
            return not is_strict
        return True

    def _is_callback(self, id: str) -> bool:
        return self._reached[id].identity.kind == Kinds.CALLBACK

    def _do_values_count(self, id: str) -> bool:
        """Return False for a lone context, which is compared by the operations in it."""
        return not self._holds_steps(id) or self._namesakes.is_repeated(id)

    def _unread_values(self, id: str) -> list[str]:
        """Return the names of the stored values that count, but that cannot be compared."""
        if not self._do_values_count(id):
            return []
        return self._facts[id].unread_names(self._changed_fields)

    def _with_displaced_code(self) -> set[str]:
        """Return the steps whose code has left its position, and is new at another in the group."""
        changed_ids = set()
        arrived = set()
        for id, (identity, digest) in self._reached.items():
            if id not in self._facts or self._facts[id].code != digest.code:
                changed_ids.add(id)
                arrived.add((group_of(identity.path), digest.code))
        displaced = set()
        for id in changed_ids.intersection(self._compared, self._facts):
            group = group_of(self._execution.path(id))
            if (group, self._facts[id].code) in arrived and not self._holds_steps(id):
                displaced.add(id)
        return displaced

    def _indistinct_callbacks(self) -> set[str]:
        """Return the unnamed callbacks that could change places with another, and show no sign."""
        ids_by_site: defaultdict[Hashable, list[str]] = defaultdict(list)
        for id, (identity, digest) in self._reached.items():
            if self._is_callback(id) and not identity.name:
                ids_by_site[group_of(identity.path), digest.code].append(id)
        indistinct: set[str] = set()
        for ids in ids_by_site.values():
            if len(ids) > 1:
                values = {id: self._stable_values(id) for id in ids}
                counts = Counter(values.values())
                indistinct.update(id for id in ids if counts[values[id]] > 1)
        return indistinct.intersection(self._compared, self._facts)

    def _stable_values(self, id: str) -> Hashable:
        """Return the names and digests of a step's values that are the same in two replays."""
        again = self._today.values_in_another_replay(id) or {}
        return frozenset(self._reached[id].digest.values.items() & again.items())

    def _differing_values(self, id: str, is_unchanged: bool) -> list[str]:
        """Return the names of the bound values which show, or may hide, that it is another step."""
        if not self._do_values_count(id):
            return []
        if self._is_callback(id) or not self._is_unnamed(id):
            return self._stable_differences(id)
        stored = self._facts[id]
        today = self._reached[id].digest
        names = today.differences(stored, self._changed_fields)
        if is_unchanged:
            names = [name for name in names if not self._is_made_anew(id, name)]
        return names + self._summary_of(id).unreadable_differences(today)

    def _stable_differences(self, id: str) -> list[str]:
        """Return the values that are the same in two replays, and differ from the stored ones."""
        stored = self._facts[id]
        today = self._reached[id].digest
        names = today.differences(stored, self._changed_fields)
        summary = self._summary_of(id)
        lost = []
        if self._is_callback(id):
            in_both = stored.values.keys() & today.values.keys()
            names = [name for name in names if name in in_both and not summary.is_common(name)]
        elif not today.has_code_of(stored):  # An edit may bind other variables.
            dropped = [name for name in names if name not in today.values]
            lost = [name for name in dropped if summary.has_lost(name, stored, today)]
            names = [name for name in names if name in today.values]
        if not names:
            return lost
        again = self._today.values_in_another_replay(id)
        if again is None:
            return lost + names  # Nothing shows that they are made anew.
        return lost + [name for name in names if again.get(name) == today.values.get(name)]

    def _is_made_anew(self, id: str, name: str) -> bool:
        """Return whether a value differs in each invocation, and does not tell steps apart."""
        today = self._reached[id].digest
        if not today.is_scalar(name) or not self._summary_of(id).is_common(name):
            return False
        again = self._today.values_in_another_replay(id)
        return again is not None and again.get(name) != today.values[name]

    def _summary_of(self, id: str) -> GroupSummary:
        group = group_of(self._execution.path(id))
        if group not in self._summaries:
            summary = GroupSummary(self._stored_groups[group], self._todays_groups[group])
            self._summaries[group] = summary
        return self._summaries[group]

    def shifted_without_digests(self, has_code_changed: bool) -> set[str]:
        """Return the ids of the steps with no digest, if there is a sign that they have shifted.

        This is for the runs of release 1476b17 and earlier ones, which stored no digests.

        One sign is a known edit to the code. The other is that the place of an operation which
        the retry takes out of `before` has gone to another step.
        """
        before = self._before
        without_digests = {
            id
            for id in self._kept
            if id not in self._facts and _is_unnamed_step(self._execution.operations[id])
        }
        if has_code_changed:
            return without_digests
        shifted_contexts = set()
        for id, today in self._reached.items():
            was_removed = id in before.operations and id not in self._execution.operations
            is_step = today.identity.kind == Kinds.STEP
            if was_removed and is_step and _was_another(before.operations[id], today):
                shifted_contexts.add(_context_of(today.identity.path))
        path_of = self._execution.path
        return {id for id in without_digests if _context_of(path_of(id)) in shifted_contexts}

    def unreached(self) -> frozenset[str]:
        """Return the ids of the steps to compare that replay cannot reach until more has run."""
        return frozenset(
            id
            for id in self._compared
            if id in self._facts and id not in self._reached and not self._holds_steps(id)
        )

    def todays_facts(self) -> dict[str, str]:
        """Return, by id, the `Step` facts that would make the stored steps count as today's."""
        facts = {}
        for id in self._compared:
            if id not in self._reached:
                continue
            stored = self._facts.get(id)
            fact = self._reached[id].digest.fact_in_place_of(stored)
            if StoredStep.read(fact) != stored:
                facts[id] = fact
        return facts

    def _moved(self, unconfirmed: dict[str, StoredStep], confirmed: set[str]) -> set[str]:
        """Return the unconfirmed steps that today's code has elsewhere in their context."""
        elsewhere = set()
        for id, (identity, digest) in self._reached.items():
            if id not in confirmed:
                elsewhere.add(_signature(identity.path, digest.code, digest.values))
        path_of = self._execution.path
        return {
            id
            for id, stored in unconfirmed.items()
            if _signature(path_of(id), stored.code, stored.values) in elsewhere
        }


def _is_unnamed_step(operation: Operation) -> bool:
    is_step = operation.get("SubType") == Kinds.STEP.subtype
    return is_step and operation["Status"] == "SUCCEEDED" and not operation.get("Name")


def _is_kept(operation: Operation) -> bool:
    """Return whether today's operation at this position would be handed a stored result."""
    subtype = operation.get("SubType")
    if subtype in (Kinds.STEP.subtype, Kinds.CONDITION.subtype, Kinds.CHILD.subtype):
        return operation["Status"] == "SUCCEEDED"
    if subtype in (Kinds.INVOKE.subtype, Kinds.SPAWN.subtype, Kinds.CALLBACK.subtype):
        return operation["Status"] in ("STARTED", "SUCCEEDED")
    return subtype == Kinds.MAP.subtype and not operation.get("Name")


def _signature(path: str, code: str, values: dict[str, str]) -> Hashable:
    """Return what stays the same when a step moves within its context."""
    return _context_of(path), group_of(path), code, frozenset(values.items())


def _context_of(path: str) -> str:
    return path.rpartition("/")[0]


def _was_another(operation: Operation, today: ReachedStep) -> bool:
    """Return whether a record's kind, name or traceback shows that it is not of today's step."""
    if operation.get("SubType") != Kinds.STEP.subtype:
        return True
    if (operation.get("Name") or None) != wire_name(today.identity.name):
        return True
    error = Record(operation).error
    function = today.digest.function_name
    if today.identity.name or not error or not function:
        return False
    trace = Failure.from_wire(error).stack_trace
    return 'File "' in trace and f", in {function}\n" not in trace
