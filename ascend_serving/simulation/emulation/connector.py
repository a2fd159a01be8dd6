"""Drive the worker's half of a KV connector, as a model runner does around a forward pass."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import create_forward_context
from vllm.v1.outputs import KVConnectorOutput


class WorkerConnector:
    """The cache that it registers has the real blocks, and four bytes to a token."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, layer: str) -> None:
        self._layer = layer
        shape = (kv_cache_config.num_blocks, 1, vllm_config.cache_config.block_size, 2)
        self._cache = torch.zeros(shape, dtype=torch.float16)
        self._context = create_forward_context({}, vllm_config)
        self._connector = KVConnectorFactory.create_connector(
            vllm_config, KVConnectorRole.WORKER, kv_cache_config
        )
        self._connector.register_kv_caches({layer: self._cache})

    def run(self, step: Any) -> Any:
        connector = self._connector
        connector.handle_preemptions(step.kv_connector_metadata)
        connector.bind_connector_metadata(step.kv_connector_metadata)
        connector.start_load_kv(self._context)
        if step.total_num_scheduled_tokens:
            connector.wait_for_layer_load(self._layer)
            connector.save_kv_layer(self._layer, self._cache, None)
            connector.wait_for_save()
        sent, received = connector.get_finished(step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=sent,
            finished_recving=received,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return output

    def shutdown(self) -> None:
        self._connector.shutdown()
