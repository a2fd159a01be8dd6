"""How wide a model's weights and KV are, and which of a card's units multiply them."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ascend_serving.errors import UserError
from ascend_serving.profiles.estimate.card import Card

ASCEND_FILE = "quant_model_description.json"


@dataclass(frozen=True)
class Format:
    bytes: float  # of one weight, with its share of the scales
    units: str = "bf16"

    def tflops(self, card: Card) -> float:
        eight_bit = {"int8": card.int8_tflops, "fp8": card.fp8_tflops}
        return eight_bit.get(self.units) or card.bf16_tflops


FORMATS = {
    "none": Format(2),
    "fp8": Format(1, "fp8"),
    "w8a8": Format(1, "int8"),
    "w8a16": Format(1),
    "w4a8": Format(0.53, "int8"),
    "w4a16": Format(0.53),
}
# vLLM's and the checkpoints' own names for these.
ALIASES = dict.fromkeys(("awq", "gptq", "mxfp4", "nvfp4", "fp4", "int4"), "w4a16")
ALIASES |= {"int8": "w8a8", "mxfp8": "fp8", "fbgemm_fp8": "fp8", "float": "none", "bf16": "none"}


@dataclass(frozen=True)
class Precision:
    dense: Format = FORMATS["none"]
    experts: Format = FORMATS["none"]
    kv_bytes: int = 2


def format_named(name: str) -> Format:
    """Also `W8A8_DYNAMIC` and `awq_marlin`, whose first word decides."""
    for word in (name.lower(), name.lower().partition("_")[0]):
        if found := FORMATS.get(ALIASES.get(word, word)):
            return found
    raise UserError(
        f"The quantisation {name!r} is not known. Give --quantization the nearest of "
        f"{', '.join(FORMATS)}."
    )


def of_checkpoint(config: dict[str, Any], ascend: dict[str, Any] | None) -> Precision:
    if ascend:
        return _of_ascend(ascend)
    text = config.get("text_config") or config
    stated = config.get("quantization_config") or text.get("quantization_config")
    if not stated:
        return Precision()
    stated = stated | stated.get("quantization", {})  # ModelOpt nests its own.
    weights = _stated_format(stated)
    skipped = ("ignore", "modules_to_not_convert", "exclude_modules")
    patterns = [name for key in skipped for name in stated.get(key) or ()]
    experts_only = any(re.search(r"\*.*self_attn[.*]*$", name) for name in patterns)
    return Precision(
        FORMATS["none"] if experts_only else weights,
        format_named(text["expert_dtype"]) if text.get("expert_dtype") else weights,
        1 if stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo") else 2,
    )


def _stated_format(stated: dict[str, Any]) -> Format:
    if groups := stated.get("config_groups"):
        group = min(groups.values(), key=lambda group: group["weights"]["num_bits"])
        bits, inputs = group["weights"]["num_bits"], group.get("input_activations") or {}
        if inputs.get("num_bits") != 8:
            return format_named(f"w{bits}a16")
        units = "fp8" if inputs.get("type") == "float" else "int8"
        return Format(format_named(f"w{bits}a8").bytes, units)
    if layers := stated.get("quantized_layers"):
        kinds = Counter(layer["quant_algo"] for layer in layers.values())
        return format_named(kinds.most_common(1)[0][0])
    if bits := stated.get("bits"):
        return format_named(f"w{bits}a16")
    return format_named(str(stated.get("quant_algo") or stated.get("quant_method")))


def _of_ascend(description: dict[str, Any]) -> Precision:
    """It names a format for each tensor. The commonest stands for the rest."""

    def commonest(pattern: str) -> Format:
        kinds = Counter(kind for name, kind in description.items() if re.search(pattern, name))
        return format_named(str(kinds.most_common(1)[0][0]) if kinds else "none")

    int8_kv = any(description.get(k) for k in ("kv_cache_type", "kv_quant_type", "fa_quant_type"))
    return Precision(
        commonest(r"^(?!.*\.experts\.).*_proj\.weight$"),
        commonest(r"\.experts\..*\.weight$"),
        1 if int8_kv else 2,
    )
