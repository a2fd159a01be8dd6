"""Append lines to a file from a thread, so that no request waits for the disk or fails with it."""

import atexit
import os
import threading
from pathlib import Path

from ascend_serving.engine.log import logger
from ascend_serving.server.accounting.metrics import LOG_LINES_DROPPED

MAX_PENDING_BYTES = 64 << 20
_WAIT_AT_EXIT = 2.0


class LogWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._pending_bytes = 0  # of `_lines`, and of those being written
        self._dropping = False
        threading.Thread(target=self._run, name="request log", daemon=True).start()
        atexit.register(self.flush, _WAIT_AT_EXIT)

    def write(self, line: bytes) -> None:
        with self._changed:
            if has_room := self._pending_bytes + len(line) <= MAX_PENDING_BYTES:
                self._lines.append(line)
                self._pending_bytes += len(line)
                self._changed.notify_all()
        if not has_room:
            self._drop(1, "the disk is too slow")

    def flush(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._pending_bytes, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                data, self._lines = b"".join(self._lines), []
            self._append(data)
            with self._changed:
                self._pending_bytes -= len(data)
                self._changed.notify_all()

    def _append(self, data: bytes) -> None:
        """The file is opened anew each time, so it may be moved, emptied or removed at will."""
        try:
            with open(self._path, "ab+", buffering=0, opener=_not_for_others) as file:
                size = os.fstat(file.fileno()).st_size
                # A crash or a full disk may have left half a line.
                if size and os.pread(file.fileno(), 1, size - 1) not in b"\n":
                    file.write(b"\n")
                # One write to a regular file is whole, even beside other API processes' writes.
                while data:
                    data = data[file.write(data) :]
            self._dropping = False
        except OSError as error:
            self._drop(data.count(b"\n"), str(error.strerror))

    def _drop(self, lines: int, cause: str) -> None:
        LOG_LINES_DROPPED.inc(lines)
        if not self._dropping:
            self._dropping = True
            logger.warning("The request log %s is losing lines: %s.", self._path, cause)


def _not_for_others(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)
