"""The launch line that a plan recommends: the user's flags, with the target and the cards."""

import argparse
import json
import shlex
from typing import Any

from ascend_serving.config.schema import SCHEDULER
from ascend_serving.profiles.estimate.precision import FORMATS
from ascend_serving.profiles.profile import Profile

_REWRITTEN = ("--additional-config", "--max-num-seqs", "--speculative-config", "-sc")
_PARALLELISM = ("--tensor-parallel-size", "-tp", "--data-parallel-size", "-dp")
_EXPERTS = ("--enable-expert-parallel", "-ep")
_QUANTIZATION = ("--quantization", "-q")


def with_target(
    line: argparse.Namespace, ttft_ms: float, tpot_ms: float, max_ttft_ms: float | None
) -> dict[str, Any]:
    """The line's --additional-config, with our scheduler on and held to this target."""
    keys = dict(line.additional_config.get(SCHEDULER) or {})
    target = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "max_ttft_ms": max_ttft_ms}
    whole = {name: int(ms) if ms % 1 == 0 else ms for name, ms in target.items() if ms}
    keys["slo"] = (keys.get("slo") or {}) | whole
    defaults: dict[str, Any] = {"enabled": True}
    if "enable_chunked_prefill" not in keys:
        defaults["chunked_prefill_enabled"] = True
    if line.enable_prefix_caching is not False:  # the documented rules would turn it off
        defaults["constraints"] = "engine"
    return {**line.additional_config, SCHEDULER: defaults | keys}


def launch_line(
    model: str, line: argparse.Namespace, flags: list[str], profile: Profile, seats: int
) -> str:
    """`flags` are the words that `line` was parsed from."""
    words = ["ascend-serving", "serve", model, "--max-num-seqs", str(seats)]
    if (tensor := line.tensor_parallel_size or profile.tensor_parallel_size) > 1:
        words += ["--tensor-parallel-size", str(tensor)]
    if profile.data_parallel_size > 1:
        words += ["--data-parallel-size", str(profile.data_parallel_size)]
    if profile.enable_expert_parallel:
        words.append("--enable-expert-parallel")
    # A format such as w8a8 is for the estimate. A server reads it from the checkpoint.
    is_ours = line.quantization in FORMATS and line.quantization != "fp8"
    words += _without(flags, *_REWRITTEN, *_PARALLELISM, *_EXPERTS, *_QUANTIZATION * is_ours)
    if line.speculative_config:
        words += ["--speculative-config", json.dumps(_real_speculation(line.speculative_config))]
    return shlex.join([*words, "--additional-config", json.dumps(line.additional_config)])


def _real_speculation(keys: dict[str, Any]) -> dict[str, Any]:
    """With a stated acceptance rate, a server would accept wrong tokens."""
    return {
        key: value
        for key, value in keys.items()
        if not key.startswith("synthetic") and value != "synthetic"
    }


def _without(flags: list[str], *names: str) -> list[str]:
    kept, dropping = [], False
    for word in flags:
        if word.startswith("-"):
            dropping = word.replace("_", "-").split("=")[0].split(".")[0] in names
        if not dropping:
            kept.append(word)
    return kept
