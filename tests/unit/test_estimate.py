"""`profile --model --card`, and what a profile says of ranks in lock-step."""

import json
import math
import re
import socket
from itertools import product

import pytest

from ascend_serving.cli.main import main
from ascend_serving.profiles.estimate.card import read_card
from ascend_serving.profiles.estimate.deployment import Deployment
from ascend_serving.profiles.estimate.model import describe
from ascend_serving.profiles.estimate.precision import FORMATS, Precision, of_checkpoint
from ascend_serving.profiles.fit import fit_profile
from ascend_serving.profiles.profile import Profile, read_profile
from ascend_serving.profiles.stored import shipped
from ascend_serving.scheduler.cost.model import Work
from tests.support.harness import PLAIN
from tests.support.model_kinds import DENSE, KINDS, PUBLISHED

LLAMA, QWEN, DEEPSEEK, HYBRID, WINDOWED = PUBLISHED.values()
CARD = {"name": "mine", "memory_gib": 48, "memory_gb_s": 1000, "bf16_tflops": 200}


@pytest.fixture
def profile(tmp_path, monkeypatch, capsys):
    """The profile that the command writes, or its refusal. It has no network."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr("ascend_serving.cli.profile.prepare_for_reading", lambda: None)

    def run(config, flags="", card="h100", output="out.yaml"):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        if isinstance(card, dict):
            (tmp_path / "card.yaml").write_text(json.dumps(card))
            card = str(tmp_path / "card.yaml")
        file = str(tmp_path / output)
        line = ["--model", str(tmp_path), "--card", card, "--output", file, *flags.split()]
        return capsys.readouterr().err if main(["profile", *line]) else read_profile(file)

    return run


@pytest.mark.parametrize(
    ("config", "billions"),
    [(LLAMA, 8.03), (QWEN, 30.5), (DEEPSEEK, 671), (HYBRID, 79.7), (WINDOWED, 116.8)],
)
def test_weights_add_up_to_the_published_size(config, billions):
    assert describe(config).weights / 1e9 == pytest.approx(billions, rel=0.005)


@pytest.mark.parametrize(
    ("config", "tensor_parallel", "bytes_a_token"),
    [
        (LLAMA, 1, 32 * 8 * 256 * 2),
        (LLAMA, 4, 32 * 2 * 256 * 2),
        (QWEN, 8, 48 * 1 * 256 * 2),  # Four KV heads are copied, and not split further.
        (DEEPSEEK, 16, 61 * 576 * 2),  # Every card holds the whole latent.
        (HYBRID, 2, 12 * 512 * 2 + 36 * 16 * 128 * 128 * 4 / 2048),
        (WINDOWED, 8, 18 * 128 * 2 * (1 + 128 / 2048)),
    ],
)
def test_the_kv_cache_gets_what_the_weights_leave(config, tensor_parallel, bytes_a_token):
    model = describe(config)
    deployment = Deployment(model, read_card("h200"), Precision(), tensor_parallel)
    left = (140.4 * 0.9 - 2.5) * 2**30 - model.weights * 2 / tensor_parallel
    assert deployment.kv_tokens == pytest.approx(left / bytes_a_token, rel=1e-4)


def _groups(bits, inputs=None):
    group = {"weights": {"num_bits": bits}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stated", "dense", "experts"),
    [
        ({"quant_method": "fp8"}, "fp8", "fp8"),
        ({"quant_method": "gptq", "bits": 8}, "w8a16", "w8a16"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "w4a16", "w4a16"),
        (_groups(8, {"num_bits": 8, "type": "int"}), "w8a8", "w8a8"),
        (_groups(4) | {"ignore": ["re:.*self_attn.*"]}, "none", "w4a16"),
    ],
)
def test_a_checkpoint_states_its_quantisation(stated, dense, experts):
    precision = of_checkpoint(QWEN | {"quantization_config": stated}, None)
    assert precision == Precision(FORMATS[dense], FORMATS[experts])


def test_ascends_description_of_a_checkpoint_is_read(profile, tmp_path):
    assert "quant_model_description.json" in profile(QWEN, "-q ascend")
    plain = profile(QWEN, "-tp 2", "910b")
    description = {
        "kv_cache_type": "C8",
        "model.layers.0.self_attn.q_proj.weight": "W8A8",
        "model.layers.0.mlp.experts.0.up_proj.weight": "W4A8_DYNAMIC",
    }
    (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
    small = profile(QWEN, "-tp 2", "910b")
    assert small.experts_ms < 0.3 * plain.experts_ms and small.token_us < plain.token_us
    assert small.context_ns == pytest.approx(plain.context_ns / 2, rel=0.01)


@pytest.mark.parametrize("card", [*shipped("card"), CARD])
def test_no_step_beats_the_data_sheet(profile, card):
    sheet = card if isinstance(card, dict) else read_card(card).model_dump()
    estimated = profile(LLAMA, card=card)
    reading, multiplying = 15 / sheet["memory_gb_s"], 2048 * 0.014 / sheet["bf16_tflops"]
    slowest = math.inf if sheet.get("error") else 2  # published runs say how slow those cards are
    assert 1 < estimated.seconds(Work(1, 0, 100)) / reading < slowest
    assert 1 < estimated.seconds(Work().with_chunk(0, 2048)) / multiplying < slowest


@pytest.mark.parametrize(
    ("model", "ttft_ms", "tpot_ms"), [("Qwen3-32B", 181, 16.75), ("Qwen3-30B-A3B", 205, 12.34)]
)
def test_a_lone_request_on_eight_910b3_is_near_what_was_published(profile, model, ttft_ms, tpot_ms):
    # vllm-project/vllm-ascend, pull requests 4526 and 5951
    estimated = profile((PUBLISHED | DENSE)[model], "-tp 8", "910b3")
    assert estimated.seconds(Work().with_chunk(0, 512)) * 1e3 == pytest.approx(ttft_ms, rel=0.25)
    assert estimated.seconds(Work(1, context=768)) * 1e3 == pytest.approx(tpot_ms, rel=0.2)


@pytest.mark.parametrize("name", shipped("profile"))
def test_a_shipped_profile_is_what_the_command_in_its_file_gives(profile, name):
    command = shipped("profile")[name].read_text().partition("\n")[0]
    model, card, flags = re.search(r"--model \S+/(\S+) --card (\S+) (.*)", command).groups()
    made, ours = profile((PUBLISHED | DENSE)[model], flags, card), read_profile(name)
    assert made.model_dump(exclude={"name", "expert_share"}) == ours.model_dump(
        exclude={"name", "expert_share"}
    )
    assert "910b" not in name or ours.prefill_floor_ms > 100


def test_with_piecewise_graphs_the_host_bounds_a_decode_and_a_long_prompt_leaves_them(profile):
    full, short, long = (
        profile(DENSE["Qwen3-32B"], f"-tp 4 {flags}", "910b3")
        for flags in ("", "--graphs piecewise --mean-context 300", "--graphs piecewise")
    )
    assert long.floor_ms == pytest.approx(54, rel=0.2) and long.floor_ms > 2 * full.floor_ms
    assert short.prefill_floor_ms < long.prefill_floor_ms == full.prefill_floor_ms


def test_compressed_attention_is_counted_however_transformers_renames_it(profile):
    flash = KINDS["deepseek_v4"] | {"num_hidden_layers": 43, "head_dim": 512}
    flash |= {"num_experts_per_tok": 6, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8}
    flash |= {"index_topk": 512, "sliding_window": 128, "moe_intermediate_size": 2048}
    flash["compress_ratios"] = [0, 0, *[4, 128] * 20, 4, 0]
    renamed = {key: value for key, value in flash.items() if key != "compress_ratios"}
    kinds = {0: "sliding_attention", 4: "compressed_sparse_attention"}
    renamed["layer_types"] = [
        kinds.get(ratio, "heavily_compressed_attention") for ratio in flash["compress_ratios"]
    ]
    renamed["compress_rates"] = {kinds[4]: 4, "heavily_compressed_attention": 128}
    for config in (flash, renamed):
        mixers = describe(config).mixers
        assert sum(2 * mixer.kv_width for mixer in mixers if mixer.window == math.inf) == 5536


def test_a_layer_of_an_unknown_kind_is_named(profile):
    config = LLAMA | {"model_type": "x", "layer_types": ["full_attention", "folded"] * 16}
    assert "layer 1 is of the kind 'folded'" in profile(config)


def test_prefill_on_ascend_leaves_the_graph(profile):
    estimated = profile(QWEN, "-tp 4", "910b")
    assert estimated.seconds(Work(prefill=2)) >= 0.07 > 3 * estimated.seconds(Work(decodes=2))


@pytest.mark.parametrize(
    ("config", "flags", "card", "advice"),
    [
        (QWEN, "", "910b", "--tensor-parallel-size 2"),
        (LLAMA, "--max-model-len 1000000", "h100", "--tensor-parallel-size 2"),
        (LLAMA, "-tp 3", "h100", "--tensor-parallel-size 1"),
        (DEEPSEEK, "-q w8a8", "910b", "--tensor-parallel-size 8 --data-parallel-size 2 --enable"),
    ],
)
def test_a_model_that_does_not_fit_gets_the_split_that_does(profile, config, flags, card, advice):
    advised = re.search(r"It fits with (.*)\.", profile(config, flags, card))[1]
    assert advised.startswith(advice)
    assert isinstance(profile(config, f"{flags} {advised}", card), Profile)


def test_a_model_whose_class_is_its_own_code_is_read_without_running_it(profile, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = LLAMA | {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    assert profile(own, output="any.name") == profile(LLAMA)


@pytest.mark.parametrize(
    ("config", "flags", "card", "message"),
    [
        ("{", "", "h100", "Cannot read config.json"),
        ("[]", "", "h100", "no JSON object"),
        ({"model_type": "unheard_of"}, "", "h100", "has no hidden_size"),
        (LLAMA | {"model_type": "x", "hidden_size": -1}, "", "h100", "hidden_size is -1"),
        (LLAMA | {"model_type": "x", "num_hidden_layers": 10**9}, "", "h100", "limit is 1,024"),
        (LLAMA | {"model_type": "x", "quantization_config": [1]}, "", "h100", "damaged"),
        (LLAMA, "-q gguf", "h100", "w8a8"),
        (LLAMA, "-ep", "h100", "no experts"),
        (LLAMA, "", "h900", "rtx-pro-6000"),
        (LLAMA, "", CARD | {"memory_gb_s": 0}, "memory_gb_s"),
        (LLAMA, "", CARD | {"version": 3}, "version"),
        (LLAMA, "", CARD | {"memory_gib": 2}, "No split of it fits"),
    ],
)
def test_bad_input_is_refused_with_its_cause(profile, config, flags, card, message):
    assert message in profile(config, flags, card)


def test_ranks_in_lock_step_take_as_long_as_the_slowest(profile):
    estimated = profile(QWEN, "-dp 2 -ep", "910b")
    light, heavy, prompt = Work(4, 0, 400), Work(100, 0, 200_000), Work(prefill=2)
    assert estimated.seconds(light, [heavy]) == estimated.seconds(heavy, [light])
    assert estimated.seconds(light, [heavy]) > estimated.seconds(light) + 0.01
    assert estimated.seconds(light, [prompt]) * 1e3 == pytest.approx(estimated.prefill_floor_ms)
    assert estimated.seconds(light) == estimated.seconds(light, [light])
    assert estimated.seconds(light) > estimated.seconds(light, [Work()])


@pytest.mark.parametrize(("lengths", "draft_ms"), [((0, 1, 3), 1.8), ((2,), 0)])
def test_a_fit_finds_what_a_draft_costs_only_where_their_lengths_vary(lengths, draft_ms):
    true = PLAIN.model_copy(update={"tile": 1, "floor_ms": 1})
    sizes = product((1, 8, 60, 200), (0, 100, 700, 2000), (300, 3000), lengths * 3)
    works = [Work(n, prefill, n * context, 0, drafts) for n, prefill, context, drafts in sizes]
    steps = [(work, true.seconds(work)) for work in works]
    fitted = fit_profile(steps, name="", source="", kv_tokens=1024, block_size=16)
    assert fitted.draft_ms == pytest.approx(draft_ms, abs=0.05)
    assert all(fitted.seconds(work) == pytest.approx(time, rel=0.03) for work, time in steps)
