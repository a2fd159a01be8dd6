"""Hook every worker, whatever its class and executor, after it loads the model."""

import hashlib
from typing import Any

from ascend_serving.engine.compat import seams, worker_seams
from ascend_serving.engine.launch.resolved import is_switched_on

# Our ops that run in this process. They are part of the compile cache's key, or a graph that was
# traced with one would be reused after it gave way to the vendor's layer.
placement: list[str] = []


def install() -> None:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    WorkerWrapperBase.load_model = _load_model
    seams.wrap(VllmConfig, "compute_hash")(_compute_hash)


def _load_model(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    placement.clear()
    wrapper.worker.load_model(*args, **kwargs)
    if is_switched_on(wrapper.vllm_config):
        from ascend_serving.engine.worker.op_placement import place_ops

        seams.check(worker_seams.ON_EVERY_DEVICE)
        worker = wrapper.worker
        chosen = place_ops(wrapper.vllm_config, worker.get_model(), str(worker.device))
        placement.extend(map(str, chosen))


def _compute_hash(original: Any, config: Any) -> str:
    key = original(config)
    if not placement:
        return key
    return hashlib.sha256(f"{key}{sorted(placement)}".encode()).hexdigest()[: len(key)]
