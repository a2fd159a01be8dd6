"""vLLM's CPU model runner, with each request's answer made independent of the rest of its batch."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from ascend_serving.engine.cpu.sampling import generator_at

# Scoring a prompt token takes about 16 bytes for each word of the vocabulary.
_SCORED_AT_ONCE = 128


class TorchCpuRunner(CPUModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM's CPU variant ignores every seed unless the whole batch has one.
        random = self.sampler.topk_topp_sampler
        random.forward = random.forward_native
        self.sampler.gather_specific_token_logprobs = self._named_and_top_logprobs

    def _update_states(self, scheduler_output: Any) -> Any:
        batch = self.input_batch
        before = batch.num_reqs
        result = super()._update_states(scheduler_output)
        if batch.allowed_token_ids_mask_cpu_tensor is not None:
            # A request that moves up leaves its mask behind, for the row's next owner to inherit.
            batch.allowed_token_ids_mask_cpu_tensor[batch.num_reqs : before] = False
        return result

    def _sample(self, logits: Tensor, drafts: Any) -> Any:
        batch = self.input_batch
        for row, request_id in enumerate(batch.req_ids):
            request = self.requests[request_id]
            if request.generator is not None:
                ahead = drafts.num_draft_tokens[row] if drafts else 0
                position = len(request.output_token_ids) + ahead
                batch.generators[row] = generator_at(request.sampling_params.seed, position)
        output = super()._sample(logits, drafts)
        batch.generators.clear()  # vLLM would next try to wind back those of unfinished prompts.
        return output

    def propose_draft_token_ids(self, *args: Any) -> list[list[int]]:
        proposals = super().propose_draft_token_ids(*args)
        requests = [self.requests[request_id] for request_id in self.input_batch.req_ids]
        # vLLM does not count drafts towards `min_tokens`, so they would put off the answer's end.
        return [
            drafts if len(request.output_token_ids) >= request.sampling_params.min_tokens else []
            for request, drafts in zip(requests, proposals, strict=True)
        ]

    def _named_and_top_logprobs(
        self, logprobs: Tensor, named: dict[int, list[int]], sampled: Tensor
    ) -> Any:
        """vLLM drops the whole batch's top logprobs if one request has `logprob_token_ids`."""
        width = max(self.input_batch.max_num_logprobs or 0, *map(len, named.values()))
        result = self.sampler.gather_logprobs(logprobs, width, sampled)
        for row, tokens in named.items():
            columns = slice(1, 1 + len(tokens))  # The sampled token comes first.
            result.logprob_token_ids[row, columns] = torch.tensor(tokens)
            result.logprobs[row, columns] = logprobs[row, tokens]
        return result

    def _get_prompt_logprobs_dict(self, hidden: Tensor, scheduled: dict[str, int]) -> Any:
        """Score each prompt in slices, since a long one's logits would not fit in memory."""
        finished = {}
        for request_id in self.num_prompt_logprobs.keys() & scheduled.keys():
            request, tokens = self.requests[request_id], scheduled[request_id]
            computed = request.num_computed_tokens
            for start in range(0, tokens, _SCORED_AT_ONCE):
                request.num_computed_tokens = computed + start
                part = {request_id: min(_SCORED_AT_ONCE, tokens - start)}
                finished.update(super()._get_prompt_logprobs_dict(hidden[start:], part))
            request.num_computed_tokens = computed
        return finished
