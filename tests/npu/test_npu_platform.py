import pytest
from vllm.platforms import current_platform

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.scheduler_choice import OUR_SCHEDULER
from ascend_serving.engine.compat import ascend, check
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.plugin import cpu_platform
from ascend_serving.traces.run import Outcome
from ascend_serving.traces.synthetic import synthetic
from tests.npu.stack import IS_0_23, configure
from tests.support.deployments import write_experts
from tests.support.harness import MODES, ours, trace, watch
from tests.support.launch_lines import ACCEPTED, CHUNKING, ON, REFUSED, SPECULATING, G, S, T, line
from tests.support.model_kinds import write_kind
from tests.support.models import write_config


def test_our_cpu_platform_stays_out_of_the_way():
    assert type(current_platform).__name__ == "NPUPlatform"
    assert cpu_platform() is None


def test_vllm_ascend_has_every_name_that_we_use():
    assert check.problems([check.Part.ENGINE, check.Part.ASCEND]) == []
    timed = ascend.TimedOps
    assert timed.ROPE.exists and timed.PREPARE_TRITON.exists and timed.LOAD_CUSTOM_OPS.exists


@pytest.mark.parametrize("case", ACCEPTED.values(), ids=ACCEPTED)
def test_accepted_lines_pass_through_the_real_platform(qwen, case):
    config = configure(qwen, case.flags)
    assert config.parallel_config.worker_cls.startswith("vllm_ascend")
    assert (config.scheduler_config.scheduler_cls == OUR_SCHEDULER) == (case.scheduler == "ascend")
    assert config.scheduler_config.async_scheduling
    assert config.cache_config.block_size == 128
    assert not {S, T, G, "ascend_serving_version"} & set(config.additional_config)
    graph = config.compilation_config
    # Where the line does not ask, vllm-ascend's default stands: graphs are on.
    assert graph.cudagraph_mode.name == (
        "NONE" if "--enforce-eager" in case.flags else "FULL_AND_PIECEWISE"
    )
    assert set(case.captures) <= set(graph.cudagraph_capture_sizes)
    if case.graph:
        assert config.scheduler_config.max_num_seqs in graph.cudagraph_capture_sizes


@pytest.mark.parametrize(("flags", "reasons"), REFUSED.values(), ids=REFUSED)
def test_refused_lines_are_refused_here_too(qwen, flags, reasons):
    with pytest.raises(LaunchError) as caught:
        configure(qwen, flags)
    assert len(caught.value.problems) == len(reasons)


def test_launch_blocking_wins_over_graph_mode(qwen, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    assert configure(qwen, line({T: ON}, 4096)).compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize("mode", MODES)
def test_a_workload_runs_to_the_end_on_the_patched_scheduler(mode):
    replica = ours(
        "--max-model-len 16384", kv_tokens=20_000, admission={"new_token_ratio": 0}, **MODES[mode]
    )
    run = watch(synthetic(60, 0).at_rate(30), replica)
    assert "BalanceScheduler" in [base.__name__ for base in type(run.scheduler).__mro__]
    assert all(record.outcome is Outcome.COMPLETED for record in run.records)
    run.assert_nothing_held()


def test_the_patched_scheduler_gives_a_prompt_only_what_we_grant():
    """The step's limit is 8,192 tokens, so only the grant hook can cut this prompt."""
    replica = ours("--max-model-len 16384", slo={"ttft_ms": 5000, "tpot_ms": 50, "itl_ms": 100})
    run = watch(trace((0, 2000, 400), (1, 6000, 2)), replica)
    assert max(step.tokens.get(1, 0) for step in run.steps) < 3000


def test_swap_selects_a_connector_that_vllm_ascend_replaces(qwen):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    transfer = configure(qwen, line("@chat", 4096, flags="--swap-space 2")).kv_transfer_config
    assert transfer.kv_connector_extra_config["cpu_bytes_to_use"] == 2 << 30
    assert KVConnectorFactory.get_connector_class(transfer).__module__.startswith("vllm_ascend")


def assert_recomputes(config, why):
    assert config.kv_transfer_config is None
    assert any(why in warning for warning in launch_of(config).warnings)


@pytest.mark.skipif(not IS_0_23, reason="later versions have no FlashComm2")
def test_flashcomm2_starts_and_recomputes(qwen, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE", "1")
    assert_recomputes(configure(qwen, line("@chat", 4096, flags="-tp 2")), "FlashComm2")


def test_context_parallelism_starts_and_recomputes(tmp_path):
    words = line("@chat", 4096, flags="-tp 4 -dcp 2")
    assert_recomputes(configure(write_experts(tmp_path), words), "context")


def test_the_310p_recomputes(qwen, monkeypatch):
    assert not ascend.is_310p()
    monkeypatch.setattr(str(ascend.IS_310P), lambda: True)
    assert_recomputes(configure(qwen, line("@chat", 4096)), "310P")


@pytest.mark.parametrize(
    ("flags", "full"),
    [("-tp 2 -dp 2", 100), ("--performance-mode interactivity", 100), (SPECULATING[-1], 400)],
)
def test_graph_mode_adds_the_full_batch_to_the_platforms_sizes(tmp_path, flags, full):
    model = write_config(tmp_path, num_hidden_layers=94)

    def sizes(config):
        words = line(config, 4096, flags=f"--max-num-seqs 100 {flags}")
        return set(configure(model, words).compilation_config.cudagraph_capture_sizes)

    assert sizes("@qwen") == sizes(None) | {full}


def test_deepseek_v4_keeps_the_platforms_block_size(tmp_path):
    model = write_kind(tmp_path, "deepseek_v4")
    with_ours, plain = (configure(model, line(keys, 4096)) for keys in ({S: CHUNKING}, None))
    assert with_ours.cache_config.block_size == plain.cache_config.block_size < 128


@pytest.mark.skipif(not IS_0_23, reason="in later versions the workers enlarge the block")
def test_a_step_holds_a_hybrid_models_block(tmp_path):
    keys = CHUNKING | {"constraints": "engine"}
    flags = line({S: keys}, 8192, flags="--enable-prefix-caching")
    config = configure(write_kind(tmp_path, "qwen3.5"), flags)
    assert config.cache_config.block_size > launch_of(config).policy.step_tokens
    config.validate_block_size()
