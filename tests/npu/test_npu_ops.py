import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ascend_serving.engine.coverage import left_to_vendor
from ascend_serving.engine.layers import install_ops
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import OPS
from tests.launch_lines import ON, T
from tests.op_cases import assert_agrees, assert_compiles, each_case, each_op


@each_case
def test_the_real_schemas_take_our_calls_and_agree(case):
    assert_agrees(case, Device.NPU, "cpu")


@each_op
def test_ops_survive_torch_compile(case):
    assert_compiles(case, Device.NPU, "cpu")


@pytest.fixture
def config(qwen):
    return EngineArgs(
        model=qwen, max_model_len=4096, additional_config={T: ON}
    ).create_engine_config()


@pytest.fixture
def model(config):
    from vllm_ascend.utils import register_ascend_customop

    with set_current_vllm_config(config):
        register_ascend_customop(config)
        rope = RotaryEmbedding(16, 16, 64, 1e4, True, torch.float32)
        return torch.nn.ModuleList([RMSNorm(32), SiluAndMul(), rope])


def test_our_ops_run_inside_vllm_ascends_layers_as_the_calls_its_passes_match(config, model):
    assert all(type(layer).__module__.startswith("vllm_ascend") for layer in model)
    excluded = left_to_vendor(config, Device.NPU, model)
    assert install_ops(model, torch.float32, Device.NPU, "cpu", excluded) == dict.fromkeys(
        OPS, "torch_npu"
    )

    targets = []

    def record(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    @torch.compile(fullgraph=True, backend=record)
    def forward(x):
        return model[0](x), model[0](x, x), model[1](x), model[2](torch.arange(3), x, x)

    with torch.no_grad():
        forward(torch.randn(3, 32))
    assert {
        "npu.npu_rms_norm",
        "npu.npu_add_rms_norm",
        "npu.npu_swiglu",
        "ascend_serving.rope_npu",
    } <= set(targets)


def test_the_vendor_keeps_a_rope_that_it_fuses_and_a_norm_with_a_bias(config, model):
    model.q_norm = torch.nn.Identity()
    model[0].bias = torch.nn.Parameter(torch.zeros(32))
    excluded = left_to_vendor(config, Device.NPU, model)
    placed = install_ops(model, torch.float32, Device.NPU, "cpu", excluded)
    assert placed == {"swiglu": "torch_npu", "rope": "vendor (it is fused with the Q and K norms)"}
