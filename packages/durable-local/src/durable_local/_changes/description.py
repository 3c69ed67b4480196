"""A function's code and data as named parts, so that a change can be told by its name."""

import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any

from durable_core.extend.fingerprints import (
    METHODS,
    Fact,
    Facts,
    Policy,
    Survey,
    Variable,
    bound_arguments,
    closure_of,
    fingerprint,
    fingerprint_without_closure,
    globals_named_in,
    read_variables,
)
from durable_core.extend.hosts import is_standard_or_ours, is_users_own
from durable_local._changes.docstrings import may_read_docstrings, readable_docstrings
from durable_local._changes.names import digest_of, name_of, short_name, without_partials
from durable_local._changes.on_disk import (
    Buffers,
    state_of_extension,
    states_of_open_files,
    version_of,
)
from durable_local._changes.source import scope_of
from durable_local._changes.statements import bare_statements_of, statements_that_made

Parts = dict[str, str]
"""A digest of each part, by a name that a message can show."""

_MAX_NAMES_SHOWN = 8
_DYNAMIC_IMPORTS = frozenset({"__import__", "eval", "exec", "import_module"})


def policy_of_descriptions(ignore: Iterable[str]) -> Policy:
    """Return the rules by which a `Description` fingerprints values, leaving out these names."""
    return Policy(is_cautious=True, sees_definitions=True, ignored=frozenset(ignore))


class Reached:
    """The values that a function holds and reaches, fingerprinted under one policy."""

    def __init__(self, fn: Any, policy: Policy, buffers: Buffers) -> None:
        self.survey = Survey(policy, buffers)
        self.parts: Parts = {}
        self.facts: dict[str, Facts] = {}
        """What fingerprinting each part has revealed, such as an open file or unreadable state."""
        self.values: dict[str, Any] = {}
        self.variables: dict[str, Variable] = {}
        """The parts that are variables of a module or a class."""

        function_name = short_name(name_of(fn))
        for name, value in self._bound_to(fn, function_name):
            fact_count = len(self.survey.facts)
            self._add(name, value, fingerprint(value, self.survey), fact_count)

        code = without_partials(fn)
        fact_count = len(self.survey.facts)
        if type(code) is FunctionType:
            text = fingerprint_without_closure(code, self.survey)
        else:
            text = fingerprint(code, self.survey)
        part_name = function_name if policy.sees_code else ""
        self._add(part_name, code, text, fact_count)
        self.read_variables()

    def read_variables(self) -> bool:
        """Add the variables that have been reached since. Return whether there were any."""
        texts = read_variables(self.survey)
        for variable, text in texts.items():
            name = str(variable)
            self.parts[name] = digest_of(text)
            self.facts[name] = self.survey.facts_of[variable]
            self.values[name] = self.survey.values[variable]
            self.variables[name] = variable
        return bool(texts)

    def _add(self, name: str, value: Any, text: str, fact_count: int) -> None:
        """Add a part, with the facts that the survey has noted after its first `fact_count`."""
        self.parts[name] = digest_of(text)
        self.facts[name] = self.survey.facts_since(fact_count)
        self.values[name] = value

    def _bound_to(self, fn: Any, function_name: str) -> Iterator[tuple[str, Any]]:
        """Yield the arguments of each partial around a function, and then its closure."""
        # Nested partials may bind the same name, so each level adds a prime: x, x', x''.
        suffix = ""
        while isinstance(fn, partial):
            arguments, keywords = bound_arguments(fn, self.survey)
            shape = (len(arguments), list(keywords), vars(fn))
            yield f"what is bound to {function_name}{suffix}", shape
            for number, argument in enumerate(arguments, 1):
                yield f"argument {number} of {function_name}{suffix}", argument
            for name, argument in keywords.items():
                yield f"the argument {name}{suffix}", argument
            fn = fn.func
            if isinstance(fn, partial):
                suffix += "'"
        if type(fn) is FunctionType:
            closure = self.survey.without_ignored(closure_of(fn), fn.__name__)
            for name, value in closure.items():
                yield f"the variable {name}{suffix}", value


class Description:
    """The code and the data that a function reaches, as far as can be told before it runs.

    `parts` has a digest for each thing, under a name such as `app.RATE`, `the argument size` or
    `the version of numpy`. Comparing the parts of two descriptions tells what has changed.

    Args:
        fn: The function, or a partial of one.
        buffers: The arrays and files that have been hashed already.
        ignore: The names of variables and parameters to leave out.
        is_read: Whether `fn` is given to code that may read its docstrings.
    """

    counts_surroundings = True
    """Whether open files count, and modules that happen to be loaded and could be looked up."""

    def __init__(
        self, fn: Any, buffers: Buffers, ignore: Iterable[str] = (), *, is_read: bool = False
    ) -> None:
        self._fn = fn
        self._buffers = buffers
        self._policy = policy_of_descriptions(ignore)
        self._reached = Reached(fn, self._policy, buffers)
        self._indirect_data: Parts = {}
        self.name = name_of(fn)
        self.parts: Parts = {}
        self.doubts: set[str] = set()
        """Phrases that say what could not be compared. If there is one, nothing may be reused."""
        self.by_statement: set[str] = set()
        """The parts that could not be read, and count by the statements that made them."""

        self._follow_indirect_paths()
        self._add_parts(is_read)
        self._add_doubts()
        self.digest = digest_of(sorted(self.parts.items()))

        survey = self._reached.survey
        self.libraries = survey.libraries
        """The top-level packages that it reaches, and that are not the user's own."""
        self.own_modules = survey.own_modules
        self.attribute_names = survey.attribute_names
        self.global_names = survey.global_names
        self.codes = survey.codes
        """The code of the user's functions that it reaches."""
        self.cached_functions = survey.cached_functions
        self.variables = survey.values
        """The value of each variable that it reaches."""
        self.strings = survey.strings
        """The strings in its code, and in its smaller data."""
        self.evaluating_scopes = survey.evaluating_scopes
        self.ignored_names = survey.ignored_names
        """The entries of `ignore` that name one of its variables or parameters."""
        self.may_read_docstrings = may_read_docstrings(survey)

    @cached_property
    def data(self) -> Parts:
        """The parts that stay the same when only code is edited.

        They include which function this is, so that no other one passes for an earlier version.
        """
        policy = self._policy._replace(sees_code=False, sees_definitions=False)
        reached = Reached(self._fn, policy, self._buffers)
        parts = reached.parts | self._indirect_data
        for name in reached.variables:
            if issubclass(type(reached.values[name]), (*METHODS, type, ModuleType)):
                del parts[name]
        module_name = self.name.partition(":")[0]
        parts["where it is defined"] = digest_of(_origin_of(module_name))
        if "__main__" in reached.survey.own_modules:
            parts["the script"] = digest_of(_origin_of("__main__"))
        return parts

    def digest_with(self, keywords: dict[str, Any]) -> str:
        """Return what `digest` would be if the partial's keywords had these plain values."""
        if not keywords:
            return self.digest
        parts = self.parts.copy()
        survey = Survey(self._policy)
        for name, value in keywords.items():
            part_name = f"the argument {name}"
            if part_name in parts:  # An ignored one is not.
                parts[part_name] = digest_of(fingerprint(value, survey))
        return digest_of(sorted(parts.items()))

    def counts_statements_of(self, module_name: str) -> bool:
        """Return whether any part was read from the top-level statements in a module's file."""
        if f"a top-level statement of {module_name}" in self.parts:
            return True
        return any(
            name.startswith(f"the statement that makes {module_name}.") for name in self.parts
        )

    def names_changed(self, earlier: Parts) -> list[str]:
        """Return the names of the parts that differ from an earlier description's."""
        return [name for name in self.parts | earlier if self.parts.get(name) != earlier.get(name)]

    def shorten(self, names: Iterable[str]) -> str:
        """List parts for a message. What lies in the function's own module needs no prefix."""
        prefix = self.name.partition(":")[0] + "."
        unprefixed = [
            name.removeprefix(prefix).replace(f"makes {prefix}", "makes ") for name in names
        ]
        short_names = list(dict.fromkeys(unprefixed))
        shown = short_names[:_MAX_NAMES_SHOWN]
        if len(short_names) > _MAX_NAMES_SHOWN:
            shown.append(f"{len(short_names) - _MAX_NAMES_SHOWN} more")
        return ", ".join(shown)

    def _follow_indirect_paths(self) -> None:
        """Reach what counts through statements, strings and imports, until nothing is new."""
        while True:
            self._reach_through_strings()
            self._reach_through_imports()
            self._add_statements()
            if not self._reached.read_variables():
                return

    def _reach_through_strings(self) -> None:
        """Reach the globals that a string may name, in code that evaluates strings."""
        survey = self._reached.survey
        for scope, evaluators in survey.evaluating_scopes:
            for name, value in globals_named_in(survey.strings, scope, evaluators).items():
                survey.reach(Variable(scope.get("__name__", ""), "", name), value)

    def _reach_through_imports(self) -> None:
        """Reach all of the user's loaded modules, if the code looks modules up by name.

        Such code may read a module's variables without running any of that module's code.
        """
        survey = self._reached.survey
        uses_sys_modules = "sys" in survey.libraries and "modules" in survey.attribute_names
        calls_importlib = "import_module" in survey.attribute_names
        calls_importer = not _DYNAMIC_IMPORTS.isdisjoint(survey.global_names)
        may_look_up_modules = uses_sys_modules or calls_importlib or calls_importer
        if not self.counts_surroundings or not may_look_up_modules:
            return
        for name, module in list(sys.modules.items()):
            is_wanted = name != "__main__" or name in survey.own_modules
            if is_wanted and issubclass(type(module), ModuleType) and is_users_own(name):
                survey.note_module(module)

    def _add_statements(self) -> None:
        """Add the modules' bare statements, and the statements that made each unreadable value."""
        reached = self._reached
        for module_name in list(reached.survey.own_modules):
            texts = bare_statements_of(module_name, reached.survey)
            if texts:
                self.parts[f"a top-level statement of {module_name}"] = digest_of(texts)

        for name, facts in reached.facts.items():
            if name in self.by_statement or not _subjects_of(Fact.UNREADABLE, facts):
                continue
            variable = reached.variables.get(name) or self._variable_holding(reached.values[name])
            if variable is None:
                continue
            makers = statements_that_made(variable, reached.survey)
            if makers is not None:
                self.by_statement.add(name)
                self._indirect_data[f"the statement that makes {variable}"] = digest_of(makers)

    def _variable_holding(self, value: object) -> Variable | None:
        """Return a global that has the function itself, or a value that is bound to it."""
        for module_name in sorted(self._reached.survey.own_modules):
            for name, candidate in scope_of(module_name).items():
                if candidate is value:
                    return Variable(module_name, "", name)
        return None

    def _add_parts(self, is_read: bool) -> None:
        """Fill `parts` with the values, open files, docstrings and versions that were reached."""
        survey = self._reached.survey
        if self.counts_surroundings:
            for path, state in states_of_open_files(survey.facts, self._buffers).items():
                self._indirect_data[f"the file {path}"] = state
        self.parts |= self._reached.parts | self._indirect_data

        docstrings = readable_docstrings(without_partials(self._fn), survey, is_read)
        for name, texts in docstrings.items():
            self.parts[f"the docstring of {name}"] = digest_of(sorted(texts))
        for module_name in survey.own_modules:
            build = state_of_extension(module_name)
            if build is not None:
                self.parts[f"the build of {module_name}"] = build
        self.parts |= versions_of(survey.libraries)

    def _add_doubts(self) -> None:
        for name, facts in self._reached.facts.items():
            problems = _subjects_of(Fact.DOUBT, facts)
            if name not in self.by_statement:
                problems += _subjects_of(Fact.UNREADABLE, facts)
            for problem in problems:
                shown = self.shorten([name])
                self.doubts.add(f"in {shown}, {problem} (list it in ignore if it does not matter)")
        if "__subclasses__" in self._reached.survey.attribute_names:
            self.doubts.add("what it reaches by __subclasses__ cannot be followed")


def versions_of(libraries: Iterable[str]) -> Parts:
    """Return a part for Python's version, and one for each library that does not come with it."""
    parts = {"the version of Python": str(sys.version_info[:2])}
    for library in libraries:
        if not is_standard_or_ours(library):
            parts[f"the version of {library}"] = version_of(library)
    return parts


def _subjects_of(kind: Fact, facts: Facts) -> list[str]:
    return [subject for fact, subject in facts if fact is kind]


def _origin_of(module_name: str) -> str:
    """Return the file or the notebook that one of the user's modules comes from."""
    if not is_users_own(module_name):
        return module_name
    scope = scope_of(module_name)
    for name in ("__file__", "__session__", "__vsc_ipynb_file__"):
        path = scope.get(name)
        if isinstance(path, str):
            return os.path.realpath(path)
    return module_name
