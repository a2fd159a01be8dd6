"""Does each launch line in vllm-ascend's tutorials still resolve with our `slo` added?

    python -m benchmarks.tutorials TUTORIALS CONFIGS
    scripts/test-npu-stack 0.35 --module benchmarks.tutorials TUTORIALS CONFIGS

TUTORIALS is vllm-ascend's `docs/source/tutorials/models`, and CONFIGS is aiconfigurator's
`model_configs`. The first command runs `check`. The second also has the real NPU platform build
each line's config, with and without the `slo`, and compares them. Exits 1 if we change a line's
own options, or refuse it for a reason that is not in TRUE_REASONS.

The published figures use vllm-project/vllm-ascend at 182b75e and ai-dynamo/aiconfigurator at
095f58a. The configs are the nearest public ones, or the defaults of `transformers`. Draft models
and quantisation files are stand-ins, and flags that need a tokenizer or a host are left out.
"""

import argparse
import json
import os
import re
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ascend_serving.cli.check import check_line
from ascend_serving.cli.flags import keep_stdout_clean, prepare_for_reading
from ascend_serving.config.errors import LaunchError
from ascend_serving.ops.device import Device
from tests.support.deployments import SLO, options

# By the start of a page's name: the nearest config in CONFIGS, or else transformers' default one.
MODELS = {
    "DeepSeek-R1": "deepseek-ai--DeepSeek-R1",
    "DeepSeek-V3.1": "deepseek-ai--DeepSeek-V3",
    "DeepSeek-V3.2": "deepseek-ai--DeepSeek-V3.2",
    "DeepSeek-V4-Flash": "deepseek-ai--DeepSeek-V4-Flash",
    "DeepSeek-V4-Pro": "deepseek-ai--DeepSeek-V4-Pro",
    "GLM4": "glm4_moe:Glm4MoeForCausalLM",
    "GLM5.2": "zai-org--GLM-5.2",
    "GLM5.3.md": "zai-org--GLM-5.2",
    "GLM5.md": "zai-org--GLM-5",
    "Gemma4": "google--gemma-4-26B-A4B",
    "Hunyuan": "hunyuan_v1_moe:HunYuanMoEV1ForCausalLM",
    "Kimi-K2-": "moonshotai--Kimi-K2-Instruct",
    "Kimi-K2.": "moonshotai--Kimi-K2.5",
    "Kimi-K3": "moonshotai--Kimi-K3",
    "MiniMax-M2": "MiniMaxAI--MiniMax-M2.7",
    "MiniMax-M3": "nvidia--MiniMax-M3-NVFP4",
    "Mixtral": "mistralai--Mixtral-8x7B-v0.1",
    "Qwen-VL-Dense": "Qwen--Qwen3-VL-8B-Instruct",
    "Qwen3-235B": "Qwen--Qwen3-235B-A22B",
    "Qwen3-30B": "Qwen--Qwen3-30B-A3B",
    "Qwen3-Coder": "Qwen--Qwen3-30B-A3B",
    "Qwen3-Dense": "Qwen--Qwen3-32B",
    "Qwen3-Embedding": "Qwen--Qwen3-0.6B",
    "Qwen3-Next": "qwen3_next:Qwen3NextForCausalLM",
    "Qwen3-Reranker": "Qwen--Qwen3-0.6B",
    "Qwen3-VL-235B": "Qwen--Qwen3-VL-235B-A22B-Instruct",
    "Qwen3-VL-30B": "Qwen--Qwen3-VL-30B-A3B-Instruct",
    "Qwen3-VL-Embedding": "Qwen--Qwen3-VL-2B-Instruct",
    "Qwen3-VL-Reranker": "Qwen--Qwen3-VL-2B-Instruct",
    "Qwen3.5-27B": "Qwen--Qwen3.5-27B",
    "Qwen3.5-397B": "Qwen--Qwen3.5-397B-A17B",
    "Qwen3.5-Dense": "Qwen--Qwen3.5-27B",
    "Qwen3.6-35B": "Qwen--Qwen3.5-35B-A3B",
    "Qwen3.8-2.4T": "Qwen--Qwen3.5-397B-A17B",
    "Qwen3.8-27B": "Qwen--Qwen3.5-27B",
    "gpt-oss": "openai--gpt-oss-120b",
}
# These need the author's machine or the model's tokenizer, and no launch rule reads them.
LEFT_OUT = {"--host", "--port", "--allowed-local-media-path", "--profiler-config"}
LEFT_OUT |= {"--tokenizer", "--chat-template", "--reasoning-parser"}
TRUE_REASONS = {
    "cannot split the images": "an image must be read in one step",
}
INTACT, NO_CONFIG = "resolves intact", "no public config"
BROKEN = "does not resolve without the slo either"


@dataclass
class Line:
    page: str
    words: list[str]  # after the model
    variables: dict[str, str]

    def value(self, flag: str) -> str | None:
        return self.words[self.words.index(flag) + 1] if flag in self.words else None

    def json(self, flag: str) -> dict[str, Any]:
        return json.loads(self.value(flag) or "{}")

    def with_json(self, flag: str, keys: dict[str, Any]) -> "Line":
        words = [*self.words, flag, json.dumps(self.json(flag) | keys)]
        if flag in self.words:
            del words[(place := words.index(flag)) : place + 2]
        return Line(self.page, words, self.variables)


def read_lines(page: Path) -> Iterator[Line]:
    for block in page.read_text().split("```")[1::2]:
        variables = dict(re.findall(r"export (VLLM_ASCEND_\w+)=\"?(\w+)", block))
        for start in re.finditer(r"^\s*(?:exec )?vllm serve ", block, re.M):
            # A command ends at a line's end that is neither escaped nor within quotes.
            command = re.match(r"(?:'[^']*'|\\ *\n|[^\n])*", block[start.end() :])
            assert command
            text = re.sub(r"\\ *\n", " ", command[0])
            text = re.split(r"\s(?:\d?>|&|\|)", text)[0]
            if "..." not in (words := shlex.split(text, comments=True)):
                yield _filled_in(Line(page.name, words[1:], variables))


def _filled_in(line: Line) -> Line:
    """A script's parameters get plausible values, and every address is loopback."""
    words = [part for word in line.words for part in _split_flag(word)]
    line = Line(line.page, [], line.variables)
    for before, word in zip(["", *words], words, strict=False):
        stray = word.startswith("$") and (not before.startswith("--") or "_args" in word.lower())
        if not (stray or {before, word} & LEFT_OUT):
            line.words.append(word)
    transfer = line.json("--kv-transfer-config")
    role = "prefill" if transfer.get("kv_role") == "kv_producer" else "decode"
    sizes = transfer.get("kv_connector_extra_config", {}).get(role, {})
    values = {
        "--data-parallel-size": sizes.get("dp_size", 2),
        "--tensor-parallel-size": sizes.get("tp_size", 4),
        "--pipeline-parallel-size": sizes.get("pp_size", 1),
    }
    for place, flag in enumerate(line.words[:-1]):
        if flag.endswith(("-address", "-addr")):
            line.words[place + 1] = "127.0.0.1"
        elif line.words[place + 1].startswith(("$", "<")):
            line.words[place + 1] = str(values.get(flag, 0 if flag.endswith("rank") else 12321))
    return line


def _split_flag(word: str) -> list[str]:
    if not word.startswith("--"):
        return [word]
    flag, *value = word.split("=", 1)
    return [flag if "." in flag else flag.replace("_", "-"), *value]


def write_model(line: Line, configs: Path) -> Path | None:
    """A folder with the model's config, as an Ascend checkpoint and without its own code."""
    from transformers import AutoConfig

    name = next((name for page, name in MODELS.items() if line.page.startswith(page)), None)
    if name is None:
        return None
    kind, _, architecture = name.partition(":")
    if architecture:
        defaults = AutoConfig.for_model(kind).to_dict()
        config = {key: value for key, value in defaults.items() if value is not None}
        config |= {"architectures": [architecture], "num_nextn_predict_layers": 1}
    else:
        config = json.loads((configs / f"{name}_config.json").read_text())
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
        section.pop("auto_map", None)
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps(config))
    if line.value("--quantization") == "ascend":
        (folder / "quant_model_description.json").write_text('{"lm_head.weight": "FLOAT"}')
    return folder


def with_draft_model(line: Line, model: Path) -> Line:
    """No draft model's config is in CONFIGS, so one layer of the target's width stands in."""
    if "model" not in line.json("--speculative-config"):
        return line
    target = json.loads((model / "config.json").read_text())
    target = target.get("text_config", target)
    draft = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    if line.json("--speculative-config").get("method") == "dflash":
        draft = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
    draft |= {key: target[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")}
    (model / "draft").mkdir()
    (model / "draft/config.json").write_text(json.dumps(draft | {"num_hidden_layers": 1}))
    return line.with_json("--speculative-config", {"model": str(model / "draft")})


def judge(line: Line, model: Path, on_npu: bool) -> tuple[str, str]:
    """The outcome, and its details."""
    ours = line.with_json("--additional-config", SLO).words
    if errors := check_line([str(model), *ours], Device.NPU)["errors"]:
        for words, reason in TRUE_REASONS.items():
            if all(words in error for error in errors):
                return f"refused: {reason}", ""
        if check_line([str(model), *line.words], Device.NPU)["errors"]:
            return BROKEN, errors[0]
        return "REFUSED BY US", errors[0]
    if not on_npu:
        return INTACT, ""

    from tests.npu.stack import configure

    try:
        after = options(configure(str(model), ours))
    except LaunchError as refusal:
        after = refusal.problems[0]
    try:
        before = options(configure(str(model), line.words))
    except Exception as error:  # vLLM and vllm-ascend refuse with errors of every kind.
        if isinstance(after, str):
            return BROKEN, after
        return "resolves only with the slo", str(error)
    if isinstance(after, str):
        return "REFUSED BY US", after
    if not line.value("--max-num-batched-tokens"):  # Our default is larger than vLLM's.
        del before["max_num_batched_tokens"]
    changed = {
        key: (value, after.get(key)) for key, value in before.items() if after.get(key) != value
    }
    return ("CHANGED", str(changed)) if changed else (INTACT, "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tutorials", type=Path)
    parser.add_argument("configs", type=Path)
    parser.add_argument("--pages", default="*", help="a pattern, such as 'GLM*'")
    given = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_ALLOW_LONG_MAX_MODEL_LEN="1")
    if on_npu := bool(os.environ.get("NPU_STAND_INS")):
        keep_stdout_clean()
        import tests.npu.conftest  # noqa: F401
    else:
        prepare_for_reading()

    outcomes: Counter[str] = Counter()
    for page in sorted(given.tutorials.glob(f"{given.pages}.md")):
        for number, line in enumerate(read_lines(page), 1):
            outcome, details = NO_CONFIG, ""
            if model := write_model(line, given.configs):
                with patch.dict(os.environ, line.variables):
                    outcome, details = judge(with_draft_model(line, model), model, on_npu)
            outcomes[outcome] += 1
            if details:
                print(f"{page.name}, line {number}: {outcome}: {' '.join(details.split())[:300]}")
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    return int(any(outcome.isupper() for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
