"""What `doctor` finds: the device, the versions, the plugin, and each op's check and race."""

import platform
from functools import partial
from importlib import metadata
from typing import Any

import torch

from ascend_serving.engine.compat import ascend, check, versions
from ascend_serving.engine.plugin import NAME, cpu_platform, is_allowed
from ascend_serving.engine.worker.op_choice import Verdict, choose, judge
from ascend_serving.engine.worker.vendor_ops import (
    FUSED_BY_INDUCTOR,
    SWITCH,
    OpsMode,
    left_by_environment,
    ops_mode,
)
from ascend_serving.errors import UserError
from ascend_serving.ops.device import (
    PACKAGES,
    Device,
    DeviceError,
    installed_version,
    select_device,
    version_mismatches,
)
from ascend_serving.ops.race import race
from ascend_serving.ops.registry import OPS, Function, implementation
from ascend_serving.ops.selfcheck import EPS, Case, qwen_cases, self_check

FORMAT_VERSION = 1
_TIMED_TOKENS = 256


def examine_machine() -> dict[str, Any]:
    """All that can be told before vLLM is imported."""
    problems = version_mismatches()
    if installed_version("vllm") is None:
        problems.append(f"vLLM is not installed. Install vLLM {versions.tested_versions()}.")
    fit = not problems

    registered = NAME in metadata.entry_points(group="vllm.general_plugins").names
    if not registered:
        problems.append("vLLM cannot find the plugin. Install this package with pip.")
    elif not is_allowed(NAME):
        problems.append(
            f"VLLM_PLUGINS leaves out {NAME}, so `vllm serve` and `vllm.LLM` ignore our keys. "
            "Add it to the list, or use `ascend-serving serve`."
        )

    try:
        mode = ops_mode().value
    except UserError as error:
        mode = None
        problems.append(str(error))

    device: dict[str, Any] = {"selected": None}
    try:
        choice = select_device()
        module = torch.get_device_module(choice.device.value)
        cards = range(0 if choice.device is Device.CPU else module.device_count())
        names = [module.get_device_name(card) for card in cards]
        device = {"selected": choice.device.value, "reason": choice.reason, "cards": names}
    except (DeviceError, RuntimeError) as error:
        problems.append(str(error))
    return {
        "version": FORMAT_VERSION,
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "device": device,
        "versions": {package: installed_version(package) for package in PACKAGES},
        "versions_fit": fit,
        "plugin_loads": registered and is_allowed(NAME),
        "ops_mode": mode,
        "vllm_check": None,
        "ops": {},
        "problems": problems,
    }


def examine_vllm(device: Device) -> tuple[dict[str, Any], list[str]]:
    """Whether this vLLM has each name that we use, with the signature that we rely on."""
    from vllm.platforms import current_platform

    # vllm-ascend rebinds some of those names here.
    current_platform.pre_register_and_update()
    applies = {check.Part.CPU: cpu_platform(), check.Part.ASCEND: device is Device.NPU}
    parts = [part for part in check.Part if applies.get(part, True)]
    changed = {part.name.lower(): check.problems([part]) for part in parts}
    problems = [
        f"{part.user} cannot run on this vLLM: {'; '.join(found)}. "
        f"Install vLLM {versions.tested_versions()}."
        for part, found in zip(parts, changed.values(), strict=True)
        if found
    ]
    return {"passed": not problems, "tested": versions.is_tested(), "changed": changed}, problems


def examine_ops(device: Device, on: str) -> tuple[dict[str, Any], list[str]]:
    """The choice for a plain launch. A real one may leave more to the vendor, and logs why."""
    excluded = left_by_environment()
    if device is Device.CUDA and ops_mode() is OpsMode.AUTO and not excluded:
        excluded = dict.fromkeys(OPS, f"{FUSED_BY_INDUCTOR}, except under --enforce-eager")
    ops = {
        case.op: _examine_op(case, device, on, excluded.get(case.op))
        for case in qwen_cases(torch.bfloat16)
    }
    problems = [
        f"{op} failed its self-check: {found['self_check']}. The vendor's is used."
        for op, found in ops.items()
        if found["self_check"] != "passed"
    ]
    return ops, problems


def _examine_op(case: Case, device: Device, on: str, exclusion: str | None) -> dict[str, Any]:
    ours = implementation(case.op, device)
    fault = self_check(case, ours, on)
    times: dict[str, Any] = {"ours_us": None, "vendor_us": None}
    try:
        vendor = _vendor_layer(case, device, on)
        # If ours is wrong, the vendor's runs on both sides, so that it is still timed.
        heats = race(vendor if fault else ours, vendor, partial(case.inputs, device=on), on)
        (shown,) = [heat for heat in heats if heat.tokens == _TIMED_TOKENS]
        times["ours_us"] = None if fault else round(max(shown.ours) * 1e6, 1)
        times["vendor_us"] = round(max(shown.rival) * 1e6, 1)
        raced = judge(heats)
    except Exception as error:  # Outside a worker, a vendor's layer may lack its context.
        times["vendor_error"] = f"{type(error).__name__}: {error}"
        raced = Verdict(False, "the vendor's layer could not be raced here")
    verdict = choose(exclusion, fault, lambda: raced)
    suffix = f" ({SWITCH} is off)" if ops_mode() is OpsMode.OFF else ""
    return {
        "implementation": verdict.runs_as(device) + suffix,
        "reason": verdict.reason,
        "self_check": fault or "passed",
        **times,
    }


def _vendor_layer(case: Case, device: Device, on: str) -> Function:
    """What would run in our op's place, with our op's signature."""
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    if device is Device.NPU:
        return ascend.vendor_op(case.op)
    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    config.kernel_config.ir_op_priority.set_default()
    with set_current_vllm_config(config):
        if case.op == "swiglu":
            return SiluAndMul()
        if case.op == "rope":
            rope = RotaryEmbedding(case.width, case.width, 4096, 1e6, True, case.dtype).to(on)
            return lambda positions, query, key, *_: rope(positions, query, key)
        norm = RMSNorm(case.width, EPS, dtype=case.dtype).to(on)
        return lambda *inputs: norm(*inputs[:-2])
