"""The launch rules. Each returns what is wrong and what to type instead, or None."""

from collections.abc import Callable

from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.launch.scheduler_choice import SchedulerChoice

BUDGET_UNIT = 256
_BUDGET = "--max-num-batched-tokens"
_LIFT = 'or set "constraints": "engine" if your stack supports it.'

Rule = Callable[[LaunchLine], str | None]


def round_up(tokens: int) -> int:
    return -(-tokens // BUDGET_UNIT) * BUDGET_UNIT


def broken_rules(line: LaunchLine, choice: SchedulerChoice) -> list[str]:
    rules: list[Rule] = [budget_seats_every_request]
    rules.append(model_can_chunk if choice.chunking else budget_holds_a_whole_prompt)
    if choice.documented:
        rules += _DOCUMENTED
    return [problem for rule in rules if (problem := rule(line))]


def budget_seats_every_request(line: LaunchLine) -> str | None:
    if line.budget is None or line.seats is None or line.budget >= line.seats:
        return None
    return (
        f"{_BUDGET} {line.budget} is under --max-num-seqs {line.seats}, so a full batch could not "
        f"decode. Use {round_up(line.seats)}, or --max-num-seqs {line.budget}."
    )


def budget_holds_a_whole_prompt(line: LaunchLine) -> str | None:
    length = line.model.max_length
    if line.budget is None or line.budget >= length:
        return None
    return (
        f"{_BUDGET} {line.budget} is under --max-model-len {length}, and with chunking off a long "
        f"prompt could never run. Use {length} or --max-model-len {line.budget}, or set "
        '"chunked_prefill_enabled": true with "constraints": "engine".'
    )


def model_can_chunk(line: LaunchLine) -> str | None:
    if line.model.whole_images:
        return (
            f"vLLM cannot split the images in the prompts of {line.model.name}. "
            'Set "chunked_prefill_enabled": false, or serve only text with --language-model-only.'
        )
    if line.model.can_chunk:
        return None
    return (
        f"vLLM cannot split the prompts of {line.model.name} as it is launched. "
        'Set "chunked_prefill_enabled": false.'
    )


def budget_is_large_enough(line: LaunchLine) -> str | None:
    if line.budget is None or line.budget >= BUDGET_UNIT:
        return None
    least = round_up(line.model.max_length)
    return f"{_BUDGET} {line.budget} is under {BUDGET_UNIT}. Use {least}, {_LIFT}"


def budget_is_a_multiple(line: LaunchLine) -> str | None:
    if line.budget is None or line.budget < BUDGET_UNIT or line.budget % BUDGET_UNIT == 0:
        return None
    least, above = round_up(line.model.max_length), round_up(line.budget)
    passing = sorted({max(least, above - BUDGET_UNIT), max(least, above)})
    return (
        f"{_BUDGET} {line.budget} is not a multiple of {BUDGET_UNIT}. "
        f"Use {' or '.join(map(str, passing))}, {_LIFT}"
    )


def budget_covers_the_context(line: LaunchLine) -> str | None:
    length = line.model.max_length
    if line.budget is None or line.budget >= length:
        return None
    return (
        f"{_BUDGET} {line.budget} is under --max-model-len {length}. Use {round_up(length)} "
        f"(chunk_size still limits each step), {_LIFT}"
    )


def no_prefix_caching(line: LaunchLine) -> str | None:
    if not line.prefix_caching:
        return None
    return (
        "Prefix caching (--enable-prefix-caching) is excluded with chunked prefill. "
        f"Use --no-enable-prefix-caching, {_LIFT}"
    )


def no_kv_quantisation_flag(line: LaunchLine) -> str | None:
    if line.kv_cache_dtype in ("auto", "float16", "bfloat16", "float32"):
        return None
    return (
        f"KV-cache quantisation (--kv-cache-dtype {line.kv_cache_dtype}) is excluded with chunked "
        f"prefill. Use --kv-cache-dtype auto, {_LIFT}"
    )


def no_kv_quantisation_in_checkpoint(line: LaunchLine) -> str | None:
    if line.model.kv_quantised_by is None:
        return None
    return (
        f"KV-cache quantisation ({line.model.kv_quantised_by}) is excluded with chunked prefill. "
        f"Use a checkpoint without it, {_LIFT}"
    )


_DOCUMENTED: list[Rule] = [
    budget_is_large_enough,
    budget_is_a_multiple,
    budget_covers_the_context,
    no_prefix_caching,
    no_kv_quantisation_flag,
    no_kv_quantisation_in_checkpoint,
]
