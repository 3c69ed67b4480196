"""A new worker's first step: it puts itself under its watcher's filter.

Until now the worker has loaded only Python and this SDK, which need no watching and load faster
without it.
"""

import ctypes
import os
import struct
import sys
from importlib import import_module

from durable_local._cache.code.libraries import states_of_module
from durable_local._cache.watch import imports, reader
from durable_local._cache.watch.channel import DESCRIPTORS_VARIABLE, SharedMemory
from durable_local._usage.functions import scope_of

_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_SET_MODE_FILTER = 1
# Without this flag, kernels before 5.16 slow down all computation under a filter.
_SECCOMP_FILTER_FLAG_SPEC_ALLOW = 4
_INSTRUCTION_BYTES = 8


def start() -> None:
    """Begin to be watched. If that is not possible, the worker simply goes on unwatched."""
    descriptors = os.environ.pop(DESCRIPTORS_VARIABLE, None)
    if descriptors is None:
        return
    import_module("durable_local._cache.attempt")  # The first task will need all that it imports.
    # It will also need the loaded libraries' versions, for which hundreds of files may be opened.
    for name, module in sys.modules.copy().items():
        states_of_module(name, scope_of(module))
    channel, filter_pipe = map(int, descriptors.split())
    # The watcher sends the filter once it is tracing us, and sends nothing if it cannot.
    with open(filter_pipe, "rb") as pipe:
        message = pipe.read()
    if not message or not _install_filter(message):
        os.close(channel)
        return
    os.set_inheritable(channel, False)
    shared = SharedMemory(channel)
    imports.mark_imports(shared.marks)
    reader.connect(shared)


def _install_filter(message: bytes) -> bool:
    """Return whether the kernel took the filter, which follows the number of `seccomp`."""
    seccomp = int.from_bytes(message[:4], "little")
    instructions = ctypes.create_string_buffer(message[4:], len(message) - 4)
    count = len(instructions) // _INSTRUCTION_BYTES
    program = struct.pack("HP", count, ctypes.addressof(instructions))

    libc = ctypes.CDLL(None)
    libc.prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
    libc.syscall.argtypes = [ctypes.c_long] * 3 + [ctypes.c_char_p]
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0:
        return False
    flags = _SECCOMP_FILTER_FLAG_SPEC_ALLOW
    return bool(libc.syscall(seccomp, _SECCOMP_SET_MODE_FILTER, flags, program) == 0)
