"""What the runner itself, not a handler, can fail with."""


class RunnerError(Exception):
    """The runner cannot do what was asked. The run is left as it was."""


class StoreError(RunnerError):
    """The store cannot be read or written."""
