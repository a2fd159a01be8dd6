import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ascend_serving.engine.worker.layers import cases_in, install_ops
from ascend_serving.engine.worker.op_placement import decide
from ascend_serving.engine.worker.vendor_ops import SWITCH, left_to_vendor
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import OPS
from tests.npu.stack import IS_0_23
from tests.support.launch_lines import ON, T
from tests.support.op_cases import assert_agrees, assert_compiles, each_case, each_op


@each_case
def test_the_real_schemas_take_our_calls_and_agree(case):
    assert_agrees(case, Device.NPU, "cpu")


@each_op
def test_ops_survive_torch_compile(case):
    assert_compiles(case, Device.NPU, "cpu")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, tmp_path):
    from vllm_ascend.ascend_config import clear_ascend_config

    clear_ascend_config()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.delenv(SWITCH, raising=False)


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
    assert left_to_vendor(config, Device.NPU, model) == {}
    install_ops(model, torch.float32, Device.NPU, cases_in(model, torch.float32))

    targets = []

    def record(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    @torch.compile(fullgraph=True, backend=record)
    def forward(x):
        return model[0](x), model[0](x, x), model[1](x), model[2](torch.arange(3), x, x)

    with torch.no_grad():
        forward(torch.randn(3, 32))
    assert {target for target in targets if target.startswith(("npu.", "atb.", "vllm."))} == {
        "npu.npu_rms_norm",
        "npu.npu_add_rms_norm",
        "npu.npu_swiglu",
        "npu.npu_mrope",
    }


@pytest.fixture
def vendor_ops_on_the_cpu(config):
    """What vllm-ascend's worker has set up by the time that it has loaded a model."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.ops import register_custom_ops as custom

    library = torch.library.Library("vllm", "IMPL")
    if IS_0_23:
        from vllm_ascend.utils import set_weight_prefetch_method

        with set_current_vllm_config(config):
            set_weight_prefetch_method(get_ascend_config().weight_prefetch_config)
    if hasattr(custom, "_maybe_chunk_residual_impl"):
        library.impl("maybe_chunk_residual", custom._maybe_chunk_residual_impl, "CPU")
    library.impl("npu_rotary_embedding", custom.rope_forward_oot, "CPU")
    yield
    library._destroy()


def test_each_op_is_raced_against_vllm_ascends_own_layer(config, model, vendor_ops_on_the_cpu):
    verdicts = decide(config, model, torch.float32, Device.NPU, "cpu")
    assert [case.op for case in verdicts] == list(OPS)
    assert all("times as long" in verdict.reason for verdict in verdicts.values()), verdicts


def test_the_vendor_keeps_the_norms_of_heads_and_the_rope_that_it_fuses(config, model):
    with set_current_vllm_config(config):
        model.query_layernorm = RMSNorm(16)
    assert set(left_to_vendor(config, Device.NPU, model)) == {"rms_norm", "rope"}


def test_the_vendor_keeps_a_norm_with_a_bias(model):
    model[0].bias = torch.nn.Parameter(torch.zeros(32))
    assert [case.op for case in cases_in(model, torch.float32)] == ["swiglu", "rope"]


@pytest.mark.skipif(not IS_0_23, reason="later versions have no FlashComm2")
def test_the_vendor_keeps_what_flashcomm2_shards_even_with_our_ops_on(config, model, monkeypatch):
    from vllm_ascend.ascend_config import get_ascend_config

    monkeypatch.setenv(SWITCH, "on")
    monkeypatch.setattr(get_ascend_config(), "enable_flashcomm2_parallel_size", 1)
    assert "add_rms_norm" in left_to_vendor(config, Device.NPU, model)
