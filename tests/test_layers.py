"""Our ops inside vLLM's real layers."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ascend_serving.engine import layers, worker
from ascend_serving.engine.coverage import SWITCH, left_to_vendor, switched_off
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import OPS, implementation


@pytest.fixture(scope="module")
def config():
    return VllmConfig()


@pytest.fixture
def model(config):
    with set_current_vllm_config(config):
        rope = RotaryEmbedding(16, 16, 64, 1e4, True, torch.float32)
        return torch.nn.ModuleList(
            [RMSNorm(32), SiluAndMul(), rope, RMSNorm(32, var_hidden_size=8)]
        )


def forward(model):
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    norm, activation, rope, partial_norm = model
    positions = torch.arange(3)
    return (
        norm(x),
        norm(x, x),
        activation(x),
        rope(positions, x, x),
        rope(positions, x)[0],
        partial_norm(x),
    )


def install(model, monkeypatch, broken=(), excluded=None):
    """Returns what was placed, and the ops of ours that a forward pass then calls."""
    calls = []

    def spy(op, device):
        def call(*args):
            calls.append(op)
            result = implementation(op, device)(*args)
            return result + 1 if op in broken else result

        return call

    expected = forward(model)
    monkeypatch.setattr(layers, "implementation", spy)
    placed = layers.install_ops(model, torch.float32, Device.CPU, "cpu", excluded or {})
    calls.clear()
    torch.testing.assert_close(forward(model), expected)
    return placed, calls


def test_every_op_is_used_and_other_calls_go_to_the_vendor(model, monkeypatch):
    placed, calls = install(model, monkeypatch)
    assert placed == dict.fromkeys(OPS, "pytorch")
    assert calls == list(OPS)


def test_an_op_that_disagrees_gives_way_loudly(model, monkeypatch):
    errors = []
    monkeypatch.setattr(layers.logger, "error", lambda *args: errors.append(args))
    placed, calls = install(model, monkeypatch, broken=["swiglu"])
    assert "self-check" in placed["swiglu"] and "swiglu" not in calls
    assert [error[1] for error in errors] == ["swiglu"]


def test_a_quantised_model_keeps_the_vendors_fused_layers(model, config, monkeypatch):
    monkeypatch.setattr(config, "quant_config", object())
    _, calls = install(model, monkeypatch, excluded=left_to_vendor(config, Device.CUDA, model))
    assert calls == ["rope"]


def test_the_layers_trace_as_one_graph(model):
    expected = forward(model)
    layers.install_ops(model, torch.float32, Device.CPU, "cpu", {})
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def traced(x):
        return model[0](x), model[0](x, x), model[1](x), model[2](torch.arange(3), x, x)

    torch.testing.assert_close(traced(x), expected[:4])


def test_the_compile_cache_tells_our_ops_from_the_vendors(config, monkeypatch):
    from ascend_serving.engine.plugin import register

    register()
    before = config.compute_hash()
    monkeypatch.setattr(worker, "placement", {"rope": "triton"})
    assert config.compute_hash() != before


def test_the_switch(monkeypatch):
    monkeypatch.setenv(SWITCH, "OFF")
    assert switched_off()
    monkeypatch.setenv(SWITCH, "maybe")
    with pytest.raises(UserError, match="on or off"):
        switched_off()
