"""Keeps the end of what a service or a healthcheck prints, for error messages."""

import os
import threading
import time

_KEPT_BYTES, _SHOWN_LINES = 500, 5
_PIPE_BYTES, _PAUSE_SECONDS, _END_SECONDS = 2**16, 0.005, 1


class OutputTail:
    def __init__(self, reader: int, writer: int) -> None:
        """Take over both ends of a pipe. Until `close`, `writer` keeps the pipe open for processes that come later."""
        self._writer, self._kept = os.fdopen(writer, "wb"), b""
        self._reading = threading.Thread(target=self._read, args=[reader], daemon=True)
        self._reading.start()

    def close(self) -> None:
        self._writer.close()

    def text(self) -> str:
        """Return the last lines as one. Call this once the process has ended."""
        self.close()
        self._reading.join(_END_SECONDS)  # A process that was left behind may hold the pipe open.
        return " ".join(self._kept.decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:])

    def _read(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_PIPE_BYTES):
                self._kept = (self._kept + chunk)[-_KEPT_BYTES:]
                time.sleep(_PAUSE_SECONDS)  # Otherwise a flood of output would keep the node daemon busy.
