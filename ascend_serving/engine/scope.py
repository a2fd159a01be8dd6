"""Whether a launch is ours to change."""

from typing import Any

from vllm.platforms import current_platform

from ascend_serving.engine.carrier import launch_of


def is_switched_on(vllm_config: Any) -> bool:
    """The line has one of our keys, or it runs on our CPU platform, which serves any line."""
    on_our_platform = type(current_platform).__module__.startswith("ascend_serving")
    return on_our_platform or launch_of(vllm_config) is not None
