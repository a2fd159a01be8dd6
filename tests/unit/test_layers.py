"""Our ops inside vLLM's real layers."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ascend_serving.engine.compat.worker import COMPILE_KEY, layer_forward, set_layer_forward
from ascend_serving.engine.diagnosis import examine_machine
from ascend_serving.engine.worker import hooks as worker
from ascend_serving.engine.worker import layers, op_placement
from ascend_serving.engine.worker.op_choice import Verdict, describe, remembered, unanimous
from ascend_serving.engine.worker.vendor_ops import SWITCH, OpsMode, left_to_vendor, ops_mode
from ascend_serving.errors import UserError
from ascend_serving.ops import race
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import OPS, implementation
from ascend_serving.ops.selfcheck import Case


@pytest.fixture(autouse=True)
def default_mode_and_no_stored_verdicts(monkeypatch, tmp_path):
    monkeypatch.delenv(SWITCH, raising=False)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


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


@pytest.fixture
def place(config, model, monkeypatch):
    """Choose and install the ops. By a mock clock, ours take half the vendor's time, or twice."""
    calls, clock = [], SimpleNamespace(ours=0.0)

    def timer(call):
        clock.ours = 1.0
        call()
        return (clock.ours,)

    def run(broken=(), slow=()):
        """Returns each op's reason, and the ops of ours that a forward pass then calls."""

        def spy(op, device):
            def call(*args):
                calls.append(op)
                clock.ours = 2.0 if op in slow and len(args[0]) > 100 else 0.5
                result = implementation(op, device)(*args)
                return result + 1 if op in broken else result

            return call

        expected = forward(model)
        monkeypatch.setattr(layers, "implementation", spy)
        monkeypatch.setattr(op_placement, "implementation", spy)
        verdicts = op_placement.decide(config, model, torch.float32, Device.CPU, "cpu")
        chosen = [case for case, verdict in verdicts.items() if verdict.ours]
        vendor = [layer_forward(layer) for layer in model]
        layers.install_ops(model, torch.float32, Device.CPU, chosen)
        calls.clear()
        torch.testing.assert_close(forward(model), expected)
        for layer, original in zip(model, vendor, strict=True):
            set_layer_forward(layer, original)
        return {case.op: verdict.reason for case, verdict in verdicts.items()}, list(calls)

    monkeypatch.setattr(race, "_time_on_cpu", timer)
    return run


def test_every_op_that_wins_is_used_and_other_calls_go_to_the_vendor(place):
    assert place()[1] == list(OPS)


@pytest.mark.parametrize("op", OPS)
def test_an_op_that_is_slower_at_any_size_runs_only_when_switched_on(op, place, monkeypatch):
    reasons, calls = place(slow=[op])
    assert calls == [other for other in OPS if other != op]
    assert reasons[op] == "ours took 2.00 times as long at 256 tokens"
    monkeypatch.setenv(SWITCH, "on")
    assert place(slow=[op])[1] == list(OPS)
    monkeypatch.setenv(SWITCH, "off")
    assert place()[1] == []


def test_the_next_start_keeps_the_verdict_of_the_race_but_checks_again(place):
    first = place(slow=["rope"])
    assert place(slow=["swiglu"]) == first
    assert "swiglu" not in place(broken=["swiglu"])[1]


def test_a_store_that_is_damaged_or_cannot_be_written_only_costs_a_race(tmp_path):
    won, lost = Verdict(True, "won"), Verdict(False, "lost")
    remembered(tmp_path, "key", lambda: won)
    (stored,) = tmp_path.iterdir()
    stored.write_text("[")
    assert remembered(tmp_path, "key", lambda: lost) == lost
    assert remembered(stored, "key", lambda: lost) == lost


def test_a_race_that_fails_leaves_the_op_to_the_vendor(place, monkeypatch):
    monkeypatch.setattr(race, "_time_on_cpu", lambda call: 1 / 0)
    reasons, calls = place()
    assert calls == [] and "ZeroDivisionError" in reasons["rope"]


def test_on_a_card_a_quick_launch_does_not_excuse_a_slow_kernel():
    assert race.Heat(8, ours=(10.0, 6.0), rival=(40.0, 5.0)).lost
    assert not race.Heat(8, ours=(10.0, 5.1), rival=(40.0, 5.0)).lost


@pytest.mark.parametrize("mode", ["auto", "on"])
def test_an_op_that_disagrees_gives_way_loudly(mode, place, monkeypatch):
    errors = []
    monkeypatch.setenv(SWITCH, mode)
    monkeypatch.setattr(op_placement.logger, "error", lambda *args: errors.append(args))
    reasons, calls = place(broken=["swiglu"])
    assert "self-check" in reasons["swiglu"] and "swiglu" not in calls
    assert [error[1] for error in errors] == ["swiglu"]


def test_one_ranks_objection_holds_for_all_and_shows_in_the_log():
    narrow, wide = Case("rms_norm", 64, torch.float32), Case("rms_norm", 256, torch.float32)
    won, lost = Verdict(True, "it won"), Verdict(False, "it lost")
    ranks = [{narrow: won, wide: won}, {narrow: lost, wide: won}]
    assert [unanimous(mine, ranks)[narrow].ours for mine in ranks] == [False, False]
    assert describe(unanimous(ranks[0], ranks), Device.CUDA).splitlines() == [
        "  rms_norm: vendor at width 64 (on another rank, it lost)",
        "  rms_norm: triton at width 256 (it won)",
    ]


@pytest.mark.parametrize(
    ("section", "changes", "under_auto", "under_on"),
    [
        (None, {}, OPS, OPS),
        (None, {"quant_config": object()}, ("rope",), ("rope",)),
        (None, {"speculative_config": SimpleNamespace(method="dflash")}, OPS[:3], OPS[:3]),
        ("compilation_config", {"mode": 3, "backend": "inductor"}, (), OPS),
        ("parallel_config", {"nnodes": 2}, (), OPS),
    ],
)
def test_the_vendor_keeps_what_a_launch_relies_on(
    section, changes, under_auto, under_on, config, model, monkeypatch
):
    for name, value in changes.items():
        monkeypatch.setattr(getattr(config, section) if section else config, name, value)
    for mode, ours in (("auto", under_auto), ("on", under_on)):
        monkeypatch.setenv(SWITCH, mode)
        assert set(OPS) - set(left_to_vendor(config, Device.CUDA, model)) == set(ours)


def test_on_the_cpu_ours_and_the_vendors_round_alike(model):
    """Otherwise a close race would decide a seeded request's text."""
    x, residual = torch.randn(2, 40, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    norm, activation, rope, _ = model.bfloat16()

    def outputs():
        return norm(x), norm(x, residual), activation(x), rope(torch.arange(40), x, residual)

    vendor, cases = outputs(), layers.cases_in(model, torch.bfloat16)
    layers.install_ops(model, torch.bfloat16, Device.CPU, cases)
    assert [case.op for case in cases] == list(OPS)
    torch.testing.assert_close(outputs(), vendor, rtol=0, atol=0)


def test_the_layers_trace_as_one_graph(model):
    expected = forward(model)
    layers.install_ops(model, torch.float32, Device.CPU, layers.cases_in(model, torch.float32))
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def traced(x):
        return model[0](x), model[0](x, x), model[1](x), model[2](torch.arange(3), x, x)

    torch.testing.assert_close(traced(x), expected[:4])


def test_the_compile_cache_tells_our_ops_from_the_vendors(config, monkeypatch):
    from ascend_serving.engine.plugin import register

    register()
    before = COMPILE_KEY.get()(config)
    monkeypatch.setattr(worker, "placement", ["rope"])
    assert COMPILE_KEY.get()(config) != before


def test_the_switch(monkeypatch):
    assert ops_mode() is OpsMode.AUTO
    for value, mode in {"OFF": "off", "0": "off", "false": "off", "1": "on", "true": "on"}.items():
        monkeypatch.setenv(SWITCH, value)
        assert ops_mode() == mode
    monkeypatch.setenv(SWITCH, "maybe")
    with pytest.raises(UserError, match="auto, on or off"):
        ops_mode()
    assert any("auto, on or off" in problem for problem in examine_machine()["problems"])
