import json
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

from ascend_serving.cli.check import check_line
from ascend_serving.cli.flags import parse_line
from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch import swap
from ascend_serving.config.launch.line import DRAFT_TABLE
from ascend_serving.config.launch.resolve import resolve
from ascend_serving.config.sources.files import preset_names, read_additional_config
from ascend_serving.engine.compat.versions import is_before
from ascend_serving.engine.launch import configure, hooks
from ascend_serving.engine.launch.arguments import apply_launch, read_line
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.ops.device import Device
from tests.support.launch_lines import ACCEPTED, CHUNKING, ON, REFUSED, SPECULATING, G, S, T, line
from tests.support.model_kinds import write_kind
from tests.support.models import write_config

pytestmark = pytest.mark.each_vllm


def check(model, flags, device=Device.NPU):
    return check_line([model, *flags], device)


def engine_config(model, flags):
    namespace = parse_line([model, *flags])
    return AsyncEngineArgs.from_cli_args(namespace).create_engine_config()


@pytest.fixture
def logged(monkeypatch):
    """The warnings of a launch."""
    warnings = []
    logger = Mock(warning=lambda _, warning: warnings.append(warning))
    for module in (hooks, configure):
        monkeypatch.setattr(module, "logger", logger)
    return warnings


@pytest.mark.parametrize("case", ACCEPTED.values(), ids=ACCEPTED)
def test_accepted(qwen, case):
    result = check(qwen, case.flags)
    assert result["errors"] == []
    assert (result["scheduler"], result["chunked_prefill"]) == (case.scheduler, case.chunking)
    assert result["graph_mode"] == case.graph
    assert case.budget in (None, result["max_num_batched_tokens"])
    assert set(case.captures) <= set(result["graph_capture_sizes"] or ())
    for words in case.warns:
        assert any(words in warning for warning in result["warnings"])


@pytest.mark.parametrize(("flags", "reasons"), REFUSED.values(), ids=REFUSED)
def test_refused_with_every_reason(qwen, flags, reasons):
    errors = check(qwen, flags)["errors"]
    assert len(errors) == len(reasons)
    for error, words in zip(errors, reasons, strict=True):
        assert all(word in error for word in words), error


def test_quantised_kv_in_the_checkpoint_is_refused_by_file(tmp_path):
    (tmp_path / "quant_model_description.json").write_text('{"kv_cache_type": "C8"}')
    flags = line({S: CHUNKING}, 4096, flags="--quantization ascend")
    (error,) = check(write_config(tmp_path), flags)["errors"]
    assert "quant_model_description.json" in error


def test_another_family_starts_with_a_warning(tmp_path):
    result = check(write_config(tmp_path, "Llama"), line({S: CHUNKING}, 4096))
    assert any("Qwen family" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"slo": {"ttft_ms": 1, "tpot_ms": 1}}, "slo"),
        (ON | {"chunk_size": 512}, "chunk_size"),
        (ON | {"tenants": {"*": {"weight": 2}}}, "tenants"),
        (ON | {"tenants": {"a": {"kv_share": 0.5}}}, "kv_share"),
        (ON | {"priority_order": "higher_first"}, "priority_order"),
        (ON | {"overload": {"late_share": 0.5}}, "late_share"),
    ],
)
def test_a_key_without_effect_is_named(qwen, keys, named):
    assert any(named in warning for warning in check(qwen, line({S: keys}, 4096))["warnings"])


def test_graph_mode_on_the_cpu_is_a_notice(qwen):
    result = check(qwen, line({T: ON}, 4096), Device.CPU)
    assert not result["graph_mode"]
    assert any("eagerly" in warning for warning in result["warnings"])


@pytest.mark.parametrize(("device", "most"), [(Device.NPU, 100), (Device.CUDA, 200)])
def test_capture_sizes_are_the_platforms_and_those_asked_for(tmp_path, device, most):
    model = write_config(tmp_path, num_hidden_layers=94)
    flags = line(
        {G: ON | {"graph_batch_sizes": [20]}}, 4096, flags="--max-num-seqs 100 -tp 4 -dp 2"
    )
    sizes = check(model, flags, device)["graph_capture_sizes"]
    assert sizes == sorted({1, 2, 4, 20, 100, *range(8, most + 1, 8)})


@pytest.mark.parametrize("flags", SPECULATING)
def test_a_full_batch_is_captured_with_its_drafts(qwen, flags):
    result = check(qwen, line("@qwen", 4096, flags=f"--max-num-seqs 25 {flags}"))
    assert result["graph_capture_sizes"][-1] == 25 * 4


def test_the_draft_model_may_give_the_number_of_drafts(qwen, tmp_path):
    flags = f"--max-num-seqs 25 --spec-model {write_config(tmp_path, n_predict=3)}"
    assert check(qwen, line("@qwen", 4096, flags=flags))["graph_capture_sizes"][-1] == 25 * 4


def test_the_users_graph_settings_win(qwen, monkeypatch):
    own = check(qwen, line({T: ON}, 4096, flags='-cc {"cudagraph_capture_sizes":[3]}'))
    assert own["graph_mode"] and own["graph_capture_sizes"] is None
    assert any("--compilation-config" in warning for warning in own["warnings"])
    assert not check(qwen, line({T: ON}, 4096, flags='-cc {"cudagraph_mode":"NONE"}'))["graph_mode"]
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    assert not check(qwen, line({T: ON}, 4096))["graph_mode"]


DRAFTING = "--spec-method ngram --spec-tokens 1 "
DECODE_GRAPHS = '-cc {"cudagraph_mode":"FULL_DECODE_ONLY"} '
by_requests = pytest.mark.skipif(is_before("0.35"), reason="this vLLM counts graphs in tokens")


@pytest.mark.parametrize("keys", [None, {S: CHUNKING}], ids=["vllm", "ours"])
@pytest.mark.parametrize(
    ("flags", "fits"),
    [
        (DECODE_GRAPHS + DRAFTING + "--max-num-seqs 264", 256),
        (DECODE_GRAPHS + DRAFTING + "--max-num-seqs 256", None),
        (DRAFTING + "--max-num-seqs 264", 256),
        (DRAFTING + "--max-num-seqs 264 --enforce-eager", None),
        (DECODE_GRAPHS + "--max-num-seqs 12", 8 if is_before("0.35") else None),
        (DRAFTING + "--max-num-seqs 32 --cudagraph-capture-sizes 8 32", 16),
        (DRAFTING + '--max-num-seqs 32 -cc {"cudagraph_capture_sizes":[8,64]}', None),
        ("--max-num-seqs 42 --max-cudagraph-capture-size 42", 40),
        pytest.param(
            DRAFTING + '--max-num-seqs 32 -cc {"decode_cudagraph_capture_request_sizes":[24]}',
            24,
            marks=by_requests,
        ),
        pytest.param(
            DRAFTING + '--max-num-seqs 300 -cc {"max_decode_cudagraph_capture_requests":300}',
            None,
            marks=by_requests,
        ),
    ],
)
def test_batches_past_the_largest_graph_are_named_however_it_is_asked_for(qwen, keys, flags, fits):
    result = check(qwen, line(keys, 4096, flags=flags))
    found = [warning for warning in result["warnings"] if "outside the graphs" in warning]
    assert [int(re.search(r"\d+", warning)[0]) for warning in found] == [fits] * bool(fits)
    assert result["graph_mode"] == ("cudagraph" in flags)


def test_the_fix_for_uncaptured_batches_captures_them(qwen):
    flags = DECODE_GRAPHS + DRAFTING + "--max-num-seqs 264"
    assert G in check(qwen, line(None, 4096, flags=flags))["warnings"][0]
    result = check(qwen, line({G: ON}, 4096, flags=flags))
    assert (result["graph_capture_sizes"][-1], result["scheduler"]) == (528, "vllm")
    assert not any("outside the graphs" in warning for warning in result["warnings"])


def test_engine_config_is_steered_and_cleaned(qwen):
    given = {S: CHUNKING, "xlite_graph_config": {"enabled": False}}
    args = EngineArgs(model=qwen, additional_config=given, scheduling_policy="priority")
    config = args.create_engine_config()
    assert config.scheduler_config.get_scheduler_cls().__name__ == "AscendScheduler"
    assert config.scheduler_config.policy == "fcfs"
    assert config.additional_config == {"xlite_graph_config": {"enabled": False}}
    assert not config.cache_config.enable_prefix_caching
    # The buffers are sized to a step, not to the documented budget.
    assert (config.scheduler_config.max_num_batched_tokens, launch_of(config).budget) == (
        2048,
        131072,
    )
    assert S in args.additional_config


@pytest.mark.parametrize(("kind", "kept"), [("qwen3.5", False), ("deepseek_v3", True)])
def test_a_table_of_draft_lengths_is_left_out_for_state_layers(tmp_path, kind, kept):
    write_kind(tmp_path, kind)
    asked = {"method": "mtp", "num_speculative_tokens": 3, DRAFT_TABLE: [[1, 4, 3], [5, 9, 1]]}
    args = EngineArgs(str(tmp_path), speculative_config=asked, additional_config={S: CHUNKING})
    facts = read_line(args, Device.NPU, None)
    launch = resolve(facts)
    assert bool(apply_launch(args, facts, launch).speculative_config[DRAFT_TABLE]) == kept
    assert any(DRAFT_TABLE in warning for warning in launch.warnings) != kept


@pytest.mark.skipif(is_before("0.36"), reason="this vLLM holds no prefill")
def test_vllms_prefill_hold_does_not_stack_on_ours(tmp_path, logged):
    write_kind(tmp_path, "deepseek_v3")
    flags = "-dp 2 --enable-prefill-hold --prefill-hold-max-wait 3 --skip-tokenizer-init"
    for keys, holds in [({S: {"enabled": False}}, True), ({S: ON}, False)]:
        config = engine_config(str(tmp_path), line(keys, 512, flags=flags))
        assert config.scheduler_config.enable_prefill_hold == holds
    assert sum("prefill-hold" in warning and "no effect" in warning for warning in logged) == 2


@pytest.mark.parametrize(
    "text",
    [
        '{"theirs": 1}',
        '{"refresh": false, "refresh": true, "eplb_config": {"a": 1, "a": 2}}',
        '{"scheduler_config": {"enable_balance_scheduling": true}, "xlite_graph_config": {}}',
        '{"ascend_graph_config": {}, "enable_graph_mode": true, "policy": "x", "cache": 1}',
        pytest.param('{"a": ' * 100 + "9" * 200 + "}" * 100, id="deep"),
        pytest.param(json.dumps({"expert_map": [0] * 400_000}), id="large"),
    ],
)
def test_without_our_keys_nothing_changes(qwen, text):
    namespace = parse_line([qwen, *line(text, 4096)])
    config = AsyncEngineArgs.from_cli_args(namespace).create_engine_config()
    assert config.scheduler_config.scheduler_cls is None
    assert config.additional_config == json.loads(text)
    assert launch_of(config) is None and namespace.middleware == []


@pytest.mark.parametrize("our_command", [False, True])
def test_modelarts_variable_leaves_vllm_serve_alone(qwen, monkeypatch, our_command):
    monkeypatch.setenv("NPU_STATUS_FILE_PATH", "npu.yaml")
    namespace = parse_line([qwen])
    if not our_command:
        del namespace.our_command
    AsyncEngineArgs.from_cli_args(namespace)
    assert (hooks.MIDDLEWARE in namespace.middleware) == our_command


@pytest.mark.parametrize(("flags", "variable"), [(["--api-key", "k"], ""), ([], "k")])
def test_the_operators_key_alone_brings_our_guard_of_every_route(
    qwen, monkeypatch, flags, variable
):
    monkeypatch.setenv("VLLM_API_KEY", variable)
    namespace = parse_line([qwen, *flags])
    AsyncEngineArgs.from_cli_args(namespace)
    assert hooks.MIDDLEWARE in namespace.middleware


def test_beside_our_keys_the_vendors_pass_as_vllm_reads_them():
    text = f'{{"refresh": false, "refresh": true, "{S}": {{"enabled": true}}}}'
    assert read_additional_config(text) == {"refresh": True, S: ON}


@pytest.mark.parametrize(
    ("config", "today"),
    [
        ({S: {}}, '"enabled": true'),
        ({"enable_graph_mode": True}, T),
        ({"torchair_graph_batch_sizes": [4]}, "use graph_batch_sizes"),
        ({"use_cached_npu_graph": True}, T),
        ({S: ON | {"max_num_batched_tokens": 512}}, "--max-num-batched-tokens"),
        ({T: {S: ON | {"delay_factor": 0.0, "preemption_mode": None}}}, "use slo"),
        ({G: {"enable_multistream_shared_expert": True}}, "multistream_overlap_shared_expert"),
        ({"ascend_scheduler": ON}, f"mean {S}"),
        ({"enable_chunked_prefill": True}, f"inside {S}"),
    ],
)
def test_an_old_or_stray_key_starts_and_is_told_todays_spelling(qwen, logged, config, today):
    EngineArgs(model=qwen, max_model_len=4096, additional_config=config).create_engine_config()
    assert any(today in warning for warning in logged), logged


def test_names_stay_as_typed_in_vllms_config_file(qwen, tmp_path):
    (tmp_path / "serve.yaml").write_text(f"additional-config:\n  {S}:\n    tenants: {{010: {{}}}}")
    namespace = parse_line([qwen, "--config", str(tmp_path / "serve.yaml")])
    assert namespace.additional_config == {S: {"tenants": {"010": {}}}}


@pytest.mark.slow
def test_check_in_a_new_process_warns_as_serve_does(qwen, logged):
    flags = line(
        length=4096, flags="--num-scheduler-steps 8 --preemption-mode swap --swap-space 16"
    )
    command = [sys.executable, "-m", "ascend_serving", "check", qwen, *flags, "--json"]
    warnings = json.loads(subprocess.run(command, capture_output=True).stdout)["warnings"]
    engine_config(qwen, flags)
    assert len(warnings) == 3 and warnings == logged


def test_our_server_warns_of_a_line_without_our_keys_as_check_does(qwen, logged):
    flags = line({"chunk_size": 1}, 4096, flags=DECODE_GRAPHS)
    assert launch_of(engine_config(qwen, flags)) is None
    assert len(logged) == 2 and logged == check(qwen, flags, Device.CPU)["warnings"]


@pytest.mark.parametrize("name", ["ASCEND_SERVING_OPS", "ASCEND_SERVING_REQUEST_LOG"])
def test_check_refuses_the_variables_that_serve_refuses(qwen, monkeypatch, name):
    monkeypatch.setenv(name, "/no/such/thing")
    (error,) = check(qwen, line({S: ON}, 4096))["errors"]
    assert name in error


def test_llm_raises_where_a_command_exits(qwen):
    from vllm import LLM

    with pytest.raises(LaunchError, match="4864 or 5120"):
        LLM(qwen, max_model_len=4096, max_num_batched_tokens=5000, additional_config={S: CHUNKING})


@pytest.mark.parametrize("preset", preset_names())
def test_presets_pass(qwen, preset):
    assert check(qwen, line(f"@{preset}", 8192))["errors"] == []


def with_host(gib, flags=""):
    return line({S: ON | {"cache": {"host_gib": gib}}}, 4096, flags=flags)


@pytest.mark.parametrize(
    ("gib", "flags", "in_all", "warning"),
    [
        (24, "-tp 2", 48, None),
        ("1.5", "--preemption-mode swap --swap-space 9", 1.5, "cache.host_gib wins"),
        (0, "--preemption-mode swap", None, None),
        (24, "--kv-offloading-size 8", None, "selects another connector"),
    ],
)
def test_host_gib_is_for_each_card(qwen, gib, flags, in_all, warning):
    result = check(qwen, with_host(gib, flags), Device.CUDA)
    assert result.get("swap_gib") == in_all
    assert [warning in each for each in result["warnings"]] == [True] * bool(warning)


@pytest.mark.parametrize(("limit", "each"), [("max", 50), (str(64 << 30), 8)])
def test_auto_shares_half_of_the_containers_memory_among_the_cards(
    qwen, monkeypatch, tmp_path, limit, each
):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(swap, "CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    monkeypatch.setattr(swap.psutil, "virtual_memory", lambda: Mock(available=400 << 30))
    result = check(qwen, with_host(" Auto", "-tp 2 -dp 2"), Device.CUDA)
    assert result["swap_gib"] == 2 * each


@pytest.mark.parametrize("gib", [-1, "64G", True])
def test_a_bad_host_gib_says_what_to_give(qwen, gib):
    (error,) = check(qwen, with_host(gib))["errors"]
    assert "cache.host_gib is" in error and '"auto" or GiB for each card' in error
