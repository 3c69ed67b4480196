"""Tracks which of the user's variables some code can reach, while `fingerprint` reads their values.

A function reaches the globals that its code names. A module that is reached as a value is harder,
since code may hold it under any alias. So we take every attribute name that any reached code uses,
and look each one up in every reached module. For example:

    import settings                 # settings.py has LIMIT, NAME and UNUSED
    def helper(m): return m.NAME
    def work(x):   return helper(settings) * settings.LIMIT

`work` reaches the globals `helper` and `settings`. The attribute names are `LIMIT` and, once
`helper` has been read, `NAME`. So it reaches `settings.LIMIT` and `settings.NAME`, and no more.

With `getattr`, code can read any variable of a module that it is able to hand to that function.
"""

import sys
from collections.abc import Callable, Collection, Hashable
from enum import Enum, auto
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from durable_core._inspect.bytecode import read_code
from durable_core._inspect.functions import import_if_own, imported_by, is_own_package, resolve_lazy
from durable_core._inspect.names import find_by_name
from durable_core._inspect.origin import is_standard_or_ours, is_users_own

# Code that uses one of these may reach any attribute of a module.
_REFLECTION = frozenset({"getattr", "globals", "vars", "eval", "exec", "__dict__", "attrgetter"})
# With one of these, code can get hold of a module that no variable names.
_MODULE_LOOKUPS = frozenset(
    {"__builtins__", "__globals__", "__import__", "f_globals", "f_locals", "getmodule"}
    | {"import_module", "locals", "locate", "modules", "reload", "resolve_name"}
)
_MAX_STRING_LENGTH = 10_000
# These attributes of a module say where it lies, which is not its data.
_LOCATIONS = frozenset({"__cached__", "__file__", "__name__", "__package__"})


class Variable(NamedTuple):
    """A global variable of a module, or a member of a class."""

    module: str
    owner: str
    """The qualified name of the class, or "" for the module itself."""
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    def find_owner(self) -> Any:
        """Return the module or the class that has this variable, or None if it is not loaded."""
        return find_by_name(self.module, self.owner)


class Fact(Enum):
    """The kinds of things that reading a value can bring to light, beside its text."""

    LIBRARY = auto()
    FILE = auto()
    """A file that the value has open."""
    DOUBT = auto()
    UNREADABLE = auto()
    """An object whose state cannot be read in full. The statement that made it may stand in."""
    NEW_RULE = auto()
    """The text may differ from the one that format 2 stored for the same value."""

    # Facts are hashed for each object that is read, and an enum's own method is written in Python.
    __hash__ = object.__hash__


Facts = frozenset[tuple[Fact, str]]


class Policy(NamedTuple):
    """The choices in which the users of `fingerprint` differ."""

    sees_code: bool = True
    """If false, a function or a class counts only by its name and the data that it holds."""
    is_cautious: bool = False
    """Whether to look further, for a caller that reuses results.

    A module that is passed around then reaches all of its variables, the user's modules that the
    code imports are imported now, clients and open files are read, and strings are collected.
    """
    sees_definitions: bool = False
    """Whether annotations, and all that a class declares, count too."""
    ignored: frozenset[str] = frozenset()
    """The names, bare or dotted, of the variables and parameters that must not count."""
    follows_module: Callable[[str], bool] | None = None
    """Given a module's name, says whether its variables are wanted. By default, all are."""
    stand_in: Callable[[Any], str | None] | None = None
    """Given a value, may return a text to use in place of looking into it."""


class Survey:
    """Collects all that the fingerprints of one or more values have reached."""

    def __init__(self, policy: Policy, buffers: dict[Hashable, Any] | None = None) -> None:
        """Surveys that share the dictionary `buffers` hash each large array only once."""
        self.policy = policy
        self.buffers = {} if buffers is None else buffers

        self.texts: dict[Variable, str] = {}
        """The fingerprint of each variable that has been read."""
        self.values: dict[Variable, Any] = {}
        self.libraries: set[str] = set()
        """The top-level packages that were reached, and that are not the user's own."""
        self.facts: list[tuple[Fact, str]] = []
        """What has come to light, in order. A value that is met again adds its facts again."""
        self.facts_of: dict[Variable, Facts] = {}
        self.own_modules: set[str] = set()
        """The user's modules that were reached, or whose functions or classes were."""
        self.definitions: dict[int, Any] = {}
        """The user's functions and classes, by their id, if the policy sees definitions."""
        self.evaluating_scopes: list[tuple[dict[str, Any], frozenset[str]]] = []
        """The globals of each function that may evaluate a string, and what it may call for it."""
        self.passed_globals: set[str] = set()
        self.codes: list[CodeType] = []
        self.global_names: set[str] = set()
        self.attribute_names: set[str] = set()
        self.strings: set[str] = set()
        self.cached_functions: list[Any] = []
        self.classes: set[type] = set()
        self.known: dict[int, tuple[object, str, Facts]] = {}
        """Texts by the id of their object. The object is held, so that its id is not reused."""

        self.ignored_names: set[str] = set()
        """The policy's ignored names that have turned out to be variables or parameters."""

        self._unread: list[Variable] = []
        self._modules: dict[str, ModuleType] = {}
        self._aliases: dict[str, set[str]] = {}
        self._used_whole: set[str] = set()
        self._passed_modules: set[str] = set()
        self._handed_on: set[str] = set()
        self._names_of_modules: set[str] = set()
        """The variables and attributes that may hold one of the user's modules."""
        self._has_module_in_class = False
        self._has_new_names = False

    def reach(self, variable: Variable, value: Any) -> None:
        """Add a variable to those that must be read."""
        if variable in self.values:
            return
        if not self._follows(variable.module):
            return
        if self.policy.ignored and self.ignores(*variable):
            return
        value = resolve_lazy(value)
        self.values[variable] = value
        self._unread.append(variable)
        if issubclass(type(value), ModuleType):
            self._aliases.setdefault(value.__name__, set()).add(variable.name)
            if self.policy.sees_definitions and is_users_own(value.__name__):
                self._names_of_modules.add(variable.name)
                self._has_module_in_class |= bool(variable.owner)
                self._has_new_names = True

    def ignores(self, *path: str) -> bool:
        """Return whether the policy ignores a dotted name, or an ending of it."""
        dotted = "." + ".".join(filter(None, path))
        matching = {name for name in self.policy.ignored if dotted.endswith(f".{name}")}
        self.ignored_names |= matching
        return bool(matching)

    def without_ignored(self, values: dict[str, Any], owner: str) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not self.ignores(owner, name)}

    def next_unread(self) -> Variable | None:
        """Take a variable that has been reached and not read. Return None once there is none."""
        if not self._unread and self._has_new_names:
            self._has_new_names = False
            for name, module in list(self._modules.items()):
                self._reach_into(name, module)
        if self._unread:
            return self._unread.pop()
        return None

    def note_code(self, code: CodeType, package: str | None) -> None:
        """Take in the names that some code uses, and the modules that it imports."""
        self.codes.append(code)
        summary = read_code(code)
        names = {*summary.attributes, *summary.strings, *_REFLECTION.intersection(summary.globals)}
        if not (names <= self.attribute_names and summary.used_whole <= self._used_whole):
            self._has_new_names = True
        self.attribute_names |= names
        self._used_whole |= summary.used_whole
        self.global_names.update(summary.globals)
        if self.policy.sees_definitions:
            self._handed_on.update(summary.handed_on, summary.strings)
            self._names_of_modules |= summary.imported_as
            self._has_new_names |= "getattr" in self.attribute_names
        if summary.imports:
            for module_name in imported_by(code, package):
                self._note_import(module_name)
        if self.policy.is_cautious:
            self.strings.update(summary.strings)
            self.passed_globals |= summary.passed_globals

    def note_attributes(self, names: Collection[str]) -> None:
        """Take in names that may be looked up in any module that is reached."""
        if not self.attribute_names.issuperset(names):
            self.attribute_names.update(names)
            self._has_new_names = True

    def note_module(self, module: ModuleType, is_passed_around: bool = False) -> str:
        """Take in a module that was reached as a value, and return its name."""
        name: str = vars(module).get("__name__", "")
        if is_passed_around:
            self._passed_modules.add(name)
            self._has_new_names |= self.policy.sees_definitions
        if not is_users_own(name):
            self.note_library(name)
        elif name not in self._modules:
            self._modules[name] = module
            self.own_modules.add(name)
            self._has_new_names = True
        return name

    def note_library(self, module_name: str) -> None:
        package = module_name.partition(".")[0]
        self.libraries.add(package)
        self.note(Fact.LIBRARY, package)

    def note(self, fact: Fact, subject: str = "") -> None:
        if self.policy.is_cautious:
            self.facts.append((fact, subject))

    def facts_since(self, count: int) -> Facts:
        """Return the facts that have been noted since there were `count` of them."""
        return frozenset(self.facts[count:])

    def note_string(self, text: str) -> None:
        if self.policy.is_cautious and len(text) <= _MAX_STRING_LENGTH:
            self.strings.add(text)

    def _follows(self, module_name: str) -> bool:
        return self.policy.follows_module is None or self.policy.follows_module(module_name)

    def _note_import(self, module_name: str) -> None:
        if not self.policy.is_cautious or not self._follows(module_name):
            module = sys.modules.get(module_name)
        elif is_standard_or_ours(module_name):
            return
        elif is_own_package(module_name.partition(".")[0]):
            # The outcome must not depend on whether the code has run, and so imported it, yet.
            module = import_if_own(module_name)
        else:
            self.note_library(module_name)
            return
        if isinstance(module, ModuleType):
            self.note_module(module)

    def _reach_into(self, module_name: str, module: ModuleType) -> None:
        members = vars(module)
        if self._is_all_reachable(module_name):
            names = list(members)
        else:
            names = list(self.attribute_names & members.keys())
        for name in names:
            if not name.startswith("__") or self._is_special_data(name, members[name]):
                self.reach(Variable(module_name, "", name), members[name])

    def _is_special_data(self, name: str, value: object) -> bool:
        """Return whether this is something like `__version__`, and the code names it."""
        if not self.policy.sees_definitions or name in _LOCATIONS:
            return False
        return name in self.attribute_names and type(value) in (str, int, tuple)

    def _is_all_reachable(self, module_name: str) -> bool:
        reflection = _REFLECTION & self.attribute_names
        if reflection - {"getattr"} or (reflection and self._may_hand_on_module()):
            return True
        if not self.policy.is_cautious:
            return False
        if module_name in self._passed_modules:
            return True
        aliases = self._aliases.get(module_name, {module_name.rpartition(".")[2]})
        return not aliases.isdisjoint(self._used_whole)

    def _may_hand_on_module(self) -> bool:
        """Return False if the code is known to use the user's modules only as in `module.name`.

        Then no `getattr` can be given one. A class is no safe place for a module, since
        `getattr(self, name)` could take it out.
        """
        if not self.policy.sees_definitions or self._has_module_in_class:
            return True
        if not _MODULE_LOOKUPS.isdisjoint(self.attribute_names | self.global_names):
            return True
        if not self._passed_modules.isdisjoint(self._modules):
            return True
        return not self._names_of_modules.isdisjoint(self._handed_on)
