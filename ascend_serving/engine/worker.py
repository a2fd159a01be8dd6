"""Hook every worker, whatever its class and executor, after it loads the model."""

import hashlib
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from ascend_serving.engine import request_guards, seams, worker_seams
from ascend_serving.engine.coverage import SWITCH, left_to_vendor, switched_off
from ascend_serving.engine.scope import is_switched_on
from ascend_serving.ops.device import Device

logger = init_logger("vllm.ascend_serving")
# What runs where in this process. Part of the compile cache's key, or a graph that was traced with
# one of our ops would be reused after that op was switched off or failed its check.
placement: dict[str, str] = {}


def install() -> None:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    WorkerWrapperBase.load_model = _load_model
    seams.wrap(VllmConfig, "compute_hash")(_compute_hash)
    request_guards.install()


def _load_model(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapper.worker.load_model(*args, **kwargs)
    config = wrapper.vllm_config
    placement.clear()
    if not is_switched_on(config):
        return
    worker_seams.check(worker_seams.ON_EVERY_DEVICE)
    if switched_off():
        logger.info("%s is off: the vendor's layers run.", SWITCH)
        return
    from ascend_serving.engine.layers import install_ops

    device, model = Device(current_platform.device_type), wrapper.worker.get_model()
    excluded = left_to_vendor(config, device, model)
    on = str(wrapper.worker.device)
    placement.update(install_ops(model, config.model_config.dtype, device, on, excluded))
    logger.info("Ops on %s: %s.", on, ", ".join(f"{op}: {by}" for op, by in placement.items()))


def _compute_hash(original: Any, config: Any) -> str:
    key = original(config)
    if not placement:
        return key
    return hashlib.sha256(f"{key}{sorted(placement.items())}".encode()).hexdigest()[: len(key)]
