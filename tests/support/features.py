"""vLLM's engine features around a real scheduler, ours or stock, with no model behind them."""

import copy
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from vllm.config import KVTransferConfig, LoRAConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

from ascend_serving.bench.replica import Replica
from ascend_serving.bench.stand_ins import AskedSpeculation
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


@dataclass(frozen=True)
class Extras:
    """What one request brings."""

    images: tuple = ()  # each an offset, a length and a name
    lora: int = 0
    remote_tokens: int = 0
    load_seconds: float | None = None  # None loads them within the step
    ask_again_seconds: float = 0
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
        parallel_drafting=False,
        prefill_skip_draft_verification=False,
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

    def get_num_new_matched_tokens(self, request, cached):
        extras = self.run.extras_of(request)
        if self.run.now < request.arrival_time + extras.ask_again_seconds:
            return None, False
        tokens = 0 if request.num_preemptions else max(0, extras.remote_tokens - cached)
        return tokens, tokens > 0 and extras.load_seconds is not None

    def update_state_after_alloc(self, request, blocks, tokens):
        if tokens and (seconds := self.run.extras_of(request).load_seconds) is not None:
            self.loads[request.request_id] = self.run.now + seconds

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


class Featured(Watched):
    def __init__(self, workload, replica, features, extras=None, seed=0):
        super().__init__(workload, replica, seed)
        self.features, self.extras = features, extras or {}
        self.aborted = set()
        if features.encoder_cache:
            give_encoder(self.scheduler, features.encoder_cache)
        if features.kv_role:
            self.scheduler.connector.run = self

    def extras_of(self, request):
        return self.extras.get(int(request.request_id), Extras())

    def _request(self, index, record):
        request = super()._request(index, record)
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
        if extras.limited:
            request.max_tokens = self._outputs[index]
        if extras.grammar_seconds is not None:
            request.structured_output_request = Grammar(self, self.now + extras.grammar_seconds)
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        return request

    def advance(self):
        for request in list(self.requests.values()):
            after = self.extras_of(request).abort_after
            if after is not None and self.now > request.arrival_time + after:
                self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
                self.aborted.add(int(request.request_id))
                del self.requests[request.request_id]
        return super().advance()

    def _give_up(self):
        """Waiting for a connector or a grammar is no hang."""
        self._idle_steps = 0
        if not self.waits_for_input():
            super()._give_up()

    def waits_for_input(self):
        asks_again = any(
            self.now < request.arrival_time + self.extras_of(request).ask_again_seconds + 0.1
            for request in self.requests.values()
        )
        blocked = (RequestStatus.WAITING, RequestStatus.PREEMPTED, RequestStatus.RUNNING)
        return asks_again or any(r.status not in blocked for r in self.scheduler.requests.values())

    def _finish(self, step):
        if connector := self.scheduler.connector:
            loaded = {i for i, end in connector.loads.items() if end <= max(self.now, step.end)}
            connector.loads = {i: end for i, end in connector.loads.items() if i not in loaded}
            step.result.kv_connector_output = KVConnectorOutput(finished_recving=loaded)
        super()._finish(step)


def run_with(features, workload, replica, extras=None):
    run = Featured(workload, equipped(replica, features), features, extras)
    run.result = run.run()
    return run
