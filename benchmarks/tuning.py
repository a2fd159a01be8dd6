"""vLLM's own options that could help it, and the search for its best line."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

from vllm.config import SchedulerConfig

Line = dict[str, Any]  # by the names of `SchedulerConfig`
BUDGET, THRESHOLD = "max_num_batched_tokens", "long_prefill_token_threshold"
BUDGETS = (256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)


def flags(line: Line) -> list[str]:
    words = ((f"--{name.replace('_', '-')}", value) for name, value in line.items())
    return [flag if value is True else f"{flag}={value}" for flag, value in words]


def budgets(line: Line) -> Iterator[Line]:
    return ({BUDGET: tokens} for tokens in BUDGETS)


def for_latency(line: Line, caching: bool) -> Iterator[Line]:
    budget = line[BUDGET]
    yield from ({THRESHOLD: tokens} for tokens in (256, 384, 128, 512) if tokens < budget)
    yield from budgets(line)
    # The adaptive cap is a fair share of the budget, so it pays with a large one.
    yield {BUDGET: 4096, THRESHOLD: 128, f"{THRESHOLD}_adaptive": True}
    yield {"prefill_schedule_interval": 2}
    yield {"prefill_schedule_interval": 2, BUDGET: min(8192, 2 * budget)}
    yield {"max_num_active_seqs": 96}
    yield {"watermark": 0.05}
    if caching:
        yield {"cache_aware_admission_window": 32, "cache_aware_admission_threshold": 0}


def for_throughput(line: Line, caching: bool) -> Iterator[Line]:
    """With everything queued at once, only the size of a step and the use of memory matter."""
    yield from ({BUDGET: tokens} for tokens in (384, 512, 1024, 2048, 8192))
    yield {"watermark": 0.02}
    if caching:
        yield {"cache_aware_admission_window": 32, "cache_aware_admission_threshold": 0}


def best_line(
    line: Line,
    changes: Callable[[Line], Iterator[Line]],
    score: Callable[[Line, float], float],
) -> tuple[Line, float]:
    """Try each change on the best line so far, and keep it if it scores higher.

    `score` is told the score to beat, and may give up early. Options that this vLLM lacks are
    left out.
    """
    options = {field.name for field in fields(SchedulerConfig)}
    best = score(line, 0)
    for change in changes(line):
        other = line | change
        if options >= set(other) and other != line and (found := score(other, best)) > best:
            line, best = other, found
    return line, best
