"""The drawn programs of test_cache_property.py, called through `@cached`."""

import pytest

from durable_local import cached
from test_cache_property import (  # noqa: F401 (two are fixtures)
    CAN_WATCH,
    check_edits,
    imported_afresh,
    project,
    random,
    seeds,
    shown,
)


def answers(results):
    return [(shown(answer), computed_at) for answer, computed_at in results]


def with_outer_function(inner):
    return cached(lambda item: inner(item), progress=False)


@pytest.mark.slow
@seeds(3)
@pytest.mark.parametrize("is_nested", [False, True])
def test_single_calls(project, random, is_nested):  # noqa: F811
    def run():
        with imported_afresh(project) as work:
            fn = cached(work, progress=False)  # With no line to print, a first hit can be quick.
            if is_nested:
                fn = with_outer_function(fn)
            return answers([fn(item) for item in project.items])

    # Code that uses `import_module` counts with the modules that are loaded. The first call loads
    # one more, so its result is stored under another version than those of the later calls.
    project.keeps_first_item = project.uses_import_module
    # An inner call counts such a module's globals as earlier calls have left them in the worker,
    # and no caller finds them in that state.
    sees_filled_globals = is_nested and project.uses_import_module and project.changes_its_globals
    check_edits(project, random, run, must_reuse=CAN_WATCH and not sees_filled_globals, rounds=1)
