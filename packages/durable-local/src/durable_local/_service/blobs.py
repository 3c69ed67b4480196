"""The folders of blobs that belong to a store. Workers import this, so it imports little."""

import errno

from durable_core import DirectoryBlobs
from durable_core.extend.operations import DiskError


class RunBlobs(DirectoryBlobs):
    """A store's folder of blobs. Any failure is a `DiskError`, after which the run can resume."""

    def _fault(self, error: OSError) -> DiskError:
        return DiskError(describe_fault(self._path, error))


class CacheBlobs(RunBlobs):
    """Blobs that are not synced. One that a power cut damages fails its hash, and is recomputed."""

    _is_synced = False


def describe_fault(path: str, error: OSError) -> str:
    """Return the message for an error of the disk at this path."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = " If the disk is full, free some space." if is_full else ""
    return f"{path} cannot be used ({error.strerror}).{remedy}"
