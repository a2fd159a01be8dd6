"""Launch lines that people really run, and what must come of each."""

import json
from dataclasses import dataclass, field

S, T, G = "ascend_scheduler_config", "ascend_turbo_graph_config", "torchair_graph_config"
ON = {"enabled": True}
CHUNKING = ON | {"chunked_prefill_enabled": True}


def line(config=None, length=None, budget=None, flags=""):
    words = flags.split()
    if length:
        words += ["--max-model-len", str(length)]
    if budget:
        words += ["--max-num-batched-tokens", str(budget)]
    if config is not None:
        words += ["--additional-config", config if isinstance(config, str) else json.dumps(config)]
    return words


@dataclass
class Accepted:
    flags: list
    scheduler: str
    chunking: bool
    graph: bool = False
    budget: int | None = None
    warns: list = field(default_factory=list)
    captures: list = field(default_factory=list)


_LONG = "--max-num-seqs 120 --no-enable-prefix-caching"
_OLD = " --preemption-mode=swap --swap-space=16 --num-scheduler-steps=1"
_BOTH = CHUNKING | {"enable_chunked_prefill": True}
_DECODE_NODE = '--kv-transfer-config {"kv_connector":"ExampleConnector","kv_role":"kv_consumer"}'

# Each gives three draft tokens.
SPECULATING = [
    '--speculative-config {"method":"ngram","num_speculative_tokens":3}',
    '--speculative-config {"method":"ngram"} --spec-tokens 3',
    "--speculative-config.method ngram --speculative-config.num_speculative_tokens 3",
    "--spec-method ngram --spec-tokens 3",
]

ACCEPTED = {
    "nothing of ours": Accepted(line(length=4096), "vllm", True),
    "both on": Accepted(
        line({T: ON, S: ON}, 65536, flags=_LONG), "ascend", False, True, 65536, captures=[120]
    ),
    "removed flags": Accepted(
        line({T: ON, S: ON}, 65536, flags=_LONG + _OLD),
        "ascend",
        False,
        True,
        65536,
        ["--preemption-mode", "--swap-space", "--num-scheduler-steps"],
    ),
    "chunking from the graph section": Accepted(
        line({T: CHUNKING}, 4000), "ascend", True, True, 4096, ["Prefix caching is turned off"]
    ),
    "rules lifted": Accepted(
        line({S: _BOTH | {"constraints": "engine"}}, 40960, 8192, "--enable-prefix-caching"),
        "ascend",
        True,
        budget=8192,
    ),
    "another scheduler": Accepted(
        line({T: ON, "recompute_scheduler_enable": True}, 128000, 32768, _DECODE_NODE),
        "vllm",
        True,
        True,
        32768,
    ),
    "graph sizes alone": Accepted(
        line({S: {"enabled": False}, G: ON | {"graph_batch_sizes": [16]}}, 4096),
        "vllm",
        True,
        True,
        captures=[16],
    ),
    "off beats the graph section": Accepted(
        line({S: {"enabled": False}, T: ON}, 4096), "vllm", True, True
    ),
    "true as a string": Accepted(
        ["--additional_config", json.dumps({S: {"enabled": "True"}}), *line(length=4096)],
        "ascend",
        False,
    ),
    "false as a string": Accepted(line({S: {"enabled": "false"}}, 4096), "vllm", True),
    "wfq": Accepted(
        line(length=4096, flags="--scheduling-policy wfq --priority-weights user_a:3,user_b:1"),
        "ascend",
        False,
    ),
    "nested": Accepted(line({T: ON | {S: CHUNKING}}, 4096), "ascend", True, True, 4096),
    "vLLM's own flag": Accepted(
        line({S: ON}, 4096, flags="--enable-chunked-prefill"),
        "ascend",
        False,
        warns=["--enable-chunked-prefill"],
    ),
    "seats off the grid": Accepted(
        line({T: ON}, 4096, flags="--max-num-seqs 12"), "ascend", False, True, captures=[8, 12]
    ),
    "eager wins": Accepted(
        line({T: ON}, 4096, flags="--enforce-eager"), "ascend", False, warns=["--enforce-eager"]
    ),
    "the old scheduler's keys": Accepted(
        line({S: ON | {"decode_max_num_seqs": 8, "enable_pd_transfer": True}}, 4096),
        "ascend",
        False,
        warns=["decode_max_num_seqs", "enable_pd_transfer"],
    ),
    "any letter case": Accepted(
        line({S: CHUNKING | {"constraints": "Engine", "policy": "WFQ"}}, 4096, 300), "ascend", True
    ),
    "preset": Accepted(line("@demo", 4096), "ascend", True),
}

# One list for each reason that must be given, of the words that it must hold.
REFUSED = {
    "not a multiple": (line({S: CHUNKING}, 4096, 5000), [["multiple of 256", "4864 or 5120"]]),
    "under 256": (line({S: CHUNKING}, 128, 128), [["under 256", '"engine"']]),
    "three at once": (
        line({S: CHUNKING}, 8192, 4096, "--enable-prefix-caching --kv-cache-dtype fp8"),
        [["--max-model-len", "Use 8192"], ["Prefix caching"], ["fp8"]],
    ),
    "both spellings": (
        line({S: _BOTH}, 40960, 8192, "--enable-prefix-caching"),
        [["Use 40960", '"engine"'], ["Prefix caching"]],
    ),
    "spellings disagree": (
        line({S: CHUNKING | {"enable_chunked_prefill": False}}, 4096),
        [["chunked_prefill_enabled is true", "enable_chunked_prefill is false"]],
    ),
    "whole prompt cannot fit": (
        line({S: ON, G: ON}, 32768, 4096),
        [["could never run", "Use 32768"]],
    ),
    "one token over": (
        line({S: ON | {"constraints": "engine"}}, 4097, 4096),
        [["could never run"]],
    ),
    "two schedulers": (
        line({S: ON, "recompute_scheduler_enable": True}, 4096),
        [["recompute_scheduler_enable"]],
    ),
    "typo inside": (
        line({S: {"chunked_prefil_enabled": True}}),
        [["mean chunked_prefill_enabled"]],
    ),
    "typo at the top": (line({"ascend_schedular_config": ON}), [["mean ascend_scheduler_config"]]),
    "typo in a tenant": (
        line({S: ON | {"tenants": {"a": {"wieght": 2}}}}),
        [["tenants.a.wieght", "mean weight"]],
    ),
    "bad values": (
        line(
            {
                S: ON
                | {"chunk_size": 0, "slo": {"ttft_ms": True}, "admission": {"new_token_ratio": 2}}
            }
        ),
        [
            ["chunk_size"],
            ["ttft_ms", "number"],
            ["tpot_ms is missing"],
            ["new_token_ratio", "auto"],
        ],
    ),
    "single quotes": (line("{'a': 1}"), [["column 2", "double quotes"]]),
    "trailing comma": (line('{"a": 1,}'), [["trailing comma", "^"]]),
    "full-width quotes": (line("{\u201ca\u201d: 1}"), [["column 2", "full-width"]]),
    "repeated key": (line(f'{{"{S}": {{}}, "{S}": {{}}}}'), [["twice"]]),
    "later format": (line({"ascend_serving_version": 2}), [["Upgrade"]]),
    "longer than the model": (line({S: ON}, 10**7), [["max_model_len"]]),
    "repeated key inside": (line(f'{{"{S}": {{"enabled": true, "enabled": false}}}}'), [["twice"]]),
    "no value": (["--additional-config.refresh"], [["no value"]]),
    "unknown flag": (["--no-such-flag"], [["--no-such-flag"]]),
}
