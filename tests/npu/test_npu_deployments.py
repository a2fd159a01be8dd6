"""Adding our keys to a line that vllm-ascend starts: what it keeps, and what runs beneath ours."""

import json
import pickle
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from ascend_serving.cli.check import check_line
from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.scheduler_choice import OUR_SCHEDULER
from ascend_serving.config.modelarts.ascend_keys import RECOMPUTE
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.ops.device import Device
from ascend_serving.traces.run import Outcome
from tests.npu.stack import IS_0_23, configure
from tests.support.deployments import DEPLOYMENTS, SLO, node, options, write_experts
from tests.support.harness import MODES, Watched, ours, trace
from tests.support.launch_lines import ON, line


def recipes():
    """Each recipe's `serve` line, after its model, with the page's launch file in place."""
    page = (Path(__file__).parents[2] / "docs/launch.md").read_text()
    keys = json.dumps(yaml.safe_load(re.search("```yaml(.*?)```", page, re.S)[1]))
    section = page.split("\n## Recipes\n")[1].split("\n## ")[0]
    lines = re.findall(r"^ascend-serving serve \S+(.*?)\n(?=\S|\n)", section, re.S | re.M)
    lines = [shlex.split(line.replace("\\\n", "")) for line in lines]
    return [[keys if word == "@serving.yaml" else word for word in words] for words in lines]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_experts(tmp_path_factory.mktemp("experts"))


@pytest.mark.parametrize("case", DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_an_slo_leaves_a_deployments_own_options_as_they_were(experts, case):
    config = configure(experts, case.words(SLO))
    assert config.scheduler_config.scheduler_cls == OUR_SCHEDULER
    assert options(config) == options(configure(experts, case.words({})))

    checked = check_line([experts, *case.words(SLO)], Device.NPU)
    assert checked["warnings"] == launch_of(config).warnings
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    full_batch = config.scheduler_config.max_num_seqs * (1 + drafts)
    misses_graphs = 0 < max(config.compilation_config.cudagraph_capture_sizes or [0]) < full_batch
    expected = [*case.warns, *["outside the graphs"] * misses_graphs]
    for words, warning in zip(expected, checked["warnings"], strict=True):
        assert words in warning


@pytest.mark.parametrize("words", recipes())
def test_the_recipes_start_our_scheduler_with_no_warning(experts, words):
    if IS_0_23 and any("per_batch_size" in word for word in words):
        pytest.skip("vLLM 0.23 has no table of draft lengths")
    config = configure(experts, words)
    assert config.scheduler_config.scheduler_cls == OUR_SCHEDULER
    assert launch_of(config).warnings == []


@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
def test_ours_runs_on_top_of_the_recompute_scheduler_in_every_process(experts, overlap):
    words = line(SLO | {RECOMPUTE: True}, 4096, flags=overlap + node("kv_consumer"))
    config = pickle.loads(pickle.dumps(configure(experts, words)))
    config.__post_init__()  # as an engine does
    names = [base.__name__ for base in config.scheduler_config.get_scheduler_cls().__mro__]
    assert names.index("AscendScheduler") < names.index("RecomputeScheduler")
    assert launch_of(config).policy and config.additional_config[RECOMPUTE]

    plain = configure(experts, line({RECOMPUTE: True}, 4096, flags=node("kv_consumer")))
    assert plain.scheduler_config.get_scheduler_cls().__name__ == "AsyncRecomputeScheduler"


def test_a_scheduler_that_our_rules_miss_cannot_replace_ours_unseen(qwen, monkeypatch):
    monkeypatch.setattr("ascend_serving.engine.compat.ascend_recompute._CLASSES", ())
    words = line(SLO | {RECOMPUTE: True}, 4096, flags=node("kv_consumer"))
    with pytest.raises(LaunchError, match=r"both our scheduler and .*Recompute"):
        configure(qwen, words)


def test_keys_that_vllm_ascend_has_removed_do_not_stop_an_old_line(qwen):
    old = {
        "enable_graph_mode": True,
        "chunk_size": 512,
        "weight_prefetch_config": {"enabled": False},
        "multistream_overlap_gate": False,
        "ascend_compilation_config": {"fuse_allreduce_rms": False, "fuse_norm_quant": False},
    }
    config = configure(qwen, line(SLO | old, 4096))
    assert config.additional_config["ascend_compilation_config"]["fuse_norm_quant"] is False
    assert ("weight_prefetch_config" in config.additional_config) == IS_0_23
    named = [warning.split()[0] for warning in launch_of(config).warnings]
    assert named[:2] == ["enable_graph_mode", "chunk_size"]
    assert len(named) == (2 if IS_0_23 else len(old))


def test_the_oldest_graph_key_starts_without_any_of_ours(qwen):
    assert launch_of(configure(qwen, line({"enable_graph_mode": True}, 4096))) is None


@pytest.mark.skipif(IS_0_23, reason="vllm-ascend 0.23 ignores the keys that it does not know")
def test_a_typo_in_vllm_ascends_key_is_still_refused_by_name(qwen):
    with pytest.raises(LaunchError, match="vllm-ascend has no key enable_cpu_bindng"):
        configure(qwen, line(SLO | {"enable_cpu_bindng": ON}, 4096))


def test_a_typo_in_one_of_vllms_own_keys_is_not_blamed_on_vllm_ascend(qwen):
    drafts = '--speculative-config {"method":"ngram","num_speculative_tokens":2,"lookup":4}'
    with pytest.raises(LaunchError, match="SpeculativeConfig has no key lookup"):
        configure(qwen, line(SLO, 4096, flags=drafts))


@pytest.mark.parametrize("mode", MODES)
def test_balance_scheduling_holds_back_our_admissions_and_loses_none(mode):
    replica = ours("--max-model-len 16384 --max-num-seqs 8", **MODES[mode])
    run = Watched(trace((0, 100, 60), (0.1, 3000, 5), (0.1, 200, 5)), replica)
    # The engine core gathers each rank's count of running requests into this list.
    other_rank = torch.tensor([0])
    run.scheduler._balance_enabled, run.scheduler.balance_queue = True, [other_rank]
    run.until(lambda: run.steps)
    other_rank[0] = 8
    run.until(lambda: len(run.steps_of(0)) == 40)
    assert run.scheduler.get_request_counts() == (1, 2)

    other_rank[0] = 7
    assert all(record.outcome is Outcome.COMPLETED for record in run.run().records)
    run.assert_nothing_held()
