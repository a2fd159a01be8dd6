"""Drive a real scheduler on a virtual clock, the way vLLM's engine core does.

The scheduler sees neither the profile nor the output lengths: requests set no `max_tokens`, and end
when the simulated model writes a stop token.
"""

import math
import random
import time
from collections import deque
from dataclasses import dataclass
from typing import Any
from unittest import mock

from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_serving.bench.emulation.speculation import Speculation
from ascend_serving.bench.replica import Replica
from ascend_serving.bench.run import Outcome, Record, Run, hit_rate
from ascend_serving.bench.stand_ins import DECODE_NODE, PREFILL_NODE
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.compat import commands
from ascend_serving.engine.compat.emulation import draft_length, runner_output
from ascend_serving.engine.compat.kv import block_hasher
from ascend_serving.scheduler.cost.model import Work

_TOKEN, _STOP = 1, 2
_KEYS = ("tenant", "session", "background")
_KV_SAMPLE_EVERY = 0.1
_IDLE_STEP = 0.001  # what the engine core sleeps after a step with nothing in it
STUCK_STEPS = 1000  # of these in a row


@dataclass(frozen=True, slots=True)
class Step:
    output: Any
    result: ModelRunnerOutput
    end: float


class OnVirtualTime:
    now = 0.0

    def clock(self) -> Any:
        return mock.patch.multiple(time, monotonic=lambda: self.now, time=lambda: self.now)


class Simulation(OnVirtualTime):
    """With `static`, a batch is formed only when the one before has wholly finished."""

    def __init__(self, trace: Trace, replica: Replica, seed: int = 0, static: bool = False) -> None:
        self.profile = replica.profile
        self.records = [Record.of(trace, index) for index in range(len(trace))]
        self.requests: dict[str, Request] = {}
        self._trace, self._replica, self._seed, self._static = trace, replica, seed, static
        self._role = replica.kv_role
        # A prefill node writes one token of each answer.
        self._outputs = [1] * len(trace) if self._role == PREFILL_NODE else trace.outputs.tolist()
        self._speculation = Speculation(replica.speculation)
        self._noise = random.Random(seed)
        self._next_arrival = 0
        self._in_flight: deque[Step] = deque()
        self._device_free = 0.0
        self._kv_usage: list[tuple[float, float]] = []
        self._preemptions = self._idle_steps = self._executed_steps = 0
        self._prefill_interval = commands.prefill_interval(replica.config)
        self._hasher = None
        cache = replica.config.cache_config
        if cache.enable_prefix_caching:
            init_none_hash(get_hash_fn_by_name(cache.prefix_caching_hash_algo))
            self._hasher = block_hasher(replica.config, cache.block_size)
        with self.clock():
            self.scheduler = replica.new_scheduler()

    def run(self) -> Run:
        with self.clock():
            while self.advance():
                pass
            cache = self._cache_figures()
        switches = self._replica.switches
        if self._static:
            switches["scheduler"] = "static"
        return Run(
            label=switches["scheduler"],
            source=f"simulated: {self.profile.name} ({self.profile.source})",
            rate=self._trace.rate,
            records=self.records,
            duration=max(self.now, _IDLE_STEP),
            switches=switches,
            kv_usage=self._kv_usage,
            preemptions=self._preemptions,
            cache=cache,
        )

    def _cache_figures(self) -> dict[str, float]:
        figures = {"hit_rate": hit_rate(self.records)} if self._hasher else {}
        if ours := hasattr(self.scheduler, "planner") and self.scheduler.cache.figures():
            figures["retained_tokens"] = ours["retained_tokens"]
            figures["evicted_tokens"] = sum(ours["evicted_tokens"].values())
        return figures

    def advance(self) -> bool:
        """One turn of the engine's loop, under `clock()`. False once everything has ended."""
        self._deliver_arrivals()
        if self._idle_steps >= STUCK_STEPS:
            self._give_up()
        depth = 2 if self._replica.config.scheduler_config.async_scheduling else 1
        if self.scheduler.has_requests():
            self._in_flight.append(self._execute(self._schedule()))
            if len(self._in_flight) < depth:
                return True
        if self._in_flight:
            self._finish(self._in_flight.popleft())
        elif self._next_arrival < len(self.records):
            self.now = max(self.now, self.records[self._next_arrival].arrival)
        else:
            return False
        return True

    def _schedule(self) -> Any:
        if self._prefill_interval == 1:
            return self.scheduler.schedule()
        return self.scheduler.schedule(self._executed_steps % self._prefill_interval != 0)

    def _give_up(self) -> None:
        """vLLM's scheduler spins on a request that has outgrown the KV cache. Its client leaves."""
        self._idle_steps = 0
        if any(r.status == RequestStatus.WAITING_FOR_REMOTE_KVS for r in self.requests.values()):
            return
        request_id = next(iter(self.requests))
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)
        del self.requests[request_id]
        record = self.records[int(request_id)]
        record.outcome, record.error = Outcome.ERROR, "the scheduler hung on it"

    def _deliver_arrivals(self) -> None:
        config = self._replica.config
        room: float = math.inf
        if self._static:
            room = 0 if self.requests else config.scheduler_config.max_num_seqs
        while room and self._next_arrival < len(self.records):
            index, record = self._next_arrival, self.records[self._next_arrival]
            if record.arrival > self.now:
                break
            self._next_arrival += 1
            if self._takes(index):
                room -= 1
                self.scheduler.add_request(self._request(index, record))

    def _takes(self, index: int) -> bool:
        """A request that is too long for the model ends with an error, as the server ends it."""
        record, longest = self.records[index], self._replica.config.model_config.max_model_len
        if too_long := record.prompt_tokens + self._outputs[index] > longest:
            record.outcome, record.error = Outcome.ERROR, "longer than --max-model-len"
        return not too_long

    def _request(self, index: int, record: Record) -> Request:
        unique = self._hasher is not None
        tokens = (
            self._trace.prompt_tokens(index, self._seed) if unique else [0] * record.prompt_tokens
        )
        rest = self._replica.config.model_config.max_model_len - record.prompt_tokens
        keys: dict[str, Any] = {
            name: value for name in _KEYS if (value := self._trace.label(name, index))
        }
        if self._role:
            remote = "do_remote_prefill" if self._role == DECODE_NODE else "do_remote_decode"
            keys["kv_transfer_params"] = {remote: True}
        if self._role == PREFILL_NODE:
            rest = 1
        params = SamplingParams(max_tokens=rest, stop_token_ids=[_STOP], extra_args=keys)
        request = Request(
            str(index),
            tokens,
            params,
            None,
            arrival_time=record.arrival,
            priority=record.priority or 0,
            block_hasher=self._hasher,
        )
        self.requests[request.request_id] = request
        return request

    def _execute(self, output: Any) -> Step:
        work, decodes, context = Work(), 0, 0
        sampled: list[list[int]] = []
        chunks = []
        drafts = output.scheduled_spec_decode_tokens
        for request_id, tokens in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            computed = request.num_computed_tokens
            if (tokens == 1 and computed > request.num_prompt_tokens) or request_id in drafts:
                decodes += tokens
                context += computed
            else:
                work = work.with_chunk(computed - tokens, tokens)
                chunks.append(self.records[int(request_id)].chunks)
            sampled.append([] if request.is_prefill_chunk else self._sample(request, output))
        work = work._replace(decodes=work.decodes + decodes, context=work.context + context)
        if self._speculation.runs_a_model:
            work = work._replace(drafts=draft_length(output, self._speculation.length))

        start = max(self.now, self._device_free)
        seconds = self._step_seconds(work) if work.tokens else _IDLE_STEP
        self._device_free = start + seconds
        self._idle_steps = 0 if work.tokens else self._idle_steps + 1
        self._executed_steps += work.tokens > 0
        for spans in chunks:
            spans.append((start, self._device_free))
        self._preemptions += len(output.preempted_req_ids or ())
        result = runner_output(list(output.num_scheduled_tokens), sampled_token_ids=sampled)
        if self._role == DECODE_NODE:
            result.kv_connector_output = self._load_remote_kv(output, start)
        return Step(output, result, self._device_free)

    def _load_remote_kv(self, output: Any, start: float) -> KVConnectorOutput:
        """One connector plays the worker's part too: loads begin and are polled with each step."""
        connector, now = self.scheduler.connector, self.now
        connector.bind_connector_metadata(output.kv_connector_metadata)
        self.now = start
        connector.start_load_kv(None)
        self.now = self._device_free
        _, loaded = connector.get_finished(set())
        self.now = now
        return KVConnectorOutput(finished_recving=loaded)

    def _step_seconds(self, work: Work) -> float:
        return self.profile.draw(work, self._noise)

    def _sample(self, request: Request, output: Any) -> list[int]:
        if self._speculation.length:
            drafts = len(output.scheduled_spec_decode_tokens.get(request.request_id, ()))
            return [_TOKEN] * (1 + self._speculation.accepted(drafts))
        written = request.num_computed_tokens - request.num_prompt_tokens + 1
        return [_STOP if written >= self._outputs[int(request.request_id)] else _TOKEN]

    def _write_stops(self, result: ModelRunnerOutput) -> None:
        """With drafts, an answer's length so far is known only when the step before has ended."""
        for request_id, tokens in zip(result.req_ids, result.sampled_token_ids, strict=True):
            if request := self.requests.get(request_id):
                left = self._outputs[int(request_id)] - request.num_output_tokens
                if left <= len(tokens):
                    tokens[left - 1 :] = [_STOP]

    def _finish(self, step: Step) -> None:
        self.now = max(self.now, step.end)
        if not self._kv_usage or self.now - self._kv_usage[-1][0] >= _KV_SAMPLE_EVERY:
            self._kv_usage.append((self.now, self.scheduler.kv_cache_manager.usage))
        if self._speculation.length:
            self._write_stops(step.result)
        self._receive(self.scheduler.update_from_output(step.output, step.result))
        if self._speculation.length and not self.scheduler.scheduler_config.async_scheduling:
            drafts = [_TOKEN] * draft_length(step.output, self._speculation.length)
            ids = list(step.output.num_scheduled_tokens)
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, [[*drafts] for _ in ids]))

    def _receive(self, outputs: dict[int, Any]) -> None:
        for batch in outputs.values():
            for output in batch.outputs:
                record = self.records[int(output.request_id)]
                if output.prefill_stats and not record.token_times:
                    record.cached_tokens = output.prefill_stats.num_cached_tokens
                record.token_times += [self.now] * len(output.new_token_ids)
                record.output_tokens += len(output.new_token_ids)
                if output.finish_reason is not None:
                    del self.requests[output.request_id]
                    record.outcome = Outcome.COMPLETED
                    if output.finish_reason == FinishReason.ERROR:
                        record.outcome, record.error = Outcome.REJECTED, str(output.stop_reason)
