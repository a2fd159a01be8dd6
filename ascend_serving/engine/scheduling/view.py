"""vLLM's engine as the policy sees it: what it has cached, and which grants it would take."""

from collections.abc import Collection
from typing import Any

from vllm.v1.request import RequestStatus

from ascend_serving.engine.kv.cache import MARK_TOKENS, KvCache
from ascend_serving.scheduler.admission.engine import Remote
from ascend_serving.scheduler.job import Job


class View:
    def __init__(self, scheduler: Any, cache: KvCache) -> None:
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._cache = cache

    def free_blocks(self) -> int:
        return self._pool.get_num_free_blocks()

    def lookup(self, job: Job) -> int:
        request = self._requests[job.id]
        groups, job.cached = self._scheduler.cached_prefix(request)
        job.shared_prefix = self._scheduler.prefix_without_state(request)
        blocks = [block for group in groups for block in group]
        self._cache.wants(job.id, blocks)
        return sum([block.ref_cnt > 0 for block in blocks])

    def leader(self, job: Job, prefilling: Collection[Job]) -> Job | None:
        request, size = self._requests[job.id], self._pool.hash_block_size
        if not self._manager.enable_caching or request.skip_reading_prefix_cache:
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
        if request.status != RequestStatus.RUNNING or job.generated >= request.max_tokens:
            return None  # with its last token in flight, it is about to free all that it holds
        groups = self._manager.get_blocks(job.id).blocks
        return sum([block.ref_cnt == 1 and not block.is_null for g in groups for block in g])

    def ask_connector(self, job: Job) -> Remote:
        tokens, in_background = self._scheduler.ask_connector(self._requests[job.id], job.cached)
        if tokens is None:
            return Remote.ASK_AGAIN
        if in_background:
            return Remote.LOADS
        job.cached += tokens
        return Remote.READY

    def needs_encoder(self, job: Job) -> bool:
        return self._requests[job.id].has_encoder_inputs

    def stuck_encoder_holders(self, blocked: Collection[Job]) -> list[Job] | None:
        cache = self._scheduler.encoder_cache_manager
        holders = {request_id for users in cache.cached.values() for request_id in users}
        if not holders <= {job.id for job in blocked}:
            return None
        for request in (self._requests[request_id] for request_id in holders):
            for index in cache.get_cached_input_ids(request):
                place = request.mm_features[index].mm_position
                if place.offset + place.length <= request.num_computed_tokens:
                    return None  # it is freed when the step in flight ends
        return [job for job in blocked if job.id in holders]

    def accepts(self, job: Job, tokens: int) -> int:
        request, position = self._requests[job.id], job.position
        if position < job.shared_prefix:
            tokens = min(tokens, job.shared_prefix - position)
        if request.has_encoder_inputs:
            tokens = min(tokens, self._scheduler.encoder_reach(request, position))
        return self._scheduler.aligned(request, position, tokens)
