"""A worker's side of `variables`: it makes its own modules' variables equal to the parent's.

For each variable whose fingerprint differs, the first of these that works is taken:

1. Import the modules whose code the parent's value holds. A registry is then filled as it was in
   the parent, even with functions that could never be pickled.
2. Replace the value with a copy of the parent's, unless it holds a weak container.
3. Do all this for each of its parts. A client or a cache among them stays the worker's own.

Say `labels.label` is a `singledispatch` function, for which `plugin` has registered `int`, and the
script has registered `float`. The worker imports `plugin`, and still differs. The function's pickle
is only its name, so there is no copy to take. Of its parts, only the entry for `float` differs, so
the worker asks for that one and registers it.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from durable_core.extend.fingerprints import Variable, weak_base_of
from durable_core.extend.operations import class_name, is_users_own
from durable_parallel._wire.caches import contents_of, stale_caches
from durable_parallel._wire.generators import generator_of
from durable_parallel._wire.messages import Route, Unfollowable, VariableReply
from durable_parallel._wire.parts import (
    MISSING,
    EntryName,
    Registration,
    WeakEntry,
    dispatcher_of,
    fingerprint_of,
    is_ordered_by_insertion,
    parts_of,
    put_in_order,
    set_variable,
    strong_fingerprint_of,
    value_of,
    writer_of_part,
)

_MAX_DEPTH = 8
_PLAIN_DATA = (int, float, str, bytes, list, tuple)

_Write = Callable[[Any], None]


class _Change(NamedTuple):
    """One write and how to undo it. It also keeps alive what is written to a weak container."""

    write: _Write
    before: Any
    after: Any


class _Plan:
    """The changes that make one variable equal to the parent's, whose fingerprint is `wanted`."""

    def __init__(self, variable: Variable, wanted: str) -> None:
        self.variable = variable
        self.wanted = wanted
        self.changes: list[_Change] = []
        self.is_reusable = True
        """Whether it is right for any later batch in which the parent has the same fingerprint."""


class Follower:
    """Keeps a worker's variables equal to the parent's.

    A change that an item makes to a value lasts until the parent's value changes.
    """

    def __init__(self, ask: Callable[[Variable, Route], VariableReply]) -> None:
        self._ask = ask
        self._plans: dict[Variable, _Plan] = {}
        self._applied: list[_Plan] = []
        """The plans of this batch that have changed something, oldest first."""
        self._module_count = 0
        self._changed: set[Variable] = set()
        """The variables that have changed since the caches were last checked."""
        self._ever_changed: set[Variable] = set()

    def undo(self) -> None:
        """Put the worker's own values back, since the parent may have taken a patch off again."""
        while self._applied:
            for change in reversed(self._applied.pop().changes):
                change.write(change.before)

    def follow(self, variables: Sequence[tuple[Variable, str]]) -> None:
        """Make variables equal to the parent's, given its fingerprint of each."""
        # An import may change another module's variable, so the imports come first.
        for variable, _ in variables:
            import_module(variable.module)
        self._repair_after_imports()
        new_variables = [variable for variable, _ in variables if variable not in self._plans]
        for variable, wanted in variables:
            self._follow_variable(variable, wanted)
        self._repair_after_imports()
        if self._changed:
            # A cache that only an earlier batch has reached may be used again by a later one.
            self._clear_stale_caches(list(self._plans), self._changed)
        if self._ever_changed:
            # An import may have filled a cache that is only now reached for the first time.
            self._clear_stale_caches(new_variables, self._ever_changed)
        self._ever_changed |= self._changed
        self._changed.clear()

    def _clear_stale_caches(self, variables: list[Variable], changed: set[Variable]) -> None:
        """Clear the caches that rest on `changed`, unless the parent has the same entries."""
        values = {}
        for variable in variables:
            owner = variable.find_owner()
            if owner is not None:
                values[variable] = value_of(owner, variable.name)
        variables_by_id = {id(value): variable for variable, value in values.items()}
        for cached in stale_caches(values.values(), changed):
            if id(cached) in variables_by_id:
                reply = self._ask(variables_by_id[id(cached)], ())
                if reply.cache_fingerprint == fingerprint_of(contents_of(cached)):
                    continue
            cached.cache_clear()

    def _follow_variable(self, variable: Variable, wanted: str) -> None:
        earlier = self._plans.get(variable)
        if earlier is not None and earlier.wanted == wanted:
            plan = earlier
            if not plan.is_reusable:
                plan = self._make_plan(variable, wanted)
        else:
            plan = self._make_plan(variable, wanted)
            if earlier is not None or plan.changes:
                self._changed.add(variable)
        self._apply(plan)

    def may_need_repair(self) -> bool:
        """Return whether an import may have changed a variable since `follow` was last called."""
        return bool(self._applied) and len(sys.modules) != self._module_count

    def _repair_after_imports(self) -> None:
        """Follow the copied variables again, if one of the user's modules was imported since.

        The copy of a registry already holds what a plugin adds. Importing the plugin afterwards,
        say to load an item, would add that a second time.
        """
        while self._has_imported_own_module():
            for plan in self._applied.copy():
                owner = plan.variable.find_owner()
                if generator_of(value_of(owner, plan.variable.name)) is None:
                    self._apply(self._make_plan(plan.variable, plan.wanted, is_repair=True))

    def _has_imported_own_module(self) -> bool:
        count_before = self._module_count
        self._module_count = len(sys.modules)
        if not self._applied or self._module_count == count_before:
            return False
        return any(is_users_own(name) for name in list(sys.modules)[count_before:])

    def _make_plan(self, variable: Variable, wanted: str, is_repair: bool = False) -> _Plan:
        plan = _Plan(variable, wanted)
        owner = variable.find_owner()
        if owner is not None:
            read = partial(value_of, owner, variable.name)
            self._compare(plan, (), wanted, read, partial(set_variable, owner, variable.name))
        if not is_repair:
            self._plans[variable] = plan
        elif plan.changes:
            self._plans[variable].is_reusable = False
        return plan

    def _apply(self, plan: _Plan) -> None:
        if plan.changes:
            self._applied.append(plan)
        for change in plan.changes:
            change.write(change.after)

    def _compare(
        self, plan: _Plan, route: Route, wanted: str, read: Callable[[], Any], write: _Write
    ) -> None:
        """Add to `plan` what makes the value at `route` equal to the parent's."""
        if _is_equal(read(), wanted):
            return
        reply = self._ask(plan.variable, route)
        unloaded = [name for name in reply.modules if name not in sys.modules]
        for module_name in unloaded:
            import_module(module_name)
        own = read()
        if unloaded and _is_equal(own, wanted):
            return

        is_same_type = reply.type_name == type(own).__qualname__
        copy = MISSING
        if reply.pickled is not None:
            copy = pickle.loads(reply.pickled)
        if _is_same_definition(own, copy):
            return
        has_copy = copy is not MISSING and copy is not own
        if has_copy and not (is_same_type and _is_changed_in_place(own, reply)):
            plan.changes.append(_Change(write, own, copy))
            if reply.has_copied_code:
                # A copied function has copies of its globals, which the fingerprint leaves out.
                plan.is_reusable = False
        elif reply.is_mock or (copy is MISSING and _is_replaced(own, reply)):
            raise _refusal(plan.variable, route, reply)
        elif is_same_type and type(own) is WeakEntry:
            self._compare_weak_entry(plan, route, own, reply, write)
        elif is_same_type and len(route) < _MAX_DEPTH:
            self._compare_parts(plan, route, own, reply)

    def _compare_weak_entry(
        self, plan: _Plan, route: Route, own: WeakEntry, reply: VariableReply, write: _Write
    ) -> None:
        """Follow the value of an entry that cannot be sent whole, under the worker's own key."""

        def write_value(value: Any) -> None:
            write(WeakEntry(own.key, value))

        index = WeakEntry._fields.index("value")
        wanted = reply.part_fingerprints[index]
        self._compare(plan, (*route, index), wanted, lambda: own.value, write_value)

    def _compare_parts(self, plan: _Plan, route: Route, own: Any, reply: VariableReply) -> None:
        own_parts = parts_of(own)
        start = len(plan.changes)
        unsent_types = set()
        for key, wanted in reply.part_fingerprints.items():
            change_count = len(plan.changes)
            read = partial(own_parts.get, key, MISSING)
            self._compare(plan, (*route, key), wanted, read, writer_of_part(own, key, read()))
            is_unsent = key not in own_parts and len(plan.changes) == change_count
            if is_unsent and type(key) is EntryName:
                unsent_types.add(key.key_type)

        removals = []
        # The last part goes first, since removing an element of a list moves those after it.
        for key, part in reversed(own_parts.items()):
            # A client has another name once its state has changed, and the worker keeps its own.
            is_kept = type(key) is EntryName and key.key_type in unsent_types
            if key not in reply.part_fingerprints and not is_kept:
                removals.append(_Change(writer_of_part(own, key, part), part, MISSING))
        plan.changes[start:start] = removals

        if is_ordered_by_insertion(own):
            wanted_order = list(reply.part_fingerprints)
            shared = [key for key in own_parts if key in reply.part_fingerprints]
            if shared != wanted_order[: len(shared)]:
                reorder = partial(put_in_order, own)
                plan.changes.append(_Change(reorder, list(own_parts), wanted_order))


def _is_same_definition(own: Any, copy: Any) -> bool:
    """Return whether both are the code of one `def`, whose file was edited after its import.

    The worker then keeps the whole of the new module, and does not mix old functions into it.
    """
    if type(own) is not CodeType or type(copy) is not CodeType:
        return False
    return (own.co_filename, own.co_qualname) == (copy.co_filename, copy.co_qualname)


def _is_changed_in_place(own: Any, reply: VariableReply) -> bool:
    """Return whether to follow a value's parts, although there is a copy of the whole.

    A weak container's targets belong to other variables, and are mostly looked up by identity. A
    copy would not know the worker's own objects.
    """
    if not reply.has_weak_references or isinstance(own, tuple | frozenset | type):
        return False
    if isinstance(own, FunctionType):
        return _differs_only_weakly(own, reply)  # Otherwise it is another function.
    return bool(reply.part_fingerprints) or weak_base_of(own) is not None


def _differs_only_weakly(own: Any, reply: VariableReply) -> bool:
    return strong_fingerprint_of(own) == reply.strong_fingerprint


def _refusal(variable: Variable, route: Route, reply: VariableReply) -> Unfollowable:
    if reply.type_name == Registration.__qualname__:
        return Unfollowable(
            f"the function that {variable} has for {route[-1]} cannot be sent to a worker process. "
            "Register it at the top of an importable module, or use Threads()."
        )
    if reply.is_required:
        return Unfollowable(
            f"{variable} holds a class or a function of the script that cannot be sent to a worker "
            "process. Define and register it in an importable module, or use Threads()."
        )
    return Unfollowable(
        f"{variable} has been replaced by a {reply.type_name} that cannot be sent to a worker "
        "process. Replace it with a plain function or value, or use Threads()."
    )


def _is_equal(own: Any, wanted: str) -> bool:
    """Return whether the worker's own value has the parent's fingerprint.

    A random generator never counts as equal, or every worker would draw the same numbers.
    """
    return own is not MISSING and generator_of(own) is None and fingerprint_of(own) == wanted


def _is_replaced(own: Any, reply: VariableReply) -> bool:
    """Return whether the parent has replaced this code or data, so that the map must be refused.

    This is asked when the parent's value cannot be pickled. If the worker's is None or empty, the
    parent has probably only made a client since the import, and the worker can make its own.
    """
    if reply.type_name == Registration.__qualname__ or reply.is_required:
        return True
    if dispatcher_of(own) is not None:
        # Every registry has an entry for `object`, which is the function that was decorated.
        return class_name(object) not in reply.part_fingerprints
    if isinstance(own, FunctionType | type | ModuleType):
        return not _differs_only_weakly(own, reply)  # It may only have filled a weak cache.
    return type(own) in _PLAIN_DATA and bool(own) and not reply.part_fingerprints
