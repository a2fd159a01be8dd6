"""The private hooks of vLLM's scheduler, under public names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_BASE = "vllm.v1.core.sched.scheduler:Scheduler"

# The methods that we override.
SCHEDULE = Symbol(f"{_BASE}.schedule(self, ...)")
SPLIT = Symbol(f"{_BASE}._mamba_block_aligned_split(self, request, num_new_tokens, ...)")
ENCODER_INPUTS = Symbol(
    f"{_BASE}._try_schedule_encoder_inputs(self, request, num_computed_tokens, num_new_tokens, ...)"
)
ENQUEUE = Symbol(f"{_BASE}._enqueue_waiting_request(self, request)")
PREEMPT = Symbol(
    f"{_BASE}._preempt_request(self, request, timestamp, drop_stale_output=)",
    f"{_BASE}._preempt_request(self, request, timestamp)",
)
FREE = Symbol(f"{_BASE}._free_request(self, request, ...)")
AFTER_SCHEDULE = Symbol(f"{_BASE}._update_after_schedule(self, scheduler_output, ...)")
WITH_OUTPUT = Symbol(f"{_BASE}._update_request_with_output(self, request, ...)")

# The methods that we call, and the attributes that we use.
IS_BLOCKED = Symbol(f"{_BASE}._is_blocked_waiting_status(status)")
UNBLOCK = Symbol(
    f"{_BASE}._handle_blocked_waiting_request(self, request)",
    f"{_BASE}._try_promote_blocked_waiting_request(self, request)",
)
SPARE_LOOKAHEAD = Symbol(
    f"{_BASE}._reserve_prefill_lookahead(self, request, num_computed_tokens, num_new_tokens)",
    optional=True,
)
CAN_FREE = Symbol(f"{_BASE}._request_blocks_can_be_freed(self, request)", optional=True)
SPLITS = Symbol(f"{_BASE}.need_mamba_block_aligned_split")
WAITING = Symbol(f"{_BASE}.waiting")
BLOCKED = Symbol(f"{_BASE}.kv_holding_waiting", f"{_BASE}.skipped_waiting")
LOADS = Symbol(f"{_BASE}.async_kv_waiting", optional=True)
DEFERRED = Symbol(f"{_BASE}.deferred_waiting", optional=True)
SEATS = Symbol(f"{_BASE}.max_num_active_reqs", f"{_BASE}.max_num_running_reqs")
ENCODER_CACHE = Symbol(f"{_BASE}.encoder_cache_manager")
LOOKAHEAD = Symbol(f"{_BASE}.num_lookahead_tokens")
PREFILL_LOOKAHEAD = Symbol(f"{_BASE}.num_prefill_lookahead", f"{_BASE}.use_eagle")
TALLY = Symbol(f"{_BASE}.queued_workload_tally", optional=True)
# vLLM shows in no name where it ends a chunk before an image that it cannot encode. With the first
# of these it may end one inside a block, and with the second right at the image, drafter or not.
ENDS_IN_BLOCK = SPARE_LOOKAHEAD
ENDS_AT_INPUT = Symbol(f"{_BASE}._reject_on_encoder_cache_embed_mismatch", optional=True)
IN_FLIGHT = Symbol("vllm.v1.request:Request.num_in_flight_tokens", optional=True)
CADENCE = Symbol(f"{_BASE}.prefill_capacity_bound", optional=True)


def hooked_scheduler() -> Any:
    """A function, because vllm-ascend rebinds the base class while plugins load."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.request_queue import FCFSRequestQueue

    class HookedScheduler(AsyncScheduler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.aligns_to_blocks: bool = self.need_mamba_block_aligned_split  # type: ignore[has-type]
            self.need_mamba_block_aligned_split = True
            self.seats: int = getattr(self, SEATS.name)
            # The tokens past a chunk's end that a draft model reads.
            self.prefill_lookahead = int(getattr(self, PREFILL_LOOKAHEAD.name))
            # The requests that wait for a grammar, remote KV or more input.
            self.blocked: Any = getattr(self, BLOCKED.name)
            self._deferred: set[Any] = self.deferred_waiting if DEFERRED.exists else set()
            self.tally = self.queued_workload_tally if TALLY.exists else None
            # Without overlap, these runners expect real tokens where the base puts placeholders.
            self._no_placeholders = not self.scheduler_config.async_scheduling and bool(
                self.num_spec_tokens or self.use_pp
            )
            # Tokens by request id, and what any other request gets: None for all that it asks.
            self.grants: dict[str, int] = {}
            self.default_grant: int | None = None
            self._displaced: set[str] = set()
            self._last_displaced: list[Any] = []
            self._connector_answers: dict[tuple[str, int], tuple[int | None, bool]] = {}
            if self.connector is not None:
                self._wrap_connector(self.connector)

        def _wrap_connector(self, connector: Any) -> None:
            """On the connector itself, because vllm-ascend's `schedule()` calls it directly."""
            build, match = connector.build_connector_meta, connector.get_num_new_matched_tokens
            update = connector.update_state_after_alloc

            def build_connector_meta(output: Any, *args: Any, **kwargs: Any) -> Any:
                output.preempted_req_ids |= self._displaced
                return build(output, *args, **kwargs)

            def get_num_new_matched_tokens(request: Any, cached: int, **kwargs: Any) -> Any:
                # The policy asks first. vLLM gets the same answer, so that a step asks only once.
                key = request.request_id, cached
                if key not in self._connector_answers:
                    self._connector_answers[key] = match(request, cached, **kwargs)
                # vllm-ascend would take the hook's 0 tokens for a load as a refusal.
                loads = self._connector_answers[key][1]
                self.need_mamba_block_aligned_split = self.aligns_to_blocks or not loads
                return self._connector_answers[key]

            def update_state_after_alloc(*args: Any, **kwargs: Any) -> Any:
                self.need_mamba_block_aligned_split = True
                return update(*args, **kwargs)

            connector.update_state_after_alloc = update_state_after_alloc
            connector.build_connector_meta = build_connector_meta
            connector.get_num_new_matched_tokens = get_num_new_matched_tokens

        def ask_connector(self, request: Any, cached: int) -> tuple[int | None, bool]:
            """The tokens that it has beyond `cached`, and whether they load in the background."""
            if self.connector is None:
                return 0, False
            tail = cached % self.block_size  # a connector is asked from the last whole block
            tokens, in_background = self.connector.get_num_new_matched_tokens(
                request, cached - tail
            )
            self.need_mamba_block_aligned_split = True
            if tokens is None:
                return None, False
            return max(0, tokens - tail), in_background and tokens > tail

        def on_freed(self, request: Any) -> None:
            raise NotImplementedError

        def on_preempting(self, request: Any) -> None:
            raise NotImplementedError

        def take_unblocked(self) -> list[Any]:
            ready = [
                request
                for request in self.blocked
                if not self._is_blocked_waiting_status(request.status)
                or getattr(self, UNBLOCK.name)(request)
            ]
            if ready:
                self.blocked.remove_requests(ready)
                self._deferred.difference_update(ready)
            return ready

        @contextmanager
        def offering(self, loads: list[Any], prompts: list[Any]) -> Iterator[list[Any]]:
            """vLLM sees only these as waiting. The list gets what it has left, or preempted."""
            queues = {"waiting": [*loads, *prompts], BLOCKED.name: []}
            if LOADS.exists:  # from there, a limit on loads holds up nobody else
                queues |= {"waiting": prompts, LOADS.name: loads}
            own = {name: getattr(self, name) for name in queues}
            for name, requests in queues.items():
                setattr(self, name, FCFSRequestQueue(requests))
            left: list[Any] = []
            try:
                yield left
            finally:
                for name, queue in own.items():
                    left += getattr(self, name)
                    setattr(self, name, queue)

        def defers_prefill(self, throttle_prefills: bool = False, *_: Any, **__: Any) -> bool:
            """Whether `schedule()`, given these, keeps this step for decodes alone."""
            return (
                throttle_prefills
                and not self.prefill_capacity_bound
                and any(not request.is_prefill_chunk for request in self.running)
            )

        def lift_cadence(self, lifted: bool) -> None:
            """vLLM judges this by the requests that it leaves waiting, but it sees only ours."""
            if CADENCE.exists:
                self.prefill_capacity_bound = lifted

        def displace(self, request: Any, now: float) -> None:
            """Preempt a request ahead of `schedule()`, whose output will report it."""
            self.running.remove(request)
            self._displaced.add(request.request_id)
            if CAN_FREE.exists:
                self._last_displaced.append(request)
            drops = getattr(self, "requires_kv_delivery", False)
            self._preempt_request(request, now, **PREEMPT.only_taken(drop_stale_output=drops))

        def awaits_displaced_blocks(self) -> bool:
            """On a KV consumer, a request's blocks are freed only when its last step has ended."""
            if self._last_displaced:
                self._last_displaced = [
                    request
                    for request in self._last_displaced
                    if not self._request_blocks_can_be_freed(request)
                ]
            return bool(self._last_displaced)

        def chunk(self, request: Any, position: int, tokens: int, encodable: int) -> int:
            """What vLLM would cut a chunk to. It has no room to encode the input at `encodable`."""
            reach = max(
                0, encodable - position - self.prefill_lookahead * (not ENDS_AT_INPUT.exists)
            )
            if not ENDS_IN_BLOCK.exists:
                tokens = min(tokens, reach)
            if self.aligns_to_blocks:
                cached = position - request.num_computed_tokens
                tokens = super()._mamba_block_aligned_split(request, tokens, cached)
            if self.prefill_lookahead > 1 and SPARE_LOOKAHEAD.exists:
                return self._reserve_prefill_lookahead(request, position, min(tokens, reach))
            return min(tokens, reach)

        def _awaits_own_state(self, request: Any, tokens: int) -> bool:
            """An old state is freed when the chunk in flight ends. Waiting beats a preemption."""
            if not (self.aligns_to_blocks and IN_FLIGHT.exists and request.num_in_flight_tokens):
                return False
            blocks = len(self.kv_cache_config.kv_cache_groups) * -(-tokens // self.block_size)
            return self.kv_cache_manager.block_pool.get_num_free_blocks() < blocks

        def _granted(self, request: Any, position: int, tokens: int) -> int:
            grant = self.grants.get(request.request_id, self.default_grant)
            if grant and self._awaits_own_state(request, grant):
                return 0
            # vLLM pads a prompt's last token to the width of a decode, to stay in the graph.
            if grant is None or 0 < request.num_tokens - position <= grant:
                return tokens
            return min(tokens, grant)

        def _try_schedule_encoder_inputs(
            self, request: Any, computed: int, tokens: int, *args: Any, **kwargs: Any
        ) -> Any:
            # Inputs beyond the grant would be encoded early, and hold the cache meanwhile.
            tokens = self._granted(request, computed, tokens)
            return super()._try_schedule_encoder_inputs(request, computed, tokens, *args, **kwargs)

        def _mamba_block_aligned_split(
            self, request: Any, tokens: int, *cached: int, **kwargs: Any
        ) -> int:
            granted = tokens
            if self.default_grant is not None or request.request_id in self.grants:
                granted = self._granted(request, request.num_computed_tokens + sum(cached), tokens)
            if not self.aligns_to_blocks:
                return granted
            split = super()._mamba_block_aligned_split
            if ENDS_IN_BLOCK.exists and request.has_encoder_inputs:
                return min(granted, split(request, tokens, *cached, **kwargs))
            return split(request, granted, *cached, **kwargs)

        def _enqueue_waiting_request(self, request: Any) -> None:
            if not self._is_blocked_waiting_status(request.status):
                self.waiting.add_request(request)
                return
            self.blocked.add_request(request)
            if DEFERRED.exists:
                self._deferred.add(request)

        def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            self.on_preempting(request)
            return super()._preempt_request(request, *args, **kwargs)

        def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            self.on_freed(request)
            return super()._free_request(request, *args, **kwargs)

        def _update_after_schedule(self, output: Any, *args: Any, **kwargs: Any) -> Any:
            output.preempted_req_ids |= self._displaced
            self._displaced.clear()
            self._connector_answers.clear()
            self.need_mamba_block_aligned_split = True
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            return base._update_after_schedule(output, *args, **kwargs)

        def _update_request_with_output(self, *args: Any, **kwargs: Any) -> Any:
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            return base._update_request_with_output(*args, **kwargs)

    return HookedScheduler
