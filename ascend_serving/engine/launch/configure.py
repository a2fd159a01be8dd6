"""Resolve a line that has our keys, and have vLLM build the config for it."""

import os
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from vllm.platforms import current_platform

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.resolve import resolve
from ascend_serving.config.launch.scheduler_choice import OUR_SCHEDULER
from ascend_serving.config.schema import SCHEDULER
from ascend_serving.engine.compat.launch import is_diffusion
from ascend_serving.engine.launch.arguments import apply_launch, read_line
from ascend_serving.engine.launch.checkpoint import cause_of
from ascend_serving.engine.launch.resolved import attach
from ascend_serving.engine.launch.summary import as_table, summarise
from ascend_serving.engine.log import logger
from ascend_serving.engine.worker.vendor_ops import ops_mode
from ascend_serving.ops.device import OVERRIDE, Choice, Device, DeviceError, select_device


def configure(args: Any, usage_context: Any, create_config: Callable[[Any], Any]) -> Any:
    ops_mode()  # refuses a bad value before any weights load
    choice = _serving_device()
    line = read_line(args, choice.device, usage_context)
    launch = resolve(line)
    try:
        config = create_config(apply_launch(args, line, launch))
    except (ValueError, AssertionError, RuntimeError) as error:  # vllm-ascend refuses with each
        raise LaunchError(*_unknown_keys(error) or [f"vLLM says: {cause_of(error)}"]) from None
    if launch.policy and is_diffusion(config):
        raise LaunchError(f"A diffusion model needs vLLM's own scheduler. Remove {SCHEDULER}.")
    if launch.policy and (other := config.scheduler_config.scheduler_cls) != OUR_SCHEDULER:
        raise LaunchError(f"The line selects both our scheduler and {other}. Remove one of them.")
    summary = summarise(line, launch)
    attach(config, launch, summary, line)
    table = as_table(summary | {"device": f"{choice.device.value} ({choice.reason})"})
    logger.info("ascend-serving:\n%s", table)
    for warning in launch.warnings:
        logger.warning("%s", warning)
    return config


def _unknown_keys(error: Exception) -> list[str]:
    if not isinstance(error, ValidationError):
        return []
    # vllm-ascend reads its keys while the whole config is validated, and vLLM its sections before.
    owner = "vllm-ascend" if error.title == "VllmConfig" else f"vLLM's {error.title}"
    return [
        f"This version of {owner} has no key {'.'.join(map(str, fault['loc']))}. "
        "Correct it, or remove it."
        for fault in error.errors()
        if fault["type"] == "unexpected_keyword_argument"
    ]


def _serving_device() -> Choice:
    """Our choice, held against the platform that vLLM has already loaded."""
    choice = select_device()
    loaded = current_platform.device_type
    if loaded == choice.device.value:
        return choice
    asked = os.environ.get(OVERRIDE, "").strip()
    if loaded == Device.NPU.value and choice.device is Device.CPU and not asked:
        return Choice(Device.NPU, "vllm-ascend is loaded")
    raise DeviceError(
        f"The device should be {choice.device.value} ({choice.reason}), but vLLM loaded its "
        f"{loaded or 'empty'} platform. Launch with `ascend-serving serve`, which sets "
        f"VLLM_PLUGINS to suit, or set {OVERRIDE}."
    )
