"""A simulation that does not ask the schedulers about steps in which they have no choice.

While nothing waits, no prompt is half done and memory is free, every scheduler decodes all running
requests. So does vLLM's between the steps of its prefill interval. Most steps are of that kind.
Here they are timed from the profile, and the schedulers are told the sum.
"""

import math
from collections import deque
from typing import Any

from vllm.v1.request import Request, RequestStatus

from ascend_serving.engine.compat import commands
from ascend_serving.engine.compat.simulation_shortcut import skip_idle_accounting
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.ranks import Group
from ascend_serving.simulation.runner import TOKEN
from ascend_serving.traces.run import Outcome

_WORTH_A_COAST = 3  # steps; telling the schedulers costs about as much as one


class Coasting(Simulation):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        replica, first = self._replica, self.schedulers[0]
        # Ranks that decide together learn from every step, and those apart have no common time.
        is_plain = not (hasattr(first, "planner") or commands.holds_prefill(replica.config))
        self._may_coast = not (replica.other_layers or replica.speculation or replica.kv_role) and (
            len(self.schedulers) == 1 or (is_plain and len(self.groups) == 1)
        )
        self._gate = first.planner.gate if hasattr(first, "planner") else None
        self._has_cadence = is_plain and self._interval > _WORTH_A_COAST
        # The time of the step that an arrival fell into. Drawing it again would lose the stalls.
        self._drawn: float | None = None
        for scheduler in self.schedulers if not replica.other_layers else ():
            skip_idle_accounting(scheduler, self._runner.speculation.length)

    def _start_turn(self, group: Group) -> None:
        if self._may_coast and self._drawn is None:
            is_quiet = self._is_quiet(group)
            if (
                is_quiet or self._deferred_steps(group) >= _WORTH_A_COAST
            ) and self._steps_that_fit():
                while group.in_flight:
                    self._finish_oldest(group)
                self._coast(group, is_quiet)
                while self.clients.due <= self.now:
                    self._send()
        super()._start_turn(group)

    def _step_seconds(self, works: list[Work]) -> float:
        drawn, self._drawn = self._drawn, None
        return drawn or super()._step_seconds(works)

    @property
    def _next_choice(self) -> float:
        """A request comes, or ours looks again at the sessions that it keeps out."""
        review = self._gate.review_at if self._gate and self._gate.held else math.inf
        return min(self.clients.due, review)

    def _is_quiet(self, group: Group) -> bool:
        running = [scheduler.running for scheduler in self.schedulers]
        held = len(self._gate.held) if self._gate else 0
        return (
            0 < sum(map(len, running)) == len(self.requests) - held
            and self._next_choice > group.free_at
            and not any(rank.inbox for rank in group.ranks)
            and not any(request.is_prefill_chunk for each in running for request in each)
        )

    def _deferred_steps(self, group: Group) -> int:
        """Before the last one ahead of the next prefill, which is planned while that one runs."""
        defers = self._has_cadence and all(map(commands.keeps_cadence, self.schedulers))
        return -group.steps % self._interval - 1 if defers else 0

    def _steps_that_fit(self) -> int:
        """Each request may be about to start a block, so one block each is kept in hand."""
        blocks = min(
            each.kv_cache_manager.block_pool.get_num_free_blocks() // max(1, len(each.running))
            for each in self.schedulers
        )
        return max(0, blocks - 1) * self.schedulers[0].block_size

    def _coast(self, group: Group, is_quiet: bool) -> None:
        decodes = [
            deque(sorted((r for r in each.running if not r.is_prefill_chunk), key=self._left))
            for each in self.schedulers
        ]
        contexts = [sum(request.num_computed_tokens for request in each) for each in decodes]
        times: list[float] = []
        for _ in range(self._steps_that_fit() if any(decodes) else 0):
            is_deferred = all(decodes) and self._deferred_steps(group) > 0
            if not (is_deferred or (is_quiet and any(decodes) and self._next_choice > self.now)):
                break
            contexts = [n + len(each) for n, each in zip(contexts, decodes, strict=True)]
            works = [Work(len(each), 0, n) for n, each in zip(contexts, decodes, strict=True)]
            seconds = self._step_seconds(works)
            if self.now + seconds >= self.clients.due and not is_deferred:
                self._drawn = seconds
                break
            self.now = group.free_at = self.now + seconds
            group.steps += 1
            times.append(self.now)
            for place, (scheduler, each) in enumerate(zip(self.schedulers, decodes, strict=True)):
                while each and self._left(each[0]) == len(times):
                    self._write(scheduler, request := each.popleft(), times)
                    contexts[place] -= request.num_computed_tokens
                    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_STOPPED)
                    self._end(int(request.request_id), Outcome.COMPLETED)
        for scheduler, each in zip(self.schedulers, decodes, strict=True) if times else ():
            for request in each:
                self._write(scheduler, request, times)
            _restart_step_timer(scheduler, self.now)

    def _left(self, request: Request) -> int:
        return self.records[int(request.request_id)].answer_tokens - request.num_output_tokens

    def _write(self, scheduler: Any, request: Request, times: list[float]) -> None:
        record = self.records[int(request.request_id)]
        last = self._runner.stop_of(record) if self._left(request) == len(times) else TOKEN
        request.append_output_token_ids([TOKEN] * (len(times) - 1) + [last])
        blocks = scheduler.kv_cache_manager.allocate_slots(request, len(times))
        assert blocks is not None
        request.num_computed_tokens += len(times)
        record.token_times += times
        record.output_tokens += len(times)
        self._sample_kv()


def _restart_step_timer(scheduler: Any, now: float) -> None:
    """Ours times a step from the end of the one before, and learns nothing from an empty one."""
    if planner := getattr(scheduler, "planner", None):
        planner.timeline.started(Work(), now)
        planner.timeline.finished(now, more_work=bool(scheduler.running))
