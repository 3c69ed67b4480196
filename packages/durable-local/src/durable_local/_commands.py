"""The commands that we suggest to people."""

import shlex

from durable_local._cloud.runner import Deployment

DEFAULT_STORE = ".durable/runs.db"

Place = str | Deployment
"""Where runs are: the path of a store, or a function on AWS."""


def command(place: Place, verb: str, *arguments: str, options: tuple[str, ...] = ()) -> str:
    """A command that can be pasted into a shell."""
    if isinstance(place, Deployment):
        options += "--aws", str(place.function)
    elif place != DEFAULT_STORE:
        options += "--store", place
    is_dashed = any(each.startswith("-") for each in arguments)
    words = (*options, "--", *arguments) if is_dashed else (*arguments, *options)
    return shlex.join(["durable", *verb.split(), *words])
