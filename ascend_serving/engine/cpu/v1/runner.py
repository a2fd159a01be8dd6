"""Make each request's answer independent of the rest of its batch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_serving.engine.compat import cpu
from ascend_serving.engine.cpu.sampling import SCORED_AT_ONCE, generator_at
from ascend_serving.engine.cpu.v1.drafts import look_up_drafts, per_draft, verify_drafts


def install() -> None:
    cpu.V1_INIT.wrap(_init)
    cpu.V1_UPDATE_STATES.wrap(_update_states)
    cpu.V1_SAMPLE.wrap(_sample)
    cpu.V1_PROPOSE.wrap(_propose_drafts)
    cpu.V1_SCORE_PROMPTS.wrap(_score_prompts)
    cpu.V1_MAP_SLOTS.replace(_map_slots)
    cpu.V1_LOOK_UP.replace(look_up_drafts)
    cpu.V1_PER_DRAFT.replace(per_draft)
    cpu.V1_VERIFY_DRAFTS.replace(verify_drafts)


def _init(original: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    cpu.mend_v1_sampler(runner.sampler, partial(_named_and_top_logprobs, runner))


def _map_slots(table: Any, num_reqs: int, query_start_loc: Tensor, positions: Tensor) -> None:
    sequence = torch.repeat_interleave(query_start_loc.diff())
    positions, size = positions[: len(sequence)], table.block_size
    blocks = table.block_table.gpu[sequence, positions // size].long()
    table.slot_mapping.gpu[: len(sequence)] = blocks * size + positions % size


def _update_states(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    batch = runner.input_batch
    before = batch.num_reqs
    result = original(runner, *args, **kwargs)
    if batch.allowed_token_ids_mask_cpu_tensor is not None:
        # A request that moves up leaves its mask behind, for the row's next owner to inherit.
        batch.allowed_token_ids_mask_cpu_tensor[batch.num_reqs : before] = False
    return result


def _sample(
    original: Any, runner: Any, logits: Tensor, drafts: Any, *args: Any, **kwargs: Any
) -> Any:
    batch = runner.input_batch
    for row, request_id in enumerate(batch.req_ids):
        request = runner.requests[request_id]
        if request.generator is not None:
            ahead = drafts.num_draft_tokens[row] if drafts else 0
            position = len(request.output_token_ids) + ahead
            batch.generators[row] = generator_at(request.sampling_params.seed, position)
    output = original(runner, logits, drafts, *args, **kwargs)
    batch.generators.clear()  # vLLM would next try to wind back those of unfinished prompts.
    return output


def _propose_drafts(original: Any, runner: Any, *args: Any, **kwargs: Any) -> list[list[int]]:
    proposals = original(runner, *args, **kwargs)
    requests = [runner.requests[request_id] for request_id in runner.input_batch.req_ids]
    # vLLM does not count drafts towards `min_tokens`, so they would put off the answer's end.
    return [
        drafts if len(request.output_token_ids) >= request.sampling_params.min_tokens else []
        for request, drafts in zip(requests, proposals, strict=True)
    ]


def _named_and_top_logprobs(
    runner: Any, logprobs: Tensor, named: dict[int, list[int]], sampled: Tensor
) -> Any:
    """vLLM drops the whole batch's top logprobs if one request has `logprob_token_ids`."""
    width = max(runner.input_batch.max_num_logprobs or 0, *map(len, named.values()))
    result = runner.sampler.gather_logprobs(logprobs, width, sampled)
    for row, tokens in named.items():
        columns = slice(1, 1 + len(tokens))  # The sampled token comes first.
        result.logprob_token_ids[row, columns] = torch.tensor(tokens)
        result.logprobs[row, columns] = logprobs[row, tokens]
    return result


def _score_prompts(original: Any, runner: Any, hidden: Tensor, scheduled: dict[str, int]) -> Any:
    """Score each prompt in slices, since a long one's logits would not fit in memory."""
    finished = {}
    for request_id in runner.num_prompt_logprobs.keys() & scheduled.keys():
        request, tokens = runner.requests[request_id], scheduled[request_id]
        computed = request.num_computed_tokens
        for start in range(0, tokens, SCORED_AT_ONCE):
            request.num_computed_tokens = computed + start
            part = {request_id: min(SCORED_AT_ONCE, tokens - start)}
            finished.update(original(runner, hidden[start:], part))
        request.num_computed_tokens = computed
    return finished
