"""vLLM's own offloading connector, with a worker that takes a load's time and copies nothing."""

import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector,
)
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

from ascend_serving.engine.compat.simulation import attention_layer, spec_of
from ascend_serving.simulation.emulation.launch import HOST_TOKENS, emulated_profile
from ascend_serving.simulation.emulation.transfer import take_due


class EmulatedOffload(SimpleCPUOffloadConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        size = vllm_config.cache_config.block_size
        self._workers = vllm_config.parallel_config.world_size
        keys = vllm_config.kv_transfer_config.kv_connector_extra_config
        # The connector counts bytes, and those of a cache with no model behind it are few.
        page = spec_of(attention_layer(size)).page_size_bytes
        keys["cpu_bytes_to_use"] = max(2, keys[HOST_TOKENS] // size) * page * self._workers
        super().__init__(vllm_config, role, kv_cache_config)
        self.worker_handler = None
        self._seconds_a_block = emulated_profile().host_us * size / 1e6
        self._landings: dict[str, float] = {}

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        step: Any = self._get_connector_metadata()
        link_free_at = max([time.monotonic(), *self._landings.values()])
        for request_id in step.load_event_to_reqs.get(step.load_event, ()):
            seconds = len(step.load_cpu_blocks) * self._seconds_a_block
            self._landings[request_id] = link_free_at + seconds

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, take_due(self._landings)

    def build_connector_worker_meta(self) -> Any:
        """The link is full duplex, and a store ends within the step that computed its blocks."""
        step: Any = self._get_connector_metadata()
        if step.store_gpu_blocks:
            return SimpleCPUOffloadWorkerMetadata({step.store_event: self._workers})
        return None
