"""vLLM's engine features around a real scheduler, ours or stock, with no model behind them."""

import copy
import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

from vllm.config import KVTransferConfig, LoRAConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from ascend_serving.engine.compat.scheduler import ALIGNMENT, LOAD_LIMIT
from ascend_serving.simulation.replica import Replica
from ascend_serving.simulation.stand_ins import AskedSpeculation
from ascend_serving.traces.run import Outcome
from tests.support.harness import Watched
from tests.support.kv_layers import mamba_layer, window_layer


@dataclass(frozen=True)
class Features:
    """What the engine has."""

    layers: str = "full"  # or "mamba" or "window", beside full attention
    block: int = 128
    blocks: int | None = None
    budget: int | None = None
    drafts: int = 0
    encoder_cache: int = 0
    max_loras: int = 0
    kv_role: str | None = None
    offloads: bool = False  # the connector keeps a preempted request's KV, if it is offered
    # Where vLLM has them: the most loads in flight and in a step, and what chunks are multiples of.
    load_limits: tuple = (None, None)
    alignment: int = 1


@dataclass(frozen=True)
class Extras:
    """What one request brings."""

    images: tuple = ()  # each an offset, a length and a name
    lora: int = 0
    remote_tokens: int = 0
    load_seconds: float | None = None  # None loads them within the step
    from_prefill_node: bool = False
    ask_again_seconds: float = 0
    lookup_seconds: float = 0  # from when the connector is first asked
    turns: tuple = ()  # of a streamed input, after the first: each a pause and its new tokens
    idles_for: float | None = None  # after its last turn; None if its input is not streamed
    grammar_seconds: float | None = None
    abort_after: float | None = None
    limited: bool = False  # it ends by max_tokens
    keys: dict = field(default_factory=dict)


def equipped(replica, features):
    """A copy, since resolving a launch line costs more than a short run."""
    config = copy.copy(replica.config)
    cache = config.cache_config = copy.copy(config.cache_config)
    scheduler = config.scheduler_config = copy.copy(config.scheduler_config)
    cache.num_gpu_blocks = features.blocks or replica.profile.kv_tokens // features.block
    cache.block_size = features.block
    scheduler.max_num_batched_tokens = features.budget or scheduler.max_num_batched_tokens
    if LOAD_LIMIT.exists:
        scheduler.max_num_inflight_kv_loads, scheduler.max_async_kv_loads_per_step = (
            features.load_limits
        )
    layers = ()
    if features.layers == "window":
        layers = (window_layer(features.block, 2 * features.block),)
    elif features.layers == "mamba":
        block = features.block if cache.enable_prefix_caching else config.model_config.max_model_len
        layers = (mamba_layer(cache, block, features.drafts),)
    if features.drafts:
        config.speculative_config = mtp(features.drafts)
        config.num_hash_lookahead_tokens = 1
    if features.max_loras:
        config.lora_config = LoRAConfig(max_loras=features.max_loras)
    if features.kv_role:
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="Connector", kv_connector_module_path=__name__, kv_role=features.kv_role
        )
    asked = AskedSpeculation("ngram", features.drafts, None, None) if features.drafts else None
    return Replica(config, replica.profile, layers, asked)


def mtp(drafts):
    """MTP as it presents itself to the scheduler of any version."""
    return SimpleNamespace(
        method="mtp",
        prefill_skip_draft_verification=False,
        parallel_drafting=False,
        num_speculative_tokens=drafts,
        num_speculative_tokens_per_batch_size=None,
        max_num_new_slots_for_drafting=0,
        speculator_config=SimpleNamespace(
            num_scheduled_spec_tokens=drafts,
            num_lookahead_tokens=drafts,
            num_prefill_lookahead_tokens=1,
        ),
        **dict.fromkeys(("use_eagle", "use_eagle_block_drop"), lambda: True),
        **dict.fromkeys(("uses_draft_model", "use_dflash", "use_multi_module_mtp"), lambda: False),
    )


def give_encoder(scheduler, tokens):
    scheduler.encoder_cache_manager = EncoderCacheManager(tokens)
    scheduler.max_num_encoder_input_tokens = tokens


def with_policy(replica, **changes):
    """Change our settings in place, on a replica from `equipped`."""
    launch = replica.config.scheduler_config.ascend_serving
    changed = replace(launch, policy=replace(launch.policy, **changes))
    replica.config.scheduler_config.ascend_serving = changed
    return replica


class Connector(KVConnectorBase_V1, SupportsHMA):
    """The scheduler's side of a connector, which answers as each request's `Extras` say."""

    run = None

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.loads, self.handed_over, self.preempted = {}, set(), set()
        self.lookups, self.first_asked, self.fetched_at, self.offloaded = Counter(), {}, {}, {}

    def knows_at(self, request):
        extras = self.run.extras_of(request)
        looked_up = self.first_asked.get(request.request_id, -math.inf) + extras.lookup_seconds
        return max(request.arrival_time + extras.ask_again_seconds, looked_up)

    def get_num_new_matched_tokens(self, request, cached):
        extras, request_id = self.run.extras_of(request), request.request_id
        self.lookups[request_id] += 1
        self.first_asked.setdefault(request_id, self.run.now)
        if self.run.now < self.knows_at(request):
            return None, False
        kept = 0 if request_id in self.fetched_at else extras.remote_tokens
        tokens = max(0, min(self.offloaded.get(request_id, kept), request.num_tokens - 1) - cached)
        return tokens, tokens > 0 and extras.load_seconds is not None

    def update_state_after_alloc(self, request, blocks, tokens):
        self.fetched_at.setdefault(request.request_id, self.run.now)
        self.offloaded.pop(request.request_id, None)
        if tokens and (seconds := self.run.extras_of(request).load_seconds) is not None:
            self.loads[request.request_id] = self.run.now + seconds

    def update_state_before_preempt(self, request, block_ids, computed):
        if self.run.features.offloads:
            self.offloaded[request.request_id] = computed
        return self.run.features.offloads

    def build_connector_meta(self, output):
        self.preempted |= output.preempted_req_ids
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        if any(block_ids):
            self.handed_over.add(request.request_id)
        return False, None

    def _on_the_worker(self, *args, **kwargs):
        raise NotImplementedError

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _on_the_worker


class Grammar:
    """It is compiled at a set time, and then accepts anything."""

    def __init__(self, run, ready_at):
        self._run, self._ready_at = run, ready_at

    @property
    def grammar(self):
        return self if self._run.now >= self._ready_at else None

    def accept_tokens(self, request_id, tokens):
        return True

    def is_terminated(self):
        return False

    def validate_tokens(self, tokens):
        return tokens

    reasoning_ended = reasoner = reasoning_parser_kwargs = None


def _aligned(alignment):
    """vLLM takes this from a kind of layer that only a real model builds."""
    build = Scheduler.__init__

    def __init__(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.prefill_chunk_alignment = alignment

    if alignment > 1 and ALIGNMENT.exists:
        return mock.patch.object(Scheduler, "__init__", __init__)
    return nullcontext()


class Featured(Watched):
    def __init__(self, workload, replica, features, extras=None, seed=0, **kwargs):
        with _aligned(features.alignment):
            super().__init__(workload, replica, seed, **kwargs)
        self.features, self.extras = features, extras or {}
        self.aborted, self.sent_back, self.ended_at = set(), set(), {}
        self.turn_waits = {}  # by request, how long each later turn waited for its first token
        self._events, self._turn_sent, self._on_drained = [], {}, None
        if features.encoder_cache:
            give_encoder(self.scheduler, features.encoder_cache)
        if features.kv_role:
            self.scheduler.connector.run = self

    def extras_of(self, request):
        return self.extras.get(int(request.request_id), Extras())

    def _request(self, index):
        request = super()._request(index)
        extras = self.extras_of(request)
        request.sampling_params.extra_args |= extras.keys
        request.mm_features = [
            MultiModalFeatureSpec(
                data=MultiModalKwargsItem.dummy(),
                modality="image",
                identifier=name,
                mm_position=PlaceholderRange(offset=offset, length=length),
            )
            for offset, length, name in extras.images
        ]
        if extras.lora:
            request.lora_request = LoRARequest(str(extras.lora), extras.lora, "path")
        if extras.from_prefill_node:
            request.kv_transfer_params = {"do_remote_prefill": True}
        request.resumable = extras.idles_for is not None
        if extras.limited or request.resumable:
            request.max_tokens = self.records[index].answer_tokens
        if extras.grammar_seconds is not None:
            request.structured_output_request = Grammar(self, self.now + extras.grammar_seconds)
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        return request

    def at(self, when, action):
        self._events = sorted([*self._events, (when, action)], key=lambda event: event[0])

    def pause(self, seconds):
        """As `/pause?mode=keep` does."""
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        self.at(self.now + seconds, self.resume)

    def drain(self):
        """As `/pause?mode=wait` does, which then clears the cache."""

        def drained():
            assert self.scheduler.reset_prefix_cache(reset_running_requests=True)
            self.resume()

        self.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        self._on_drained = drained

    def resume(self):
        self._on_drained = None
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def advance(self):
        while self._events and self._events[0][0] <= self.now:
            self._events.pop(0)[1]()
        for request in list(self.requests.values()):
            after = self.extras_of(request).abort_after
            if after is not None and self.now > request.arrival_time + after:
                self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
                self.aborted.add(int(request.request_id))
                del self.requests[request.request_id]
        while self.clients.due <= self.now:
            self._send()
        if not (self.group.in_flight or self.group.has_work):
            if self._on_drained:
                self._on_drained()
                return True
            due = [when for when, _ in self._events[:1]]
            if hasattr(self.scheduler, "planner"):
                refusals, next_refusal = self.scheduler.refuse_at_rest()
                self._receive(refusals)
                due.append(next_refusal)
            if (when := min(due, default=math.inf)) < self.clients.due:
                self.now = max(self.now, when)
                return True
        return super().advance()

    def _give_up(self, scheduler):
        """Waiting for a connector or a grammar is no hang."""
        if not self.waits_for_input():
            super()._give_up(scheduler)

    def waits_for_input(self):
        connector = self.scheduler.connector
        asks_again = connector and any(
            self.now < connector.knows_at(request) + 0.1 for request in self.requests.values()
        )
        blocked = (RequestStatus.WAITING, RequestStatus.PREEMPTED, RequestStatus.RUNNING)
        return asks_again or any(r.status not in blocked for r in self.scheduler.requests.values())

    def _finish(self, scheduler, step):
        if connector := self.scheduler.connector:
            loaded = {i for i, end in connector.loads.items() if end <= self.now}
            connector.loads = {i: end for i, end in connector.loads.items() if i not in loaded}
            step.result.kv_connector_output = KVConnectorOutput(finished_recving=loaded)
        super()._finish(scheduler, step)

    def _receive(self, outputs):
        before = list(self.requests.values())
        super()._receive(outputs)
        for request in before:
            index = int(request.request_id)
            sent, written = self._turn_sent.get(index, (0, math.inf))
            if self.records[index].output_tokens > written:
                self.turn_waits.setdefault(index, []).append(self.now - sent)
                del self._turn_sent[index]
            if request.request_id in self.requests:
                continue
            self.ended_at[index] = self.now
            if request.resumable and not request.is_finished():
                self._turn_ended(request, index)
            elif request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.RUNNING):
                self.sent_back.add(index)  # it got its last output, though it had not ended

    def _turn_ended(self, request, index):
        record, extras = self.records[index], self.extras_of(request)
        self.requests[request.request_id], record.outcome = request, None
        turns = extras.turns[len(self.turn_waits.get(index, ())) :]
        history = request.num_tokens - 1  # vLLM drops each turn's last token

        def send():
            if request.is_finished():
                return
            if not turns:
                self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
                del self.requests[request.request_id]
                record.outcome = Outcome.COMPLETED
                return
            tokens, params = [index] * turns[0][1], request.sampling_params
            turn = Request(request.request_id, tokens, params, None, arrival_time=self.now)
            turn.resumable, turn.max_tokens = True, request.max_tokens
            self.scheduler.add_request(turn)
            self._turn_sent[index] = self.now, record.output_tokens
            assert request.num_tokens == history + len(tokens), "the session lost its history"

        self.at(self.now + (turns[0][0] if turns else extras.idles_for), send)


def run_with(features, workload, replica, extras=None):
    run = Featured(workload, equipped(replica, features), features, extras)
    run.result = run.run()
    return run
