"""The private hooks of vLLM's scheduler, under public names."""

import sys
from typing import Any

from ascend_serving.engine.compat import seams

_SCHEDULER_ATTRIBUTES = (
    "need_mamba_block_aligned_split",
    "waiting",
    "skipped_waiting",
    "encoder_cache_manager",
    "num_lookahead_tokens",
    "use_eagle",
)


def steerable_scheduler() -> Any:
    """vLLM's scheduler with its private hooks under public names.

    A function, because vllm-ascend rebinds the base class while plugins load.
    """
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    class Steerable(AsyncScheduler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            seams.refuse_if_missing(
                [f"Scheduler.{n}" for n in _SCHEDULER_ATTRIBUTES if not hasattr(self, n)]
            )
            self.aligns_to_blocks: bool = self.need_mamba_block_aligned_split  # type: ignore[has-type]
            self.need_mamba_block_aligned_split = True
            # Without overlap, these runners expect real tokens where the base puts placeholders.
            self._no_placeholders = not self.scheduler_config.async_scheduling and bool(
                self.num_spec_tokens or self.use_pp
            )
            # Tokens by request id, and what any other request gets: None for all that it asks.
            self.grants: dict[str, int] = {}
            self.default_grant: int | None = None
            self._displaced: set[str] = set()
            self._connector_answers: dict[tuple[str, int], tuple[int | None, bool]] = {}
            if self.connector is not None:
                self._wrap_connector(self.connector)

        def _wrap_connector(self, connector: Any) -> None:
            """On the connector itself, because vllm-ascend's `schedule()` calls it directly."""
            build, match = connector.build_connector_meta, connector.get_num_new_matched_tokens
            update = connector.update_state_after_alloc

            def build_connector_meta(output: Any) -> Any:
                output.preempted_req_ids |= self._displaced
                return build(output)

            def get_num_new_matched_tokens(request: Any, cached: int) -> Any:
                # The policy asks first. vLLM gets the same answer, so that a step asks only once.
                key = request.request_id, cached
                if key not in self._connector_answers:
                    self._connector_answers[key] = match(request, cached)
                # vllm-ascend would take the hook's 0 tokens for a load as a refusal.
                self.need_mamba_block_aligned_split = not self._connector_answers[key][1]
                return self._connector_answers[key]

            def update_state_after_alloc(*args: Any, **kwargs: Any) -> Any:
                self.need_mamba_block_aligned_split = True
                return update(*args, **kwargs)

            connector.update_state_after_alloc = update_state_after_alloc
            connector.build_connector_meta = build_connector_meta
            connector.get_num_new_matched_tokens = get_num_new_matched_tokens

        def ask_connector(self, request: Any, cached: int) -> tuple[int | None, bool]:
            if self.connector is None:
                return 0, False
            answer = self.connector.get_num_new_matched_tokens(request, cached)
            self.need_mamba_block_aligned_split = True
            return answer

        def on_freed(self, request: Any) -> None:
            raise NotImplementedError

        def on_preempting(self, request: Any) -> None:
            raise NotImplementedError

        def is_ready(self, request: Any) -> bool:
            """Whether a request is past waiting for its grammar, remote KV or more input."""
            blocked = self._is_blocked_waiting_status(request.status)
            return not blocked or self._try_promote_blocked_waiting_request(request)

        def displace(self, request: Any, now: float) -> None:
            """Preempt a request ahead of `schedule()`, whose output will report it."""
            self.running.remove(request)
            self._displaced.add(request.request_id)
            self._preempt_request(request, now)

        def cached_prefix(self, request: Any) -> tuple[Any, int]:
            """Like `get_computed_blocks`, but it leaves the hit-rate statistics alone."""
            manager = self.kv_cache_manager
            if not manager.enable_caching or request.skip_reading_prefix_cache:
                return (), 0
            return manager.coordinator.find_longest_cache_hit(
                request.block_hashes, request.num_tokens - 1
            )

        def prefix_without_state(self, request: Any) -> int:
            """The tokens that a hybrid model's attention layers have cached, state or no state."""
            manager = self.kv_cache_manager
            if not self.aligns_to_blocks or request.skip_reading_prefix_cache:
                return 0
            pool, blocks = manager.block_pool, 0
            attention = [
                index
                for index, group in enumerate(self.kv_cache_config.kv_cache_groups)
                if not hasattr(group.kv_cache_spec, "mamba_cache_mode")
            ]
            for block_hash in request.block_hashes if attention else ():
                if not pool.get_cached_block(block_hash, attention):
                    break
                blocks += 1
            # With a draft model, a lookup drops the last block that it matches.
            size = self.cache_config.block_size
            return (blocks * pool.hash_block_size // size - self.use_eagle) * size

        def encoder_reach(self, request: Any, position: int) -> int:
            """The tokens from `position` to the first input that the encoder has no room for."""
            if self.is_encoder_decoder:  # the inputs are not among the tokens
                return sys.maxsize
            cache = self.encoder_cache_manager
            room, cached = cache.num_freeable_slots, set()
            for feature in request.mm_features:
                place, name = feature.mm_position, feature.identifier
                if place.offset + place.length > position and name not in cached:
                    cached.add(name)
                    # One that is cached and unused stops being freeable when it is taken up.
                    room -= 0 if cache.cached.get(name) else place.get_num_embeds()
                    if room < 0:
                        return max(0, place.offset - position - self.use_eagle)
            return sys.maxsize

        def aligned(self, request: Any, position: int, tokens: int) -> int:
            if not self.aligns_to_blocks:
                return tokens
            cached = position - request.num_computed_tokens
            return super()._mamba_block_aligned_split(request, tokens, cached)

        def _granted(self, request: Any, tokens: int) -> int:
            grant = self.grants.get(request.request_id, self.default_grant)
            return tokens if grant is None or tokens < grant else grant

        def _try_schedule_encoder_inputs(
            self, request: Any, computed: int, tokens: int, *args: Any, **kwargs: Any
        ) -> Any:
            # Inputs beyond the grant would be encoded early, and hold the cache meanwhile.
            tokens = self._granted(request, tokens)
            return super()._try_schedule_encoder_inputs(request, computed, tokens, *args, **kwargs)

        def _mamba_block_aligned_split(self, request: Any, tokens: int, *cached: int) -> int:
            tokens = self._granted(request, tokens)
            if not self.aligns_to_blocks:
                return tokens
            return super()._mamba_block_aligned_split(request, tokens, *cached)

        def _preempt_request(self, request: Any, *args: Any) -> None:
            self.on_preempting(request)
            super()._preempt_request(request, *args)

        def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            self.on_freed(request)
            return super()._free_request(request, *args, **kwargs)

        def _update_after_schedule(self, output: Any) -> None:
            output.preempted_req_ids |= self._displaced
            self._displaced.clear()
            self._connector_answers.clear()
            self.need_mamba_block_aligned_split = True
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            base._update_after_schedule(output)

        def _update_request_with_output(self, request: Any, token_ids: list[int]) -> Any:
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            return base._update_request_with_output(request, token_ids)

    return Steerable
