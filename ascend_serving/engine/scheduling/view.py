"""vLLM's engine as the policy sees it: what it has cached, and which grants it would take."""

import sys
from collections.abc import Collection
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from ascend_serving.engine.compat import kv
from ascend_serving.engine.compat.scheduler import IN_FLIGHT
from ascend_serving.engine.kv.cache import MARK_TOKENS, KvCache
from ascend_serving.scheduler.admission.engine import Fetch
from ascend_serving.scheduler.job import Job


class View:
    def __init__(self, scheduler: Any, cache: KvCache) -> None:
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._cache = cache
        self.hits_at_stake = cache.hits_at_stake
        self.hit_rate_when_fresh = cache.hit_rate_when_fresh
        self._watermark = kv.watermark_blocks(self._manager)

    def free_blocks(self) -> int:
        return self._pool.get_num_free_blocks() - self._watermark * bool(self._scheduler.running)

    def draft_tokens(self) -> int:
        return sum([len(request.spec_token_ids) for request in self._scheduler.running])

    def lookup(self, job: Job, keep: bool = True) -> int:
        request = self._requests[job.id]
        spare = self._scheduler.chunk_alignment > 1  # an aligned prompt never ends on one token
        blocks, job.cached, job.shared_prefix = kv.find_hit(self._scheduler, request, spare)
        self._cache.wants(job.id, blocks if keep else [])
        return sum([block.ref_cnt > 0 for block in blocks])

    def leader(self, job: Job, prefilling: Collection[Job]) -> Job | None:
        request, size = self._requests[job.id], self._pool.hash_block_size
        if not kv.reads_cache(self._manager, request):
            return None
        index = (job.cached + MARK_TOKENS - 1) // size
        if needed := request.block_hashes[index : index + 1]:
            for other in prefilling:
                ahead = self._requests[other.id].block_hashes[index : index + 1]
                if ahead == needed and other.position < (index + 1) * size:
                    return other
        return None

    def freed_by(self, job: Job) -> int | None:
        request = self._requests[job.id]
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return None
        if request.status == RequestStatus.RUNNING and job.generated >= request.max_tokens:
            return None  # with its last token in flight, it is about to free all that it holds
        groups = self._manager.get_blocks(job.id).blocks
        return sum([block.ref_cnt == 1 and not block.is_null for g in groups for block in g])

    def is_paused(self) -> bool:
        return self._scheduler.pause_state != PauseState.UNPAUSED

    def ask_connector(self, job: Job) -> Fetch | None:
        answer = self._scheduler.ask_connector(self._requests[job.id], job.cached, job.recomputes)
        return answer and Fetch(*answer)

    def connector_works_ahead(self) -> bool:
        return self._scheduler.connector_works_ahead

    def takes_load(self, in_hand: int, in_step: int) -> bool:
        return self._scheduler.takes_load(in_hand, in_step)

    def needs_encoder(self, job: Job) -> bool:
        return self._requests[job.id].has_encoder_inputs

    def stuck_encoder_holders(self, blocked: Collection[Job]) -> list[Job] | None:
        cache = self._scheduler.encoder_cache_manager
        holders = {request_id for users in cache.cached.values() for request_id in users}
        if not holders <= {job.id for job in blocked}:
            return None
        # With a drafter, vLLM 0.30 keeps an input past its end, so only a step can free it.
        stepping = (self._requests[request_id] for request_id in holders)
        for request in (request for request in stepping if IN_FLIGHT.read(request, True)):
            for index in cache.get_cached_input_ids(request):
                place = request.mm_features[index].mm_position
                if place.offset + place.length <= request.num_computed_tokens:
                    return None  # it is freed when the step in flight ends
        return [job for job in blocked if job.id in holders]

    def accepts(self, job: Job, tokens: int) -> int:
        request, position = self._requests[job.id], job.position
        if position < job.shared_prefix:
            tokens = min(tokens, job.shared_prefix - position)
        limit = self._first_unencodable(request, position)
        return self._scheduler.chunk(request, position, tokens, limit)

    def _first_unencodable(self, request: Any, position: int) -> int:
        """Where the first input from `position` on starts that the encoder has no room for."""
        # An encoder-decoder's inputs are not among the tokens.
        if not request.has_encoder_inputs or self._scheduler.is_encoder_decoder:
            return sys.maxsize
        cache = self._scheduler.encoder_cache_manager
        room, cached = cache.num_freeable_slots, set()
        for feature in request.mm_features:
            place, name = feature.mm_position, feature.identifier
            if place.offset + place.length > position and name not in cached:
                cached.add(name)
                # One that is cached and unused stops being freeable when it is taken up.
                room -= 0 if cache.cached.get(name) else place.get_num_embeds()
                if room < 0:
                    return place.offset
        return sys.maxsize
