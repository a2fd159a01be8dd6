"""Choose the device: NPU, then CUDA, then CPU. Nothing here initialises one."""

import importlib
import os
from dataclasses import dataclass
from enum import Enum
from importlib import metadata
from pathlib import Path

OVERRIDE = "ASCEND_SERVING_DEVICE"
DEVICE_FILES = Path("/dev")
_NPU_CONTROL_FILES = ("davinci_manager", "devmm_svm", "hisi_hdc")
# Each pair must agree in its major and minor version.
NPU_PAIRS = (("torch", "torch-npu"), ("vllm", "vllm-ascend"))
PACKAGES = (
    "ascend-serving", "vllm", "torch", "transformers", "triton",
    "vllm-ascend", "torch-npu", "triton-ascend",
)  # fmt: skip


class Device(str, Enum):
    NPU = "npu"
    CUDA = "cuda"
    CPU = "cpu"


class DeviceError(RuntimeError):
    """The wanted device cannot be used. The message names the cause and the fix."""


@dataclass(frozen=True)
class Choice:
    device: Device
    reason: str


def select_device() -> Choice:
    """The device to serve on. An NPU that is present but broken is an error."""
    choice = detect_device()
    if choice.device is Device.NPU and (fault := _npu_fault()):
        raise DeviceError(
            f"The NPU cannot be used: {fault} To serve without it, set {OVERRIDE} to cuda or cpu."
        )
    if choice.device is Device.CUDA and not _has_gpu():
        raise DeviceError(
            f"{OVERRIDE}=cuda, but torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            f"or unset {OVERRIDE}."
        )
    return choice


def detect_device() -> Choice:
    """The device that this machine is meant to use, whether or not it works."""
    if name := os.environ.get(OVERRIDE, "").strip().lower():
        try:
            return Choice(Device(name), f"{OVERRIDE}={name}")
        except ValueError:
            raise DeviceError(f"{OVERRIDE}={name} is no device. Use npu, cuda or cpu.") from None
    if cards := _npu_cards():
        return Choice(Device.NPU, f"found {cards[0]}")
    if _has_gpu():
        return Choice(Device.CUDA, "no NPU found, and torch sees a GPU")
    return Choice(Device.CPU, "no NPU or GPU found")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def version_mismatches() -> list[str]:
    """The installed NPU packages that were built for another torch or vLLM."""
    mismatches = []
    for host, plugin in NPU_PAIRS:
        have, want = installed_version(host), installed_version(plugin)
        if have and want and have.split(".")[:2] != want.split(".")[:2]:
            series = ".".join(want.split(".")[:2])
            mismatches.append(
                f"{plugin} {want} needs {host} {series}, but {host} {have} is installed. "
                f"Install {host} {series}, or start from the vllm-ascend image."
            )
    return mismatches


def _npu_cards() -> list[Path]:
    return sorted(DEVICE_FILES.glob("davinci[0-9]*"))


def _has_gpu() -> bool:
    import torch

    # Asks NVML, so unlike is_available() it leaves CUDA safe to fork.
    return torch.cuda.device_count() > 0


def _npu_fault() -> str | None:
    cards = _npu_cards()
    if not cards:
        return (
            f"there is no {DEVICE_FILES}/davinciN. Install the driver, or pass the card to the "
            "container with --device."
        )
    controls = [path for name in _NPU_CONTROL_FILES if (path := DEVICE_FILES / name).exists()]
    denied = [path for path in controls + cards if not os.access(path, os.R_OK | os.W_OK)]
    # A shared machine may withhold some of its cards.
    if set(denied) & set(controls) or set(denied) >= set(cards):
        return (
            f"this user may not open {denied[0]}. Add the user to the group that owns it "
            "(usually HwHiAiUser)."
        )
    for _, package in NPU_PAIRS:
        if installed_version(package) is None:
            return f"{package} is not installed. Start from the vllm-ascend image, or install it."
    if mismatches := version_mismatches():
        return " ".join(mismatches)
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        return (
            f"torch_npu does not load ({error.__cause__ or error}). Source CANN first: "
            "`source /usr/local/Ascend/ascend-toolkit/set_env.sh` and "
            "`source /usr/local/Ascend/nnal/atb/set_env.sh`."
        )
    return None
