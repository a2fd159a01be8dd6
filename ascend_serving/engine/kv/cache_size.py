"""Report a KV cache too small for one request as a setting to change, without a traceback."""

import multiprocessing
from typing import Any

from ascend_serving.engine.compat.launch import KV_CACHE_CONFIGS
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.log import logger

# vLLM's own advice starts here. It names Python arguments, one of which our CPU platform ignores.
_ADVICE = " Try increasing"


def install() -> None:
    KV_CACHE_CONFIGS.wrap(_get_kv_cache_configs)


def _get_kv_cache_configs(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(config, *args, **kwargs)
    except ValueError as error:
        cause, too_small, _ = str(error).partition(_ADVICE)
        own_process = multiprocessing.current_process().name.startswith("EngineCore")
        if not too_small or not own_process or launch_of(config) is None:
            raise
        logger.error("%s Lower --max-model-len, or raise --kv-cache-memory-bytes.", cause)
        raise SystemExit(1) from None
