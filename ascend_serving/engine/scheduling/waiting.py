"""The waiting requests, in the shape of vLLM's queue.

Between steps this is the scheduler's `waiting`, so vLLM's own counting, aborting and statistics
include it. It keeps no order: that is the policy's business.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.v1.request import Request


class WaitingQueue:
    def __init__(self, on_added: Callable[[Request], None], tally: Any = None) -> None:
        self._requests: dict[str, Request] = {}
        self._on_added = on_added
        self._tally = tally  # vLLM's summary of the queued work, where it keeps one

    def add_request(self, request: Request) -> None:
        self.put_back(request)
        self._on_added(request)

    prepend_request = add_request

    def put_back(self, request: Request) -> None:
        """Return a request that vLLM was offered and did not take."""
        self._requests[request.request_id] = request
        if self._tally is not None:
            self._tally.add(self, request)

    def take(self, request_id: str) -> Request | None:
        request = self._requests.pop(request_id, None)
        if request and self._tally is not None:
            self._tally.discard(self, request)
        return request

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.take(request.request_id)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def __len__(self) -> int:
        return len(self._requests)
