"""`vllm.LLM`, also taking the keywords that vLLM has removed."""

from typing import Any

import vllm

from ascend_serving.engine import plugin
from ascend_serving.engine.launch import hooks


class LLM(vllm.LLM):
    """Also takes `preemption_mode`, `swap_space`, `num_scheduler_steps` and `priority_weights`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        plugin.register()
        old = {name: kwargs.pop(name) for name in hooks.OLD_FLAGS if name in kwargs}
        token = hooks.old_keywords.set(old)
        try:
            super().__init__(*args, **kwargs)
        finally:
            hooks.old_keywords.reset(token)
