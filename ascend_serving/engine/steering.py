"""The private hooks of vLLM's scheduler, under public names."""

from typing import Any

from ascend_serving.engine import seams

_SCHEDULER_ATTRIBUTES = ("need_mamba_block_aligned_split", "waiting", "skipped_waiting")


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
            self._aligns_to_blocks: bool = self.need_mamba_block_aligned_split  # type: ignore[has-type]
            self.need_mamba_block_aligned_split = True
            # Without overlap, these runners expect real tokens where the base puts placeholders.
            self._no_placeholders = not self.scheduler_config.async_scheduling and bool(
                self.num_spec_tokens or self.use_pp
            )
            # Tokens by request id, and what any other request gets: None for all that it asks.
            self.grants: dict[str, int] = {}
            self.default_grant: int | None = None
            self._displaced: set[str] = set()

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

        def was_displaced(self, request: Any) -> bool:
            return request.request_id in self._displaced

        def _build_kv_connector_meta(self, connector: Any, output: Any) -> Any:
            output.preempted_req_ids |= self._displaced
            return super()._build_kv_connector_meta(connector, output)

        def cached_prefix(self, request: Any) -> tuple[Any, int]:
            """Like `get_computed_blocks`, but it leaves the hit-rate statistics alone."""
            manager = self.kv_cache_manager
            if not manager.enable_caching or request.skip_reading_prefix_cache:
                return (), 0
            return manager.coordinator.find_longest_cache_hit(
                request.block_hashes, request.num_tokens - 1
            )

        def _mamba_block_aligned_split(self, request: Any, tokens: int, *cached: int) -> int:
            grant = self.grants.get(request.request_id, self.default_grant)
            if not self._aligns_to_blocks:
                return tokens if grant is None or tokens < grant else grant
            if grant is not None:
                # Less than a block would be rounded down to nothing, for ever.
                tokens = min(tokens, grant and max(grant, self.cache_config.block_size))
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
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            base._update_after_schedule(output)

        def _update_request_with_output(self, request: Any, token_ids: list[int]) -> Any:
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            return base._update_request_with_output(request, token_ids)

    return Steerable
