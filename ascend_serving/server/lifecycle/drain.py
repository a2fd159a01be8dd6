"""Stop in order: refuse new calls, let the others finish, fail those that are left, and exit.

Left alone, vLLM stops its engine without telling the requests in flight, and then waits for them.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from vllm.v1.engine.exceptions import EngineDeadError

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.log import logger

# The time for the last errors to reach their clients. A slower client is cut off.
_GOODBYE_SECONDS = 1.0
_POLL_SECONDS = 0.05


class Drain:
    def __init__(self, engine_client: Any, server: Any, api_processes: int) -> None:
        self.has_begun = False
        self._client, self._server = engine_client, server
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        # The parent of several API processes kills them the moment that the timeout is over.
        self._margin = _GOODBYE_SECONDS if api_processes > 1 else 0.0
        self._calls = 0
        compat.wrap_shutdown(engine_client, self._stop_engine)
        compat.wrap_shutdown(server, self._stop_server)

    @contextlib.contextmanager
    def waiting_for_call(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def _stop_engine(self, stop: Any, timeout: float | None = None, **more: Any) -> None:
        """After a signal vLLM calls this in a thread, and once more on the loop as it exits.

        The engine is told last, since from then on it aborts the next step of a beam search or of
        a tool loop. With several API processes, vLLM would not wait at all.
        """
        self.has_begun = True
        if timeout and threading.current_thread() is not self._loop_thread:
            logger.info("Stopping: draining in-flight requests for up to %g s.", timeout)
            deadline = time.monotonic() + timeout - self._margin
            while self._calls and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            timeout = max(0.0, deadline - time.monotonic())
        stop(timeout=timeout, **more)
        if not self._loop.is_closed():
            fail_all, requests = compat.FAIL_ALL_REQUESTS.get(), self._client.output_processor
            self._loop.call_soon_threadsafe(fail_all, requests, EngineDeadError())

    async def _stop_server(self, stop: Any, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this when the engine has stopped. Under 0.23, so does uvicorn at the signal.

        The port stays open until then. A forked engine, or the parent of several API processes,
        holds the socket too, so closing ours would leave new clients waiting with no answer.
        """
        self.has_begun = True
        deadline = time.monotonic() + self._client.vllm_config.shutdown_timeout
        while not self._client.errored and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self._server.config.timeout_graceful_shutdown = _GOODBYE_SECONDS
        await stop(*args, **kwargs)
