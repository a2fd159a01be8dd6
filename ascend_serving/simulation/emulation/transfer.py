"""Stands in for a connector that moves KV between cards. It takes the time and moves nothing.

A proxy sees NixlConnector's protocol: it sends `do_remote_decode` to the prefill node, and passes
the answer's `kv_transfer_params` to the decode node.
"""

import time
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.request import RequestStatus

from ascend_serving.simulation.emulation.launch import emulated_profile

Handover = tuple[bool, dict[str, Any] | None]


@dataclass
class Fetches(KVConnectorMetadata):
    tokens: dict[str, int]


def _asks(request: Any, key: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(key))


def take_due(landings: dict[str, float]) -> set[str]:
    now = time.monotonic()
    due = {request_id for request_id, at in landings.items() if at <= now}
    for request_id in due:
        del landings[request_id]
    return due


class EmulatedTransfer(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        self._seconds_a_token = emulated_profile().transfer_us / 1e6
        self._to_fetch: dict[str, int] = {}
        self._arrivals: dict[str, float] = {}

    # The scheduler calls these.

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        remote = request.num_prompt_tokens - computed if _asks(request, "do_remote_prefill") else 0
        return max(0, remote), remote > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, external_tokens: int) -> None:
        if _asks(request, "do_remote_prefill"):
            request.kv_transfer_params["do_remote_prefill"] = False  # once preempted, it recomputes
            if external_tokens:
                self._to_fetch[request.request_id] = external_tokens

    def build_connector_meta(self, scheduler_output: Any) -> Fetches:
        fetches, self._to_fetch = Fetches(self._to_fetch), {}
        return fetches

    def request_finished(self, request: Any, block_ids: Any) -> Handover:
        ran_to_its_limit = request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        if not (ran_to_its_limit and _asks(request, "do_remote_decode")):
            return False, None
        return False, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine_id,
            "remote_request_id": request.request_id,
        }

    request_finished_all_groups = request_finished

    # The worker calls these.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for request_id, tokens in self._get_connector_metadata().tokens.items():
            link_free_at = max([time.monotonic(), *self._arrivals.values()])
            self._arrivals[request_id] = link_free_at + tokens * self._seconds_a_token

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, take_due(self._arrivals)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after all of its KV has arrived."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """The decode node fetches, so nothing is sent."""

    def wait_for_save(self) -> None:
        """Nothing is sent."""
