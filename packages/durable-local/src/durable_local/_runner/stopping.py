"""Lets `durable stop`, from another terminal, end a runner that is in the middle of an item."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from durable_local._errors import RunnerError
from durable_local._runs.run import Run
from durable_local._service.execution import RunStatus

_LOOK_EVERY = 0.5
_SIGNAL = signal.SIGUSR2  # not SIGINT, which a job in the background ignores


def move_until_stopped(run: Run, move: Callable[[Run], object]) -> None:
    if threading.current_thread() is not threading.main_thread():
        move(run)  # only the main thread can be interrupted
        return
    is_over, was_stopped = threading.Event(), threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise KeyboardInterrupt

    def watch(main_thread: int) -> None:
        with suppress(RunnerError):  # the runner will meet that too
            while not is_over.wait(_LOOK_EVERY):
                if run.status == RunStatus.STOPPED:
                    was_stopped.set()
                    signal.pthread_kill(main_thread, _SIGNAL)
                    return

    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    before = signal.signal(_SIGNAL, interrupt)
    try:
        watcher.start()
        move(run)
        is_over.set()
    except KeyboardInterrupt:
        if not was_stopped.is_set():
            raise
    finally:
        is_over.set()
        watcher.join()
        signal.signal(_SIGNAL, before)
