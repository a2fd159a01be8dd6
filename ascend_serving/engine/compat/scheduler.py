"""The private hooks of vLLM's scheduler, under public names."""

import math
import threading
import time
from collections.abc import Callable, Iterator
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
STOPPED = Symbol(f"{_BASE}._handle_stopped_request(self, request)")
NEXT_TURN = Symbol(f"{_BASE}._update_request_as_session(self, session, update)")
RESERVED = Symbol(f"{_BASE}._inflight_prefill_reserved_blocks(self)")
DRAFTS_RESERVE = Symbol(f"{_BASE}._spec_decode_step_blocks", since="0.35")
LOAD_LIMIT = Symbol(f"{_BASE}._admits_inflight_kv_load(self)", since="0.35")

# The methods that we call, and the attributes that we use.
IS_BLOCKED = Symbol(f"{_BASE}._is_blocked_waiting_status(status)")
UNBLOCK = Symbol(
    f"{_BASE}._handle_blocked_waiting_request(self, request)",
    f"{_BASE}._try_promote_blocked_waiting_request(self, request)",
)
CLIP = Symbol(
    f"{_BASE}._clip_prefill_chunk_end(self, request, num_computed_tokens, num_new_tokens)",
    f"{_BASE}._reserve_prefill_lookahead(self, request, num_computed_tokens, num_new_tokens)",
    since="0.30",
)
ALIGNMENT = Symbol(f"{_BASE}.prefill_chunk_alignment", since="0.36")
NEEDS_DELIVERY = Symbol(f"{_BASE}.requires_kv_delivery", since="0.30")
CAN_FREE = Symbol(f"{_BASE}._request_blocks_can_be_freed(self, request)", since="0.30")
SPLITS = Symbol(f"{_BASE}.need_mamba_block_aligned_split")
WAITING = Symbol(f"{_BASE}.waiting")
BLOCKED = Symbol(f"{_BASE}.kv_holding_waiting", f"{_BASE}.skipped_waiting")
ABORTED_LOADS = Symbol(f"{_BASE}._aborted_kv_loads", since="0.35")
_CONFIG = "vllm.config.scheduler:SchedulerConfig"
MOST_LOADS = Symbol(f"{_CONFIG}.max_num_inflight_kv_loads", since="0.35")
LOADS_A_STEP = Symbol(f"{_CONFIG}.max_async_kv_loads_per_step", since="0.35")
IDLE_SESSIONS = Symbol(f"{_BASE}.num_waiting_for_streaming_input")
PAUSE = Symbol(f"{_BASE}._pause_state")
DEFERRED = Symbol(f"{_BASE}.deferred_waiting", since="0.35")
SEATS = Symbol(f"{_BASE}.max_num_active_reqs", f"{_BASE}.max_num_running_reqs")
ENCODER_CACHE = Symbol(f"{_BASE}.encoder_cache_manager")
LOOKAHEAD = Symbol(f"{_BASE}.num_lookahead_tokens")
PREFILL_LOOKAHEAD = Symbol(f"{_BASE}.num_prefill_lookahead", f"{_BASE}.use_eagle")
TALLY = Symbol(f"{_BASE}.queued_workload_tally", since="0.35")
# vLLM shows in no name where it ends a chunk before an image that it cannot encode. With the first
# of these it may end one inside a block, and with the second right at the image, drafter or not.
ENDS_IN_BLOCK = CLIP
ENDS_AT_INPUT = Symbol(f"{_BASE}._reject_on_encoder_cache_embed_mismatch", since="0.35")
IN_FLIGHT = Symbol("vllm.v1.request:Request.num_in_flight_tokens", since="0.30")
CADENCE = Symbol(f"{_BASE}.prefill_capacity_bound", since="0.30")
_CORE = "vllm.v1.engine.core:EngineCoreProc"
BEFORE_REST = Symbol(f"{_CORE}._notify_idle_state_callbacks(self)")
INPUTS, OUTPUTS = Symbol(f"{_CORE}.input_queue"), Symbol(f"{_CORE}.output_queue")
WAKE_UP = Symbol("vllm.v1.engine:EngineCoreRequestType.WAKEUP")
# A prefill node frees a prompt's blocks after this many seconds, and tells nobody.
BLOCKS_KEPT = Symbol("vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT")

# A connector may gain a prompt that it lacked, so its miss is trusted only this long.
_MISS_SECONDS = 2.0


def serve_at_rest(serve: Callable[[Any], tuple[dict[int, Any], float]]) -> None:
    """An engine with no step to take sleeps until a message comes. Before that, call `serve`.

    It gets the scheduler, and returns outputs to send and the time at which to call it again.
    """
    timers: dict[float, threading.Timer] = {}

    def before_rest(original: Any, core: Any) -> None:
        original(core)
        outputs, when = serve(core.scheduler)
        for batch in outputs.items():
            core.output_queue.put_nowait(batch)
        if when < math.inf and when not in timers:
            while timers:
                timers.popitem()[1].cancel()
            seconds, message = when - time.monotonic() + 0.001, (WAKE_UP.get(), None)
            timer = timers[when] = threading.Timer(seconds, core.input_queue.put, [message])
            timer.daemon = True
            timer.start()

    BEFORE_REST.wrap(before_rest)


def hooked_scheduler() -> Any:
    """A function, because vllm-ascend rebinds the base class while plugins load."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.interface import PauseState
    from vllm.v1.core.sched.request_queue import FCFSRequestQueue
    from vllm.v1.request import RequestStatus

    class HookedScheduler(AsyncScheduler):
        may_displace = True

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.aligns_to_blocks: bool = self.need_mamba_block_aligned_split  # type: ignore[has-type]
            self.need_mamba_block_aligned_split = True
            self._spec_decode_step_blocks = 0  # or a load that fills the cache would never begin
            self.seats: int = getattr(self, SEATS.name)
            # The tokens past a chunk's end that a draft model reads.
            self.prefill_lookahead = int(getattr(self, PREFILL_LOOKAHEAD.name))
            # Some models' kernels take a prompt only in multiples of this.
            self.chunk_alignment: int = self.prefill_chunk_alignment if ALIGNMENT.exists else 1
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
            # By request, the tokens that the turn which ended in this step wrote.
            self._ended_turns: dict[Any, int] = {}
            self.connector_works_ahead = False  # until it loads or looks up asynchronously
            self._connector_answers: dict[tuple[str, int], tuple[int | None, bool]] = {}
            self._misses: dict[str, tuple[int, float]] = {}  # past how many tokens, and when
            self._offered_loads: list[Any] = []
            self._declined_loads: set[str] = set()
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
                missed_at, when = self._misses.get(request.request_id, (None, 0.0))
                # A hit cannot be kept like this, since the connector may evict it.
                if missed_at == cached and time.monotonic() - when < _MISS_SECONDS:
                    self._connector_answers[key] = 0, False
                if key not in self._connector_answers:
                    self._misses.pop(request.request_id, None)
                    self._connector_answers[key] = match(request, cached, **kwargs)
                    if self._connector_answers[key][0] == 0:
                        self._misses[request.request_id] = cached, time.monotonic()
                tokens, loads = self._connector_answers[key]
                self.connector_works_ahead |= tokens is None or loads
                # An older vllm-ascend would take the hook's 0 tokens for a load as a refusal.
                skips_hook = loads and not (self.aligns_to_blocks or LOAD_LIMIT.exists)
                self.need_mamba_block_aligned_split = not skips_hook
                return tokens, loads

            def update_state_after_alloc(request: Any, *args: Any, **kwargs: Any) -> Any:
                self.need_mamba_block_aligned_split = True
                self._forget_answers(request)
                return update(request, *args, **kwargs)

            connector.update_state_after_alloc = update_state_after_alloc
            connector.build_connector_meta = build_connector_meta
            connector.get_num_new_matched_tokens = get_num_new_matched_tokens

        def _forget_answers(self, request: Any) -> None:
            self._misses.pop(request.request_id, None)
            self._declined_loads.discard(request.request_id)

        def ask_connector(self, request: Any, cached: int, skip: bool) -> tuple[int, bool] | None:
            """The tokens that it has beyond `cached`, and whether they load in the background.

            With `skip`, it is not asked, and vLLM hears that it has none.
            """
            if request.request_id in self._declined_loads:
                return 0, False
            tail = cached % self.block_size  # a connector is asked from the last whole block
            if skip:
                self._connector_answers[request.request_id, cached - tail] = 0, False
            tokens, in_background = self.connector.get_num_new_matched_tokens(
                request, cached - tail
            )
            self.need_mamba_block_aligned_split = True
            if tokens is None:
                return None
            return max(0, tokens - tail), in_background and tokens > tail

        def takes_load(self, in_hand: int, in_step: int) -> bool:
            if not LOAD_LIMIT.exists:
                return True
            config, begun = self.scheduler_config, in_hand + len(self._aborted_kv_loads)
            most, each_step = config.max_num_inflight_kv_loads, config.max_async_kv_loads_per_step
            return begun < (most or math.inf) and in_step < (each_step or math.inf)

        # The policy enforces these two limits. If vLLM refused a load, it would skip all after it.

        def _admits_inflight_kv_load(self) -> bool:
            return True

        def _inflight_prefill_reserved_blocks(self) -> int:
            return 0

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
            resumed = [request for request in prompts if request.num_computed_tokens]
            new = [request for request in prompts if not request.num_computed_tokens]
            queues = {
                # vllm-ascend's copies of `schedule()` read no queue of loads.
                "waiting": FCFSRequestQueue([*resumed, *loads, *new]),
                BLOCKED.name: FCFSRequestQueue(),
            }
            # The policy has counted the seats, and admits nobody new while the engine drains.
            is_full = len(self.running) + len(resumed) >= self.seats
            drains = self.pause_state == PauseState.PAUSED_NEW
            lent = queues | {
                SEATS.name: self.seats + bool(loads and is_full),
                IDLE_SESSIONS.name: 0,
                PAUSE.name: PauseState.UNPAUSED if drains else self.pause_state,
                "_offered_loads": loads,
            }
            own = {name: getattr(self, name) for name in lent}
            self.__dict__.update(lent)
            left: list[Any] = []
            try:
                yield left
            finally:
                left += [request for name in queues for request in getattr(self, name)]
                self.__dict__.update(own)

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
            """Take what a request holds, ahead of `schedule()`, whose output will report it."""
            self._displaced.add(request.request_id)
            self.release(request)
            drops = NEEDS_DELIVERY.exists and self.requires_kv_delivery
            status, preemptions = request.status, request.num_preemptions
            request.status = RequestStatus.RUNNING
            with self.offering([], []):
                self._preempt_request(request, now, **PREEMPT.only_taken(drop_stale_output=drops))
            if status != RequestStatus.RUNNING:  # the worker must still get it as a new request
                request.status, request.num_preemptions = status, preemptions
            if status != RequestStatus.WAITING_FOR_STREAMING_REQ:
                self.waiting.add_request(request)

        def release(self, request: Any) -> None:
            """Take a request whose blocks are about to be freed out of its queue."""
            if request.status == RequestStatus.RUNNING:
                self.running.remove(request)
            self.waiting.remove_requests([request])
            if CAN_FREE.exists:
                self._last_displaced.append(request)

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
            if CLIP.exists:
                return getattr(self, CLIP.name)(request, position, min(tokens, reach))
            return min(tokens, reach)

        def _awaits_own_state(self, request: Any, tokens: int) -> bool:
            """An old state is freed when the chunk in flight ends. Waiting beats a preemption."""
            if not (self.aligns_to_blocks and IN_FLIGHT.exists and request.num_in_flight_tokens):
                return False
            blocks = len(self.kv_cache_config.kv_cache_groups) * -(-tokens // self.block_size)
            return self.kv_cache_manager.block_pool.get_num_free_blocks() < blocks

        def _granted(self, request: Any, position: int, tokens: int) -> int:
            grant = self.grants.get(request.request_id, self.default_grant)
            if tokens and request in self._offered_loads:  # vLLM would rather compute it
                self._declined_loads.add(request.request_id)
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

        def _handle_stopped_request(self, request: Any) -> bool:
            if request.resumable:
                self._ended_turns[request] = request.num_output_tokens
            return super()._handle_stopped_request(request)

        def _update_request_as_session(self, session: Any, update: Any) -> Any:
            if session.num_computed_tokens:
                return super()._update_request_as_session(session, update)
            # It has lost its blocks, and an older vLLM keeps only the tokens that are computed.
            session.num_computed_tokens = session.num_tokens - 1
            updated = super()._update_request_as_session(session, update)
            session.num_computed_tokens = session.num_preemptions = 0
            return updated

        def take_ended_turns(self) -> Iterator[tuple[Any, int]]:
            """Each session that goes on, with its turn's length. It is queued once that is read."""
            turns, self._ended_turns = self._ended_turns, {}
            for request, tokens in turns.items():
                if not request.is_finished():
                    yield request, tokens
                    self._enqueue_waiting_request(request)

        def _enqueue_waiting_request(self, request: Any) -> None:
            if request in self._ended_turns:
                return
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
            self._forget_answers(request)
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
