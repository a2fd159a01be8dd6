"""The sampler's kernels, in PyTorch. Each has the arguments of the op that it replaces.

They work a row at a time, so that no request's result or cost depends on its neighbours. `rows`
gives, for each row of the logits, its request's row in the sampler's tables.
"""

import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from ascend_serving.engine.cpu.sampling import generator_at


def bias_logits(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    has_grammar: Tensor,
    stop_tokens: Tensor,
    _any_grammar: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if count := int(allowed_counts[row]):
            allowed = allowed_tokens[row, :count]
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        if count := int(bias_counts[row]):
            scores[bias_tokens[row, :count]] += biases[row, :count]
        if (count := int(stop_counts[row])) and position + 1 < min_lengths[row]:
            stops = stop_tokens[row, :count]
            before = scores[stops]
            scores[stops] = -torch.inf
            if has_grammar[row] and scores.max() == -torch.inf:  # The grammar has ended.
                scores[stops] = before


def keep_top(logits: Tensor, k: Tensor | None, p: Tensor | None, **_hints: bool) -> Tensor:
    """Apply `top_k` and `top_p`."""
    for row in range(len(logits)):
        one = slice(row, row + 1)
        top_k = k[one] if k is not None and k[row] < logits.shape[1] else None
        top_p = p[one] if p is not None and p[row] < 1 else None
        if top_k is not None or top_p is not None:
            logits[one] = apply_top_k_top_p_pytorch(logits[one], top_k, top_p, allow_cpu_sync=True)
    return logits


def draw_tokens(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    _is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The Gumbel-max trick: the best score after noise is a sample of their softmax."""
    tokens = torch.empty(len(logits), dtype=torch.int64)
    dtype = torch.float64 if use_fp64 else torch.float32
    requests = zip(temperatures[rows].tolist(), seeds[rows].tolist(), strict=True)
    for place, (temperature, seed) in enumerate(requests):
        scores = logits[place].to(dtype)
        if temperature:
            generator = generator_at(seed, int(positions[place]))
            uniform = torch.rand(len(scores), generator=generator, dtype=dtype)
            # Counted from 1, where floats are dense, the rare large noise is exact and finite.
            noise = uniform.clamp_(min=torch.finfo(dtype).eps / 4).neg_().log1p_().neg_().log_()
            scores = scores / (temperature if apply_temperature else 1) - noise
        tokens[place] = scores.argmax()
    return tokens
