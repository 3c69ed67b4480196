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
from durable_local._runner.invoker import Handler, Settings
from durable_local._runner.registry import MemoryRuns, StoredRuns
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

_EMPTY: Any = {}


class LocalRunner:
    """Runs a durable handler, unchanged, with no thread, no waiting and no AWS.

    `functions` holds the durable or plain handlers that it invokes or spawns, by name. With a
    `store`, the path of a SQLite file, a run outlives this process. `steps` holds functions to run
    in place of steps' own, by a step's or a map's name or path.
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
        own_name = next((name for name, each in functions.items() if each is handler), None)
        own_name = own_name or getattr(handler, "__name__", "handler")
        while functions.get(own_name, handler) is not handler:  # many handlers are named `handler`
            own_name += "_"
        self._execution_timeout = whole_seconds(execution_timeout, "execution_timeout")
        seconds = in_seconds(invocation_timeout, "invocation_timeout")
        stand_ins = read_steps(steps)
        self._store = None if store is None else Store(store)
        self._settings = Settings(
            handler=handler,
            function_name=own_name,
            functions=functions,
            invocation_timeout=seconds,
            max_invocations=max_invocations,
            faults=faults or Faults(),
            announce_steps=announce_steps,
            observers=observers,
            steps=stand_ins,
            runs=MemoryRuns() if self._store is None else StoredRuns(self._store),
        )
        self._named: dict[str, Driver] = {}

    def run(self, event: Any = _EMPTY, name: str | None = None) -> Run:
        """Start a run, or continue the one with that name, and resume it."""
        return self._open(event, name)[0].resume()

    def start(self, event: Any = _EMPTY, name: str | None = None) -> Run:
        """Make one invocation, and skip no time."""
        run, driver = self._open(event, name)
        driver.start()
        return run

    def open(self, event: Any = _EMPTY, name: str | None = None) -> Run:
        """Create a run, or find the one with that name, and invoke nothing."""
        return self._open(event, name)[0]

    def get(self, name: str) -> Run:
        """Return the run with this name, such as one that was spawned, and invoke nothing.

        An earlier execution of a chain can be looked at as `NAME--0`, `NAME--1` and so on.
        Raises `RunNotFoundError` if there is no such run.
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
        driver = self._named.get(name) or self._load(name, text)
        if not driver.service.was_started_with(text):
            raise RunnerError(
                f"The run {name!r} was started with a different input. "
                "Give it the same input, or choose another name."
            )
        if given_name and not self._store:
            self._named[name] = driver
        return Run(name, driver), driver

    def _load(self, name: str, text: str) -> Driver:
        function, now = self._settings.function_name, int(1000 * time.time())
        first = execution_started(name, function, text, self._execution_timeout, now)
        service = self._settings.runs.find_or_add(name, [first])
        step_keys: dict[str, None] = {}
        return Driver(service, self._settings, partial(self._find_driver, step_keys), step_keys)

    def _find_driver(self, step_keys: dict[str, None], name: str) -> Driver:
        """Return a driver for a run that exists, and that may be of any of the functions."""
        if name in self._named:
            return self._named[name]
        service = self._settings.runs.find(name)
        if service is None:
            raise RunNotFoundError(f"There is no run named {name!r}.")
        settings = self._settings_for(service)
        driver = Driver(service, settings, partial(self._find_driver, step_keys), step_keys)
        driver.checks_stand_ins = False  # They were given for the runner's own handler.
        if not self._store:
            self._named[name] = driver
        return driver

    def _settings_for(self, service: LocalService) -> Settings:
        """Return the settings for a run that this runner has not started itself."""
        own = self._settings
        functions = {own.function_name: own.handler, **own.functions}
        function = service.first_function
        if function not in functions:
            raise RunnerError(f"The run {service.run_name!r} needs the function {function!r}.")
        return replace(
            own, handler=functions[function], function_name=function, functions=functions
        )


def encode_input(event: Any) -> str:
    """Return the JSON of a run's input, or raise if no run could have it."""
    text = PLAIN_JSON.dumps(event)
    if size_in_bytes(text) > EXECUTION_BYTES:
        raise RunnerError(f"An execution's input may be at most {EXECUTION_BYTES // MIB} MiB.")
    return text
