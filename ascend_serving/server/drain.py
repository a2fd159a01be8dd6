"""Stop in order: close the port, let calls finish, fail those that are left, and exit.

Left alone, vLLM stops its engine without telling the requests in flight, and then waits for them.
"""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from vllm.logger import init_logger
from vllm.v1.engine.exceptions import EngineDeadError

logger = init_logger("vllm.ascend_serving")
# How long a client that is slow to read or to send can hold up the exit after the drain.
_GOODBYE_SECONDS = 1.0


class Drain:
    def __init__(self, engine_client: Any, server: Any) -> None:
        self._client, self._server = engine_client, server
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._calls = 0
        self._idle = threading.Event()
        self._idle.set()
        engine_client.shutdown = partial(self._stop_engine, engine_client.shutdown)
        server.shutdown = partial(self._stop_server, server.shutdown)

    @contextlib.contextmanager
    def waiting_for_call(self) -> Iterator[None]:
        self._calls += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()

    def _stop_engine(self, stop: Any, timeout: float | None = None) -> None:
        """After a signal vLLM calls this in a thread, and once more on the loop as it exits.

        The engine is told last, since from then on it aborts the next step of a beam search or of
        a tool loop. With several API processes, vLLM would not wait at all.
        """
        if timeout and threading.current_thread() is not self._loop_thread:
            logger.info("Stopping: draining in-flight requests for up to %g s.", timeout)
            deadline = time.monotonic() + timeout
            self._idle.wait(timeout)
            timeout = max(0.0, deadline - time.monotonic())
        stop(timeout=timeout)
        if not self._loop.is_closed():
            fail_all = self._client.output_processor.propagate_error
            self._loop.call_soon_threadsafe(fail_all, EngineDeadError())

    async def _stop_server(self, stop: Any, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn calls this at the signal, and vLLM calls it again when the engine has stopped."""
        for listener in sockets or ():
            # A forked engine holds the socket too. Closing ours would leave new clients waiting.
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        drain = 0 if self._client.errored else self._client.vllm_config.shutdown_timeout
        self._server.config.timeout_graceful_shutdown = drain + _GOODBYE_SECONDS
        await stop(sockets=sockets)
