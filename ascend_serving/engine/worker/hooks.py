"""Hook every worker, whatever its class and executor, after it loads the model."""

from typing import Any

from ascend_serving.engine.compat.worker import COMPILE_KEY, extended_compile_key, on_load_model
from ascend_serving.engine.launch.resolved import is_switched_on

# Our ops that run in this process. They are part of the compile cache's key, or a graph that was
# traced with one would be reused after it gave way to the vendor's layer.
placement: list[str] = []


def install() -> None:
    on_load_model(_load_model)
    COMPILE_KEY.wrap(_compile_key)


def _load_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    placement.clear()
    worker = wrapper.worker
    result = worker.load_model(*args, **kwargs)
    if is_switched_on(wrapper.vllm_config):
        from ascend_serving.engine.worker.op_placement import place_ops

        chosen = place_ops(wrapper.vllm_config, worker.get_model(), str(worker.device))
        placement.extend(map(str, chosen))
    return result


def _compile_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    key = original(*args, **kwargs)
    return extended_compile_key(key, sorted(placement)) if placement else key
