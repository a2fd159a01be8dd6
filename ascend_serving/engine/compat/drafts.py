"""Which lengths of draft an engine can run, and how to tell it the one to use."""

from collections.abc import Callable
from typing import Any

from ascend_serving.engine.compat.kv import holds_state
from ascend_serving.engine.compat.symbol import Symbol

# From 0.30, `schedule()` looks up each step's draft length here, by the size of the batch.
TABLE = Symbol("vllm.v1.core.sched.scheduler:Scheduler.dynamic_sd_lookup", since="0.30")
# These draft one token after another, so they can stop early.
STEPWISE = ("ngram", "mtp", "eagle", "eagle3", "draft_model")


def draft_lengths(scheduler: Any) -> dict[int, int]:
    """Each length, and the most requests that a step may have at that length."""
    if not (longest := scheduler.num_spec_tokens):
        return {}
    seats = scheduler.scheduler_config.max_num_seqs
    if why_fixed(scheduler):
        return {longest: seats}
    if table := scheduler.dynamic_sd_lookup:
        # Graphs are captured for the lengths in the user's table, each up to its largest batch.
        return {length: size for size, length in enumerate(table) if size}
    return dict.fromkeys(range(longest + 1), seats)


def why_fixed(scheduler: Any) -> str | None:
    """Why every draft must have the configured length."""
    config = scheduler.vllm_config
    speculation, parallel = config.speculative_config, config.parallel_config
    if not TABLE.exists:
        return "this vLLM cannot vary it"
    # A step resumes from the state of the last token accepted. Where the step is shorter than that,
    # Ascend's gated delta kernel returns without computing it, and its convolution crashes.
    if any(holds_state(scheduler)):
        return "the model's state layers cannot take a step shorter than the tokens just accepted"
    if scheduler.dynamic_sd_lookup:
        return None
    if speculation.method not in STEPWISE or speculation.parallel_drafting:
        return "this method drafts all its tokens at once"
    if parallel.data_parallel_size > 1:  # vLLM resets it to 1 for the ranks of a dense model
        return "ranks in lock-step must draft alike"
    if parallel.decode_context_parallel_size > 1 or parallel.pipeline_parallel_size > 1:
        return "it cannot vary with context or pipeline parallelism"
    if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        return (
            "no other length has a captured graph. To have more captured, list them in "
            "num_speculative_tokens_per_batch_size in --speculative-config"
        )
    return None


class _Chosen:
    def __init__(self, length: Callable[[], int]) -> None:
        self._length = length

    def __getitem__(self, requests: int) -> int:
        return self._length()


def choose_lengths(scheduler: Any, length: Callable[[], int]) -> str | None:
    """Have `length` asked in each step, or say why the length is fixed."""
    why = why_fixed(scheduler)
    if TABLE.exists:
        scheduler.dynamic_sd_lookup = None if why else _Chosen(length)
    return why
