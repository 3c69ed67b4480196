"""Opens a copy of a store in tests/saved/, at about the time when it was saved."""

import shutil
import time

from support import ROOT
from support.sqlite_inspection import query

SAVED = ROOT / "tests" / "saved"


def restore(saved_folder, folder, monkeypatch, seconds_later=60):
    """Copy the store into `folder`, and hold the clock that long after its last run began.

    By the real clock, its timers would long be due and its runs would time out after a year.
    """
    store = shutil.copy(SAVED / saved_folder / "runs.db", folder)
    ((started,),) = query(store, "SELECT max(started) FROM runs")
    monkeypatch.setattr(time, "time", lambda: started / 1000 + seconds_later)
    return store
