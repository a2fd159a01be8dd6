"""Carry the resolved launch to the engine and worker processes, inside vLLM's own config.

It rides on the scheduler's section: `additional_config` must reach vllm-ascend without our keys,
and vLLM rebuilds the top-level object from its declared fields.
"""

from dataclasses import replace
from typing import Any

from vllm.platforms import current_platform

from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.launch.resolve import Launch
from ascend_serving.config.sources.api_keys import has_tenant_keys
from ascend_serving.scheduler.settings import Settings


def attach(vllm_config: Any, launch: Launch, summary: dict[str, Any], line: LaunchLine) -> None:
    picklable = replace(line, model=replace(line.model, render=None))
    vllm_config.scheduler_config.ascend_serving_line = picklable
    vllm_config.scheduler_config.ascend_serving = launch
    vllm_config.scheduler_config.ascend_serving_summary = summary


def launch_of(vllm_config: Any) -> Launch | None:
    """None where the line had none of our keys."""
    return getattr(vllm_config.scheduler_config, "ascend_serving", None)


def policy_of(vllm_config: Any) -> Settings | None:
    """None under vLLM's own scheduler."""
    launch = launch_of(vllm_config)
    return launch.policy if launch else None


def keeps_tenants_apart(vllm_config: Any) -> bool:
    """Whether a tenant may hit only its own cached prompts, under either scheduler."""
    launch = launch_of(vllm_config)
    return launch.sharing == "tenant" if launch else has_tenant_keys()


def line_of(vllm_config: Any) -> LaunchLine:
    return vllm_config.scheduler_config.ascend_serving_line


def summary_of(vllm_config: Any) -> dict[str, Any]:
    return vllm_config.scheduler_config.ascend_serving_summary


def is_switched_on(vllm_config: Any) -> bool:
    """The line has one of our keys, or it runs on our CPU platform, which serves any line."""
    on_our_platform = type(current_platform).__module__.startswith("ascend_serving")
    return on_our_platform or launch_of(vllm_config) is not None
