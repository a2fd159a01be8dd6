"""The launch line that a plan recommends: the user's flags, with the target and the cards."""

import argparse
import copy
import json
import shlex
from collections.abc import Callable
from typing import Any

from ascend_serving.config.schema import SCHEDULER, TURBO
from ascend_serving.profiles.estimate.precision import FORMATS
from ascend_serving.profiles.profile import Profile

_REWRITTEN = ("--additional-config", "--max-num-seqs", "--speculative-config", "-sc")
_PARALLELISM = ("--tensor-parallel-size", "-tp", "--data-parallel-size", "-dp")
_EXPERTS = ("--enable-expert-parallel", "-ep")
_QUANTIZATION = ("--quantization", "-q")
_TRANSFER = "--kv-transfer-config"


def with_target(
    line: argparse.Namespace, slo: dict[str, float], flags: dict[str, float]
) -> dict[str, Any]:
    """The line's --additional-config, with our scheduler on and held to this `slo`.

    An attainment among the `flags` holds for every tenant.
    """
    config = copy.deepcopy(dict(line.additional_config))
    nested = (config.get(TURBO) or {}).pop(SCHEDULER, None)
    keys = {**(config.get(SCHEDULER) or {}), **(nested or {}), "slo": slo}
    defaults: dict[str, Any] = {"enabled": True}
    if "enable_chunked_prefill" not in keys:
        defaults["chunked_prefill_enabled"] = True
    if line.enable_prefix_caching is not False:  # the documented rules would turn it off
        defaults["constraints"] = "engine"
    config[SCHEDULER] = defaults | keys
    for_all = {key: value for key, value in flags.items() if key == "attainment"}
    return with_slos(config, lambda each: each | for_all)


def with_slos(
    config: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """With the server's `slo` changed, and each tenant's."""

    def changed(section: dict[str, Any]) -> dict[str, Any]:
        slo = change(section["slo"]) if section.get("slo") else {}
        whole = {k: int(v) if isinstance(v, float) and v % 1 == 0 else v for k, v in slo.items()}
        return section | {"slo": whole} if slo else section

    keys = changed(config[SCHEDULER])
    if tenants := keys.get("tenants"):
        keys = keys | {"tenants": {name: changed(each) for name, each in tenants.items()}}
    return config | {SCHEDULER: keys}


def with_transfer(flags: list[str], keys: dict[str, Any] | None) -> list[str]:
    return _without(flags, _TRANSFER) + ([_TRANSFER, json.dumps(keys)] if keys else [])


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
