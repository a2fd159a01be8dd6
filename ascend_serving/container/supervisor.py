"""Run the server as a child: pass SIGHUP on, delay SIGTERM, stop in time, and leave nothing."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import time

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 4  # after the drain, before the server is killed
_PR_SET_PDEATHSIG = 1


def supervise(command: list[str], linger: float, drain: float) -> int:
    """After SIGTERM the server goes on for `linger` seconds, or until a second signal."""
    stop_at = kill_at = math.inf

    def on_signal(number: int, frame: object) -> None:
        nonlocal stop_at
        waits = number == signal.SIGTERM and stop_at == math.inf
        stop_at = time.monotonic() + linger * waits

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    prctl = ctypes.CDLL(None).prctl
    # The server inherits this, so a reload that comes while it starts does not end it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    server = subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    )

    def pass_on(number: int, frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(server.pid, number)

    signal.signal(signal.SIGHUP, pass_on)
    try:
        while (code := _reap(server.pid)) is None:
            now = time.monotonic()
            if now >= kill_at:
                return 1
            if now >= stop_at and kill_at == math.inf:
                os.kill(server.pid, signal.SIGTERM)
                kill_at = now + drain + _EXIT_SECONDS
            time.sleep(_POLL_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
    # A server that is stopped while it loads ends by the signal, or as if interrupted.
    if kill_at < math.inf and code in (-signal.SIGTERM, 128 + signal.SIGINT):
        return 0
    return code if code >= 0 else 128 - code


def _reap(server: int) -> int | None:
    """The server's exit code, once it has one. Process 1 also inherits every orphan."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == server:
            return os.waitstatus_to_exitcode(status)
        if pid == 0:
            return None
