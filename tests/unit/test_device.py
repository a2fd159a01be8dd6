import os

import pytest

from ascend_serving.cli.flags import prepare_environment
from ascend_serving.engine import plugin
from ascend_serving.engine.diagnosis import examine_machine
from ascend_serving.ops import device
from ascend_serving.ops.device import Device, DeviceError, select_device

FITTING = {
    "torch": "2.10.0",
    "torch-npu": "2.10.0.post4",
    "vllm": "0.23.0",
    "vllm-ascend": "0.23.0",
}


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.delenv(device.OVERRIDE, raising=False)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)


def test_npu_then_cuda_then_cpu(monkeypatch, tmp_path):
    assert select_device().device is Device.CPU
    assert plugin.cpu_platform()
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert select_device().device is Device.CUDA
    assert plugin.cpu_platform() is None
    (tmp_path / "davinci3").touch()
    assert device.detect_device().device is Device.NPU
    monkeypatch.setenv(device.OVERRIDE, " CPU")
    assert select_device().device is Device.CPU


@pytest.mark.parametrize(
    ("value", "cause"), [("tpu", "npu, cuda or cpu"), ("cuda", "no GPU"), ("npu", "davinciN")]
)
def test_an_override_that_cannot_hold(monkeypatch, value, cause):
    monkeypatch.setenv(device.OVERRIDE, value)
    with pytest.raises(DeviceError, match=cause):
        select_device()


@pytest.mark.parametrize(
    ("versions", "readable", "cause"),
    [
        (FITTING, False, "HwHiAiUser"),
        ({}, True, "torch-npu is not installed"),
        (FITTING | {"torch": "2.11.0"}, True, "needs torch 2.10"),
        (FITTING | {"vllm": "0.24.1"}, True, "needs vllm 0.23"),
        (FITTING, True, "libhccl.so.*set_env.sh"),
    ],
)
def test_a_broken_npu_is_an_error_and_never_the_cpu(
    monkeypatch, tmp_path, versions, readable, cause
):
    def fail_to_link(name):
        raise ImportError("libhccl.so: cannot open shared object file")

    (tmp_path / "davinci0").touch()
    monkeypatch.setattr(device, "installed_version", versions.get)
    monkeypatch.setattr(device.os, "access", lambda *_: readable)
    monkeypatch.setattr(device.importlib, "import_module", fail_to_link)
    with pytest.raises(DeviceError, match=cause):
        select_device()
    assert plugin.cpu_platform() is None


def test_an_allow_list_that_hides_us_is_reported_and_mended(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    found = examine_machine()
    assert not found["plugin_loads"] and "VLLM_PLUGINS" in found["problems"][0]
    prepare_environment(on_npu=False)
    assert os.environ["VLLM_PLUGINS"] == "ascend_serving,theirs"
