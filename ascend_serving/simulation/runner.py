"""What a model runner would make of a step, with no model.

The scheduler sees no output lengths: requests set no `max_tokens`, and end when this writes a stop.
"""

from dataclasses import dataclass
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from ascend_serving.engine.compat.emulation import draft_length, runner_output
from ascend_serving.engine.compat.kv import block_hasher
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.simulation.emulation.speculation import Speculation
from ascend_serving.simulation.replica import Replica
from ascend_serving.simulation.stand_ins import DECODE_NODE, PREFILL_NODE
from ascend_serving.traces.clients import Clients
from ascend_serving.traces.run import Record

TOKEN, _STOP, _TOOL_CALL, _FIRST_OWN = 1, 2, 3, 4
_KEYS = ("tenant", "session", "background")


@dataclass(frozen=True, slots=True)
class Step:
    """One rank's."""

    output: Any
    result: ModelRunnerOutput
    work: Work
    prefilling: list[Record]


class Runner:
    def __init__(self, clients: Clients, replica: Replica, seed: int) -> None:
        self.requests: dict[str, Request] = {}  # those that have not ended, of all ranks
        self.speculation = Speculation(replica.speculation)
        self._trace, self._records, self._seed = clients.trace, clients.records, seed
        self._role, self._context = replica.kv_role, replica.config.model_config.max_model_len
        self._hasher, cache = None, replica.config.cache_config
        if cache.enable_prefix_caching:
            init_none_hash(get_hash_fn_by_name(cache.prefix_caching_hash_algo))
            self._hasher = block_hasher(replica.config, cache.block_size)

    def takes(self, record: Record) -> bool:
        if self._role == PREFILL_NODE:
            record.answer_tokens = 1
        return record.prompt_tokens + record.answer_tokens <= self._context

    def request(self, number: int) -> Request:
        record, trace = self._records[number], self._trace
        if self._hasher and trace.prefixes:
            tokens = record.prompt(trace, self._seed)
        else:  # it shares no block, and takes no time to make up
            tokens = [_FIRST_OWN + number] * record.prompt_tokens
        keys: dict[str, Any] = {key: v for key in _KEYS if (v := trace.label(key, record.row))}
        if self._role:
            remote = "do_remote_prefill" if self._role == DECODE_NODE else "do_remote_decode"
            keys["kv_transfer_params"] = {remote: True}
        most = 1 if self._role == PREFILL_NODE else self._context - record.prompt_tokens
        request = self.requests[str(number)] = Request(
            str(number),
            tokens,
            SamplingParams(max_tokens=most, stop_token_ids=[_STOP, _TOOL_CALL], extra_args=keys),
            None,
            arrival_time=record.arrival,
            priority=record.priority or 0,
            block_hasher=self._hasher,
        )
        return request

    def execute(self, output: Any) -> Step:
        work, decodes, context = Work(), 0, 0
        sampled: list[list[int]] = []
        prefilling, drafts = [], output.scheduled_spec_decode_tokens
        for request_id, tokens in output.num_scheduled_tokens.items():
            request, record = self.requests[request_id], self._records[int(request_id)]
            computed = request.num_computed_tokens
            if (tokens == 1 and computed > request.num_prompt_tokens) or request_id in drafts:
                decodes += tokens
                context += computed
            else:
                work = work.with_chunk(computed - tokens, tokens)
                prefilling.append(record)
            if request.is_prefill_chunk:
                sampled.append([])
            elif self.speculation.length:
                accepted = self.speculation.accepted(len(drafts.get(request_id, ())))
                sampled.append([TOKEN] * (1 + accepted))
            else:
                is_last = computed - request.num_prompt_tokens + 1 >= record.answer_tokens
                sampled.append([self.stop_of(record) if is_last else TOKEN])
        work = work._replace(decodes=work.decodes + decodes, context=work.context + context)
        if self.speculation.runs_a_model:
            work = work._replace(drafts=draft_length(output, self.speculation.length))
        result = runner_output(list(output.num_scheduled_tokens), sampled_token_ids=sampled)
        return Step(output, result, work, prefilling)

    def write_stops(self, result: ModelRunnerOutput) -> None:
        """With drafts, an answer's length so far is known only when the step before has ended."""
        for request_id, tokens in zip(result.req_ids, result.sampled_token_ids, strict=True):
            if request := self.requests.get(request_id):
                record = self._records[int(request_id)]
                if (left := record.answer_tokens - request.num_output_tokens) <= len(tokens):
                    tokens[left - 1 :] = [self.stop_of(record)]

    def record_of(self, request: Request) -> Record:
        return self._records[int(request.request_id)]

    def stop_of(self, record: Record) -> int:
        return _TOOL_CALL if self._trace.label("calls_tool", record.row) else _STOP

    def drafts(self, output: Any) -> DraftTokenIds:
        length, ids = draft_length(output, self.speculation.length), [*output.num_scheduled_tokens]
        return DraftTokenIds(ids, [[TOKEN] * length for _ in ids])
