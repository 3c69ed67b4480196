"""The local runner: Lambda and its checkpoint service, in this process."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from durable_core import Duration, Observer, RunNotFoundError
from durable_core.extend.hosts import PLAIN_JSON, in_seconds, size_in_bytes, whole_seconds
from durable_core.limits import EXECUTION_BYTES, INVOCATION_SECONDS, MIB
from durable_local._errors import RunnerError
from durable_local._runner.driver import Driver
from durable_local._runner.registry import MemoryRuns, StoredRuns
from durable_local._runner.settings import Handler, Settings
from durable_local._runner.stand_ins import StandIns, read_steps
from durable_local._runs.local import LocalSource
from durable_local._runs.run import Run
from durable_local._service.connection import Faults
from durable_local._service.service import (
    DEFAULT_EXECUTION_TIMEOUT,
    LocalService,
    execution_started,
)
from durable_local._service.store import Store

_EMPTY_EVENT: Any = {}


class LocalRunner:
    """Runs a durable handler in this process, unchanged, with no waiting and no AWS.

    The runner has a virtual clock, so waits and retry delays take no time. It starts no thread: a
    run moves only during a call such as `run`, `Run.resume` or `Run.advance`.

    Args:
        handler: A function that is decorated with `@durable`.
        functions: The durable or plain handlers that it invokes, spawns or continues as, by name.
        store: The path of a SQLite file in which runs outlive this process. By default they are
            kept in memory.
        execution_timeout: How long an execution may last, on the virtual clock.
        invocation_timeout: How long an invocation may last, in real time. Code that runs for longer
            is not interrupted, but it can store nothing more.
        max_invocations: After this many invocations of an execution or a chain in one call, the
            runner raises `RunnerError`, since the run may never end.
        faults: Faults to inject into the calls to the service.
        announce_steps: Store the start of each step before it runs, as for `@durable`.
        observers: Observers to add to the handler's own.
        steps: Functions to run in place of steps' own, by the name or path of a step or a map.

    Raises:
        TypeError: A timeout is not a duration, or `steps` does not map text to functions.
        ValueError: A timeout is out of range.
        StoreError: The store cannot be opened.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        functions: Mapping[str, Handler] | None = None,
        store: str | os.PathLike[str] | None = None,
        execution_timeout: Duration = DEFAULT_EXECUTION_TIMEOUT,
        invocation_timeout: Duration = INVOCATION_SECONDS,
        max_invocations: int = 1500,
        faults: Faults | None = None,
        announce_steps: bool = False,
        observers: Sequence[Observer] = (),
        steps: StandIns | None = None,
    ) -> None:
        functions = dict(functions or {})
        self._execution_timeout = whole_seconds(execution_timeout, "execution_timeout")
        seconds = in_seconds(invocation_timeout, "invocation_timeout")
        stand_ins = read_steps(steps)
        self._store = None if store is None else Store(store)
        self._settings = Settings(
            handler=handler,
            function_name=_choose_function_name(handler, functions),
            functions=functions,
            invocation_timeout=seconds,
            max_invocations=max_invocations,
            faults=faults or Faults(),
            announce_steps=announce_steps,
            observers=observers,
            steps=stand_ins,
            runs=MemoryRuns() if self._store is None else StoredRuns(self._store),
        )
        self._drivers_by_name: dict[str, Driver] = {}

    def run(self, event: Any = _EMPTY_EVENT, name: str | None = None) -> Run:
        """Start a run, or continue the one with that name, and resume it.

        Args:
            event: The handler's input, which must be plain JSON. By default it is `{}`.
            name: The run's name. By default a new one is made up.

        Returns:
            The run, once it has ended or waits only for callbacks and timeouts. If the handler has
            failed, nothing is raised, and `Run.error` holds its error.

        Raises:
            RunnerError: The name or the size of the input is not allowed, a run of that name has
                another input, or the run cannot be resumed.
        """
        run, _ = self._open(event, name)
        return run.resume()

    def start(self, event: Any = _EMPTY_EVENT, name: str | None = None) -> Run:
        """Start a run, or find the one with that name, and make one invocation if one is due.

        No time is skipped, so the run stops at its first wait.

        Args:
            event: The handler's input, which must be plain JSON. By default it is `{}`.
            name: The run's name. By default a new one is made up.

        Returns:
            The run.

        Raises:
            RunnerError: For the same reasons as in `run`.
        """
        run, driver = self._open(event, name)
        driver.start()
        return run

    def open(self, event: Any = _EMPTY_EVENT, name: str | None = None) -> Run:
        """Create a run, or find the one with that name, and invoke nothing.

        Args:
            event: The handler's input, which must be plain JSON. By default it is `{}`.
            name: The run's name. By default a new one is made up.

        Returns:
            The run, which `Run.resume` or `Run.advance` will execute.

        Raises:
            RunnerError: The name or the size of the input is not allowed, or a run of that name has
                another input.
        """
        run, _ = self._open(event, name)
        return run

    def get(self, name: str) -> Run:
        """Return the run with this name, such as one that was spawned, and invoke nothing.

        Args:
            name: The run's name. An earlier execution of a chain can be looked at as `NAME--0`,
                `NAME--1` and so on.

        Raises:
            RunNotFoundError: There is no such run.
            RunnerError: The run is of a function that this runner was not given.
            TypeError: The name is not text.
        """
        if not isinstance(name, str):
            raise TypeError(f"A run's name must be text, not {name!r}.")
        link = self._settings.runs.find_link(name)
        if isinstance(link, str):
            name = link
        elif link is not None:
            return Run(name, LocalSource(LocalService(link)))
        return Run(name, self._find_driver({}, name))

    def _open(self, event: Any, given_name: str | None) -> tuple[Run, Driver]:
        name = f"run-{os.urandom(4).hex()}" if given_name is None else given_name
        if not name or not name.isprintable():
            raise RunnerError(f"A run's name must be printable text, not {name!r}.")
        text = encode_input(event)
        driver = self._drivers_by_name.get(name) or self._load(name, text)
        if not driver.service.was_started_with(text):
            raise RunnerError(
                f"The run {name!r} was started with a different input. "
                "Give it the same input, or choose another name."
            )
        if given_name and not self._store:
            self._drivers_by_name[name] = driver
        return Run(name, driver), driver

    def _load(self, name: str, text: str) -> Driver:
        function = self._settings.function_name
        now = int(1000 * time.time())
        first = execution_started(name, function, text, self._execution_timeout, now)
        service = self._settings.runs.find_or_add(name, [first])
        step_keys: dict[str, None] = {}
        return Driver(service, self._settings, partial(self._find_driver, step_keys), step_keys)

    def _find_driver(self, step_keys: dict[str, None], name: str) -> Driver:
        """Return a driver for a run that exists, and that may be of any of the functions."""
        if name in self._drivers_by_name:
            return self._drivers_by_name[name]
        service = self._settings.runs.find(name)
        if service is None:
            raise RunNotFoundError(f"There is no run named {name!r}.")
        settings = self._settings_for(service)
        driver = Driver(service, settings, partial(self._find_driver, step_keys), step_keys)
        driver.checks_stand_ins = False  # They were given for the runner's own handler.
        if not self._store:
            self._drivers_by_name[name] = driver
        return driver

    def _settings_for(self, service: LocalService) -> Settings:
        """Return the settings for a run that this runner has not started itself."""
        settings = self._settings
        functions = {settings.function_name: settings.handler, **settings.functions}
        function = service.first_function
        if function not in functions:
            raise RunnerError(f"The run {service.run_name!r} needs the function {function!r}.")
        return replace(
            settings, handler=functions[function], function_name=function, functions=functions
        )


def _choose_function_name(handler: Handler, functions: Mapping[str, Handler]) -> str:
    """Return the handler's name in `functions`, or else a name that none of those has."""
    listed_names = [name for name, function in functions.items() if function is handler]
    if listed_names and listed_names[0]:
        return listed_names[0]
    name = getattr(handler, "__name__", "handler")
    while functions.get(name, handler) is not handler:  # Many handlers are named `handler`.
        name += "_"
    return name


def encode_input(event: Any) -> str:
    """Return the JSON of a run's input, or raise if no run could have it."""
    text = PLAIN_JSON.dumps(event)
    if size_in_bytes(text) > EXECUTION_BYTES:
        raise RunnerError(f"An execution's input may be at most {EXECUTION_BYTES // MIB} MiB.")
    return text
