"""Published runs on Ascend cards, as deployments that the estimator can describe.

The table has one run a row, in the words of its source. It is not ours to ship. A model collected
the rows, and inferred the split and the lengths of some from their authors' scripts. The sources:

- Ascend/msmodeling, its reference timings: single steps, with batch, context and parallelism.
- vllm-project/vllm-ascend, pull requests 4526, 5228, 5951 and 7376, and its tutorials on suffix
  decoding, Kimi-K2-Thinking and Qwen3-Next: sweeps over concurrency.
- FreedomIntelligence/AccelMark, its verified results: lone requests, and sweeps over the rate.

It leaves out CI thresholds, other engines, software before vLLM 0.10, served runs with drafts,
rates past a server's capacity, and rows that do not state the card or the split.
"""

import csv
import functools
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_serving.profiles.estimate.card import read_card
from ascend_serving.profiles.estimate.deployment import Deployment, Graphs
from ascend_serving.profiles.estimate.model import describe
from ascend_serving.profiles.estimate.precision import FORMATS, Precision, format_named
from ascend_serving.scheduler.cost.model import Work
from tests.support.model_kinds import PUBLISHED

Row = dict[str, str]
# The first of these words that a row's hardware has. To npu-smi, an A3 is a plain Ascend910.
_CARDS = {"A3": "a3", "Ascend910": "a3", "910B2": "910b2", "376T": "910b2", "A2": "910b3"}
_SLOWER_A3 = {"bf16_tflops": 245.8, "int8_tflops": 560}
# A model whose layers are those of another counts as that one, and is left out with it.
_SAME_LAYERS = {
    "Qwen3-30B-A3B": "Qwen3-30B-A3B",
    "Qwen-VL-8B": "Qwen3-8B",
    "Llama-3-8B": "Meta-Llama-3.1-8B",
    "Llama-3.1-8B": "Meta-Llama-3.1-8B",
    "Llama-3-70B": "Meta-Llama-3.1-70B",
    "Mixtral-8x7B": "Mixtral-8x7B-v0.1",
    "MiniMax-M2": "MiniMax-M2.5",
    "Kimi-K2": "Kimi-K2-Instruct",
    "DeepSeek-V3.1": "DeepSeek-V3",
}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
_CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen2.5-0.5B-Instruct": dict(zip(_SIZES, (24, 896, 14, 2), strict=True))
    | {"intermediate_size": 4864, "vocab_size": 151_936, "tie_word_embeddings": True},
    "Qwen3-Next-80B-A3B-Instruct": PUBLISHED["Qwen3-Next-80B-A3B"],
}
# What a source says elsewhere than in its table. A line with no graph mode had piecewise graphs.
_HARNESS = {"tp": "8", "input_len": "512", "output_len": "512", "spread": "0.2"}
_IMPLIED: dict[str, Row] = {
    "#5951": _HARNESS,
    "#4526": _HARNESS,
    "#5228": _HARNESS,
    "#7376": {"ep": "16"},
    "suffix_speculative": {"graphs": "piecewise", "spread": "0.5"},
    "Kimi-K2-Thinking": {"graphs": "piecewise", "tp": "16", "ep": "16", "quantization": "w4a16"},
    "results/verified": {"graphs": "piecewise", "spread": "0.5"},
}
_QUEUED_MS = 1000


@dataclass(frozen=True)
class Measured:
    name: str
    setup: str  # equal where the deployments are
    model: str
    card: str
    deployment: Deployment
    figures: dict[str, float]  # `ttft` and `tpot` in seconds. A step with prefill counts as a TTFT.
    step: Work | None = None  # one rank's, if one step was timed and not a server
    prompt: int = 0
    output: int = 0
    spread: float = 0  # of both lengths, to either side
    clients: int = 0  # each sends a request when its last has ended
    rate: float = 0
    requests: int = 0


def read_runs(table: Path, configs: Path) -> tuple[list[Measured], Counter[str]]:
    """The usable rows, and why the others are not."""
    runs, unusable = [], Counter[str]()
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            source = row["source_path_or_issue"]
            implied = next((keys for word, keys in _IMPLIED.items() if word in source), {})
            row = implied | {key: value for key, value in row.items() if value}
            if fault := _fault(row, configs):
                unusable[fault] += 1
            else:
                runs.append(_measured(row, configs))
    return runs, unusable


def _fault(row: Row, configs: Path) -> str | None:
    notes = row.get("notes", "")
    is_step = notes.startswith("STEP")
    faults = {
        "a threshold, and no measurement": row["kind"] != "measured" and not is_step,
        "another engine": row.get("engine", "vllm-ascend") != "vllm-ascend"
        or "xlite" in row.get("graph_mode", ""),
        "software of before vLLM 0.10": notes.startswith("OLD"),
        "the card, the split or the load is not stated": not (
            _card_of(row) and "tp" in row and row.keys() & {"concurrency", "request_rate"}
        ),
        "drafts or images": "HAS IMAGE" in notes
        or (row.get("speculation", "none") != "none" and not is_step),
        "a rate over the server's capacity, where unstated limits decide": "concurrency" not in row
        and float(row.get("ttft_ms", 0)) > _QUEUED_MS,
    }
    fault = next((words for words, holds in faults.items() if holds), None)
    return fault or (None if _config(_model_of(row), configs) else "no config of the model")


def _measured(row: Row, configs: Path) -> Measured:
    model, card, ranks = _model_of(row), _card_of(row), int(row.get("dp", 1))
    prompt, output = (_length(row.get(key, "0")) for key in ("input_len", "output_len"))
    weights = format_named(row.get("quantization", "").replace("DISABLED", "BF16") or "BF16")
    tensor, clients = int(row["tp"]), int(row.get("concurrency", 0))
    is_step = row.get("notes", "").startswith("STEP")
    ranks = int(row["cards"]) // tensor if is_step else ranks
    deployment = Deployment(
        describe(_config(model, configs)),
        read_card(card).model_copy(update=_SLOWER_A3 if "560T" in row["hardware"] else {}),
        Precision(FORMATS["w8a8"] if weights is FORMATS["w4a8"] else weights, weights),
        tensor,
        ranks,
        int(row.get("ep", 1)) > 1,
        mean_context=1 << (prompt - 1).bit_length(),
        graphs=Graphs(row.get("graphs", "full")),
    )
    setup = f"{model} {row['hardware']} {weights} {deployment.flags} {deployment.graphs}"
    setup += f" {deployment.mean_context}"
    load = f"{clients} at once" if clients else f"{row['request_rate']} a second"
    name = f"{model}, {deployment.cards} x {card}, {prompt} in, {load}"
    if is_step:
        stated = dict(re.findall(r"(\w+)=([\d.]+)", row["notes"]))
        batch, tokens = -(-clients // ranks), int(stated["query_len"])
        if context := int(stated["context"]):
            step = Work(batch * tokens, context=batch * context, drafts=tokens - 1)
        else:
            step = Work(*(batch * size for size in Work().with_chunk(0, tokens)))
        figures = {"tpot" if context else "ttft": float(stated["step_ms"]) / 1e3}
        return Measured(f"{name}, one step", setup, model, card, deployment, figures, step)
    figures = {key: float(ms) / 1e3 for key in ("ttft", "tpot") if (ms := row.get(f"{key}_ms"))}
    spread, rate = float(row.get("spread", 0)), 0 if clients else float(row["request_rate"])
    requests = int(row.get("num_prompts", 10 * clients))
    traffic = prompt, output, spread, clients, rate, requests
    return Measured(name, setup, model, card, deployment, figures, None, *traffic)


def _card_of(row: Row) -> str:
    return next((card for word, card in _CARDS.items() if word in row.get("hardware", "")), "")


def _model_of(row: Row) -> str:
    name = row.get("model", "").rpartition("/")[2]
    return next((other for word, other in _SAME_LAYERS.items() if word in name), name)


@functools.cache
def _config(model: str, configs: Path) -> dict[str, Any]:
    file = next(configs.rglob(f"*--{model}_config.json"), None)
    return json.loads(file.read_text()) if file else _CONFIGS.get(model, {})


def _length(text: str) -> int:
    return int(float(text[:-1]) * 1024) if text[-1] in "kK" else int(text)
