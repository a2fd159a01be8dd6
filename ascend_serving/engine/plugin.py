"""The two entry points that vLLM loads. Both run in every process, so they import little."""

import os
import sys

from ascend_serving.config.sources.emulation import PLATFORM, emulated_device
from ascend_serving.ops.device import Device, detect_device, installed_version

NAME = "ascend_serving"
_registered = False


def register() -> None:
    global _registered
    if not _registered:
        _registered = True
        from ascend_serving.engine.launch import hooks

        hooks.install()


def cpu_platform() -> str | None:
    """Our platform, only where nothing else would serve: vLLM allows one out-of-tree platform."""
    if emulated_device():
        return PLATFORM
    has_cpu_kernels = "cpu" in (installed_version("vllm") or "") or sys.platform == "darwin"
    ascend_loads = installed_version("vllm-ascend") is not None and is_allowed("ascend")
    if has_cpu_kernels or ascend_loads or detect_device().device is not Device.CPU:
        return None
    return "ascend_serving.engine.cpu.platform.TorchCpuPlatform"


def is_allowed(plugin: str) -> bool:
    """`VLLM_PLUGINS`, where it is set, is an allow-list."""
    allowed = os.environ.get("VLLM_PLUGINS")
    return allowed is None or plugin in allowed.split(",")
