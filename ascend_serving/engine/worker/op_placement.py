"""In a worker: check and race each op, agree with the other ranks, and install those that won."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.platforms import current_platform

from ascend_serving.engine.compat.worker import layer_forward
from ascend_serving.engine.log import logger
from ascend_serving.engine.worker.layers import cases_in, install_ops, race_in_layer
from ascend_serving.engine.worker.op_choice import (
    Verdict,
    Verdicts,
    choose,
    describe,
    judge,
    remembered,
    unanimous,
)
from ascend_serving.engine.worker.vendor_ops import (
    SWITCH,
    OpsMode,
    left_to_vendor,
    ops_mode,
    spans_launches,
)
from ascend_serving.ops.device import PACKAGES, Device, installed_version
from ascend_serving.ops.registry import implementation
from ascend_serving.ops.selfcheck import Case, self_check


def place_ops(config: Any, model: torch.nn.Module, on: str) -> list[Case]:
    """Returns the cases that are now ours. Every rank must call it, even with our ops off."""
    device, dtype = Device(current_platform.device_type), config.model_config.dtype
    verdicts = decide(config, model, dtype, device, on)
    if not spans_launches(config):
        for group in (get_tp_group(), get_pp_group()):
            verdicts = unanimous(verdicts, _gathered(verdicts, group))
    chosen = [case for case, verdict in verdicts.items() if verdict.ours]
    install_ops(model, dtype, device, chosen)
    if ops_mode() is OpsMode.OFF:
        logger.info("%s is off: the vendor's layers run.", SWITCH)
    elif verdicts:
        logger.info("Ops on %s:\n%s", on, describe(verdicts, device))
    return chosen


def decide(
    config: Any, model: torch.nn.Module, dtype: torch.dtype, device: Device, on: str
) -> Verdicts:
    """This rank's own verdicts."""
    excluded, verdicts = left_to_vendor(config, device, model), {}
    for case, layer in cases_in(model, dtype).items():
        fault = None if case.op in excluded else _checked(case, device, on)
        race = partial(_raced, config, layer, case, device, on)
        verdicts[case] = choose(excluded.get(case.op), fault, race)
    return verdicts


def _checked(case: Case, device: Device, on: str) -> str | None:
    if fault := self_check(case, implementation(case.op, device), on):
        logger.error(
            "Our %s failed its self-check on %s at width %d in %s: %s. The vendor's layer "
            "takes over. Please report this with the output of `ascend-serving doctor --json`.",
            case.op, on, case.width, case.dtype, fault,
        )  # fmt: skip
    return fault


def _raced(config: Any, layer: Any, case: Case, device: Device, on: str) -> Verdict:
    def run() -> Verdict:
        # vllm-ascend's layers read both. vLLM's own way into a step would call the other ranks.
        step = override_forward_context(create_forward_context(None, config))
        with set_current_vllm_config(config), step:
            return judge(race_in_layer(layer, case, device, on))

    card = "" if on == "cpu" else torch.get_device_module(on).get_device_name(on)
    rival = layer_forward(layer).__qualname__, config.kernel_config.ir_op_priority
    key = repr((case, device, card, rival, [installed_version(name) for name in PACKAGES]))
    return remembered(Path(envs.VLLM_CACHE_ROOT) / "ascend_serving_ops", key, run)


def _gathered(verdicts: Verdicts, group: Any) -> list[Verdicts]:
    ranks = [verdicts] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, verdicts, group=group.cpu_group)
    return ranks
