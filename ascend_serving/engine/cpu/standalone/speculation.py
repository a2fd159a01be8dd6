"""N-gram speculation, which the standalone runner lacks.

Each position is sampled as if it had no draft, and the samples are kept up to the first mismatch.
That accepts as many n-gram drafts as rejection sampling, and it leaves the text unchanged.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from vllm.v1.outputs import DraftTokenIds

from ascend_serving.engine.compat import cpu
from ascend_serving.engine.cpu.ngram import propose

StandaloneRunner: Any = cpu.STANDALONE_RUNNER.get()


class SpeculatingRunner(StandaloneRunner):
    """Without a speculative config it is given no drafts, and acts as its base does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._draft_length = 0
        self._decoding: list[str] = []

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.structured_outputs_worker is not None:
            self.structured_outputs_worker.mask_stride += self.vllm_config.num_speculative_tokens

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._draft_length, self._decoding = scheduler_output.num_spec_tokens_to_schedule, []
        return super().execute_model(_without_padding(scheduler_output), *args, **kwargs)

    def prepare_inputs(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        batch = super().prepare_inputs(scheduler_output, *args, **kwargs)
        drafts = scheduler_output.scheduled_spec_decode_tokens
        return _with_drafts(batch, drafts) if drafts else batch

    def sample(self, hidden_states: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
        output, _, _ = super().sample(hidden_states, batch, *args, **kwargs)
        if len(batch.logits_indices) > batch.num_reqs:
            output = _verified(output, batch)
        kept = zip(batch.req_ids, output.num_sampled.tolist(), strict=True)
        self._decoding = [request_id for request_id, count in kept if count]
        return output, output.num_sampled, output.num_rejected

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds(self._decoding, [self._drafts_of(each) for each in self._decoding])

    def _drafts_of(self, request_id: str) -> list[int]:
        config, states = self.vllm_config.speculative_config, self.req_states
        row = states.req_id_to_index[request_id]
        tokens = states.all_token_ids.numpy()[row, : int(states.total_len[row])]
        count = min(self._draft_length, config.num_speculative_tokens)
        return propose(tokens, config.prompt_lookup_min, config.prompt_lookup_max, count)


def _without_padding(step: Any) -> Any:
    """vLLM pads some drafts to fit a card's graphs. It takes those that we skip as rejected."""
    if not step.scheduled_spec_decode_tokens:
        return step
    step = copy.copy(step)
    padded, step.scheduled_spec_decode_tokens = step.scheduled_spec_decode_tokens, {}
    step.num_scheduled_tokens = dict(step.num_scheduled_tokens)
    for request_id, drafts in padded.items():
        real = step.scheduled_spec_decode_tokens[request_id] = [t for t in drafts if t >= 0]
        step.num_scheduled_tokens[request_id] -= len(drafts) - len(real)
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    return step


def _with_drafts(batch: Any, drafts: dict[str, list[int]]) -> Any:
    """Write each request's drafts after its last token, and ask for the logits of them all."""
    ends = batch.query_start_loc_np[1:]
    counts = np.ones(batch.num_reqs, dtype=np.int64)
    for place, request_id in enumerate(batch.req_ids):
        tokens = drafts.get(request_id, [])
        batch.input_ids.numpy()[ends[place] - len(tokens) : ends[place]] = tokens
        counts[place] += len(tokens)
    starts = np.concatenate(([0], counts.cumsum())).astype(np.int32)
    offsets = np.arange(starts[-1]) - starts[:-1].repeat(counts)
    return replace(
        batch,
        expanded_idx_mapping=torch.from_numpy(batch.idx_mapping_np.repeat(counts)),
        expanded_local_pos=torch.from_numpy(offsets).int(),
        logits_indices=torch.from_numpy((ends - counts).repeat(counts) + offsets),
        cu_num_logits=torch.from_numpy(starts),
        cu_num_logits_np=starts,
    )


def _verified(output: Any, batch: Any) -> Any:
    """Turn one sample for each position into the run of tokens that each request keeps."""
    counts = batch.cu_num_logits.diff().tolist()
    samples = output.sampled_token_ids.flatten().split(counts)
    inputs = batch.input_ids[batch.logits_indices].split(counts)
    agreed = [(new[:-1] == old[1:]).cumprod(0) for new, old in zip(samples, inputs, strict=True)]
    accepted = torch.stack([run.sum() for run in agreed]).int()
    nans = output.num_nans
    return replace(
        output,
        sampled_token_ids=pad_sequence(list(samples), batch_first=True),
        num_sampled=output.num_sampled + accepted,
        num_rejected=output.num_rejected - accepted,
        num_nans=nans if nans is None else torch.stack([n.sum() for n in nans.split(counts)]),
    )
