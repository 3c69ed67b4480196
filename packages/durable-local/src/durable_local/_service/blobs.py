"""The folders of blobs that belong to a store. Workers import this, so it imports little."""

import errno

from durable_core import DirectoryBlobs
from durable_core.extend.operations import DiskError


class RunBlobs(DirectoryBlobs):
    """Whatever stops a write to the store's own folder, the run can go on once it is mended."""

    def _fault(self, error: OSError) -> DiskError:
        return DiskError(describe_fault(self._path, error))


class CacheBlobs(RunBlobs):
    """One that a power cut has damaged fails its hash, and is computed again."""

    _is_synced = False


def describe_fault(path: str, error: OSError) -> str:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = " If the disk is full, free some space." if is_full else ""
    return f"{path} cannot be used ({error.strerror}).{remedy}"
