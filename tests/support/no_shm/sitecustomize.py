"""On PYTHONPATH, this makes Python behave as on Lambda, which has no /dev/shm."""

import _multiprocessing
import _posixshmem
import errno
import gc
import os

gc.set_threshold(20_000)  # as in the tests' own process: it makes large imports quicker


def unavailable(*arguments, **keywords):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


_posixshmem.shm_open = unavailable
_multiprocessing.SemLock = type(
    "SemLock",
    (),
    {"__init__": unavailable, "SEM_VALUE_MAX": _multiprocessing.SemLock.SEM_VALUE_MAX},
)
