"""The look-up of drafts in NumPy, and their verification in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ascend_serving.engine.compat import cpu
from ascend_serving.engine.cpu.ngram import propose


def look_up_drafts(
    proposer: Any, rows: int, decoding: list[int], lengths: Any, tokens: Any, k: int | None = None
) -> list[list[int]]:
    """vLLM's own uses Numba, which compiles at each start and resets torch's number of threads."""
    drafts: list[list[int]] = [[] for _ in range(rows)]
    for row in decoding:
        count = min(proposer.k if k is None else k, proposer.max_model_len - lengths[row])
        drafts[row] = propose(tokens[row, : lengths[row]], proposer.min_n, proposer.max_n, count)
    return drafts


def _moved_back(generator: torch.Generator, positions: int) -> torch.Generator:
    return torch.Generator().manual_seed(generator.initial_seed() - positions)


def per_draft(
    values: Tensor, draft_ends: Tensor, _total: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Repeat each request's value once for each of its drafts."""
    counts = draft_ends.diff(prepend=draft_ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def verify_drafts(
    draft_tokens: Tensor,
    counts: list[int],
    longest: int,
    _draft_ends: Tensor,
    _draft_probs: Tensor | None,
    logits: Tensor,
    bonus_tokens: Tensor,
    sampling: Any,
    use_fp64_gumbel: bool,
    **_synthetic: Any,
) -> Tensor:
    """Sample each position as if it had no draft, and keep the samples up to the first mismatch.

    For n-gram drafts this accepts as many as rejection sampling, and it leaves the text unchanged.
    Each generator in `sampling` stands at its request's bonus token, which follows the drafts.
    """
    result = torch.full((len(counts), longest + 1), cpu.V1_NO_TOKEN.get(), dtype=torch.int32)
    requests = zip(draft_tokens.split(counts), logits.split(counts), strict=True)
    for row, (drafts, scores) in enumerate(requests):
        if sampling.all_greedy or sampling.temperature[row] == 0:
            sampled = scores.argmax(-1)
        else:
            bonus, count = sampling.generators.get(row), len(drafts)
            generators = {i: _moved_back(bonus, count - i) for i in range(count)} if bonus else {}
            sampled = cpu.V1_RANDOM_SAMPLE.get()(scores.softmax(-1), generators, use_fp64_gumbel)
        kept = 1 + int((sampled == drafts).cumprod(0).sum())
        result[row, :kept] = torch.cat((sampled, bonus_tokens[row]))[:kept]
    return result
