"""The error that refuses a retry or a resume because of edited steps."""

import shlex

from durable_local._errors import RunnerError
from durable_local._retry.paths import shorten_names


class EditRefusal(RunnerError):
    """The code has been edited, so stored steps may no longer be the ones at their positions.

    Args:
        paths: The paths of those steps.
        start: The path from which a retry would run them all again, for `--from`.
        has_ended: Whether the run has ended, so that a retry was refused and not a resume.
        variables: The names of the values that differ from the stored ones.
        unread_variables: The names of the values that were too large to compare.
        can_resume: Whether the message may advise a resume, which a served run does not have.
    """

    def __init__(
        self,
        paths: list[str],
        start: str,
        has_ended: bool,
        variables: list[str],
        unread_variables: list[str],
        can_resume: bool = True,
    ) -> None:
        self.paths = paths
        self.start = start
        again = f"retry with {shlex.join(['--from', start])}"
        verb = "retry"
        if not has_ended:
            again = f"stop the run and {again}"
            verb = "resume" if can_resume else "stop the run and retry"
        values = ""
        if variables:
            values = f"These values differ: {shorten_names(list(dict.fromkeys(variables)))}. "
        if unread_variables:
            unread = shorten_names(list(dict.fromkeys(unread_variables)))
            values += f"These values were too large to compare: {unread}. "
        super().__init__(
            "Today's code may have other steps than the ones that succeeded at: "
            f"{shorten_names(paths)}. {values}A step with no name of its own is known only by its "
            "position, so going on could repeat one, or give its result to another. If the stored "
            f"steps are still the right ones, {verb} with --keep (keep=True). To run them again, "
            f"{again}"
        )
