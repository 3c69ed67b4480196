"""Sends what a worker prints to its parent, when that is the kernel of a notebook.

A notebook shows what its kernel writes to `sys.stdout`, in the cell that is running. The files that
a worker inherits lead elsewhere, such as to the terminal in which the server was started.
"""

import codecs
import io
import os
import sys
from typing import Any

from durable_parallel._wire.messages import Printed
from durable_parallel._workers.processes.pipe import Parent


class _ForwardedFile(io.FileIO):
    """A file whose writes go to the parent.

    It keeps the stream's descriptor, for native code and for the programs that items start.
    """

    def __init__(self, parent: Parent, stream_name: str, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._parent = parent
        self._stream_name = stream_name
        self._pid = os.getpid()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, data: Any) -> int:
        if os.getpid() == self._pid:  # A forked child has no socket to the parent.
            text = self._decoder.decode(bytes(data))
            if self._parent.tell(Printed(self._stream_name, text)):
                return len(data)
        return super().write(data)


def forward_printing(parent: Parent) -> None:
    """Replace this worker's `sys.stdout` and `sys.stderr`. They send whole lines."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is not None:
            buffer = io.BufferedWriter(_ForwardedFile(parent, name, descriptor))
            stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
            setattr(sys, name, stream)
