"""Our keys beside vllm-ascend's, by the rules alone. tests/npu tries the real platform."""

import pytest

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import LaunchLine, Model
from ascend_serving.config.launch.resolve import resolve
from ascend_serving.config.modelarts import ascend_keys
from ascend_serving.ops.device import Device
from tests.support.deployments import SLO
from tests.support.launch_lines import ON, S, T

RECOMPUTE, NESTED = ascend_keys.RECOMPUTE, ascend_keys.SECTION
SCHEDULERS = {
    "decoder_append_prefill_enable": "true",
    "dyntra_lb_config": ON,
    "batch_job_sched_config": ON,
    "short_request_first_config": ON | {"threshold": 512},
    "profiling_chunk_config": ON,
    "SLO_limits_for_dynamic_batch": 40,
}


def launch(config, **facts):
    model = Model("model", "qwen3", 32_768)
    return resolve(LaunchLine(model, Device.NPU, config, 2048, 256, **facts))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("key", SCHEDULERS)
def test_a_second_scheduler_is_refused_by_its_name_on_the_line(key, nested):
    other = {NESTED: {key: SCHEDULERS[key]}} if nested else {key: SCHEDULERS[key]}
    with pytest.raises(LaunchError, match=f"enabled and {f'{NESTED}.' * nested}{key} each"):
        launch(SLO | other, kv_role="kv_consumer")
    assert launch({T: ON} | other, kv_role="kv_consumer").policy is None


@pytest.mark.parametrize(
    "other",
    [
        {RECOMPUTE: True, NESTED: {RECOMPUTE: False}},
        {NESTED: {"dyntra_lb_config": {"enabled": "false"}, "batch_job_sched_config": {}}},
        {"SLO_limits_for_dynamic_batch": -1, NESTED: None},
        {NESTED: {"enable_balance_scheduling": True}},
    ],
)
def test_these_select_no_other_scheduler(other):
    assert launch(SLO | other).policy


@pytest.mark.parametrize("key", [{RECOMPUTE: True}, {NESTED: {RECOMPUTE: True}}])
def test_ours_runs_on_the_recompute_scheduler_of_a_decode_node(key):
    resolved = launch(SLO | key, kv_role="kv_consumer")
    assert resolved.policy and not resolved.warnings
    assert launch({T: ON} | key, kv_role="kv_consumer").policy is None
    with pytest.raises(LaunchError, match="only on a decode"):
        launch(SLO | key)


@pytest.mark.parametrize(
    ("budget", "keys", "step", "warned"),
    [
        (None, {}, 8192, False),
        (16_384, {}, 16_384, False),
        (16_384, {"chunk_size": 1024}, 1024, False),
        (16_384, {"slo": None}, 2048, False),
        (32_768, {"constraints": "modelarts"}, 8192, False),
        (40_960, {}, 40_960, False),
        (131_072, {}, 8192, True),
    ],
)
def test_an_slo_keeps_the_step_that_a_line_was_tuned_for(budget, keys, step, warned):
    resolved = launch({S: SLO[S] | keys}, budget=budget)
    assert resolved.policy.step_tokens == resolved.buffer_tokens == step
    assert any("set chunk_size" in warning for warning in resolved.warnings) == warned


def test_leaving_keys_out_keeps_their_neighbours_and_the_original():
    section = {"fuse_allreduce_rms": True, "fuse_norm_quant": False}
    config = {"ascend_compilation_config": section, "layer_sharding": [], "refresh": True}
    kept = ascend_keys.without(config, ascend_keys.removed_keys(config))
    assert kept == {"ascend_compilation_config": {"fuse_norm_quant": False}, "refresh": True}
    assert len(section) == 2


def test_a_budget_under_a_full_batch_of_drafts_stands_as_it_is_written():
    assert launch(SLO, budget=164, seats=32, decode_tokens=6).buffer_tokens == 164
