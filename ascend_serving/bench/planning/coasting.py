"""A simulation that does not ask the scheduler about steps in which it has no choice.

While nothing waits, no prompt is half done and memory is free, every scheduler decodes all running
requests. Most steps are of that kind. Here they are timed from the profile, and the scheduler is
told the sum. It still makes every step in which a request waits.
"""

import math
from collections import deque
from typing import Any

from vllm.v1.request import Request, RequestStatus

from ascend_serving.bench.lockstep import Lockstep
from ascend_serving.bench.parallelism import ranks_in_lockstep
from ascend_serving.bench.replica import Replica
from ascend_serving.bench.run import Outcome
from ascend_serving.bench.simulate import Simulation
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.compat.simulation_shortcut import skip_idle_accounting
from ascend_serving.scheduler.cost.model import Work

_TOKEN = 1


class CoastingSimulation(Simulation):
    # The time of the step that an arrival fell into. Drawing it again would lose the stalls.
    _drawn: float | None = None

    def advance(self) -> bool:
        if self._can_coast():
            while self._in_flight:
                self._finish(self._in_flight.popleft())
            self._coast()
        return super().advance()

    def _step_seconds(self, work: Work) -> float:
        drawn, self._drawn = self._drawn, None
        return drawn or super()._step_seconds(work)

    @property
    def _next_arrival_time(self) -> float:
        more = self._next_arrival < len(self.records)
        return self.records[self._next_arrival].arrival if more else math.inf

    def _can_coast(self) -> bool:
        running, replica = self.scheduler.running, self._replica
        return (
            0 < len(running) == len(self.requests)
            and self._next_arrival_time > max(self.now, self._device_free)
            and self._drawn is None
            and not (replica.other_layers or replica.speculation or replica.kv_role)
            and not any(request.is_prefill_chunk for request in running)
            and self._steps_that_fit() > 0
        )

    def _steps_that_fit(self) -> int:
        """Each request may be about to start a block, so one block each is kept in hand."""
        free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return (free // max(1, len(self.requests)) - 1) * self.scheduler.block_size

    def _coast(self) -> None:
        left = {
            request: self._outputs[int(request.request_id)] - request.num_output_tokens
            for request in self.requests.values()
        }
        running = deque(sorted(left, key=left.__getitem__))
        context = sum(request.num_computed_tokens for request in running)
        arrival, most = self._next_arrival_time, self._steps_that_fit()
        times: list[float] = []
        while running and len(times) < most:
            context += len(running)
            seconds = self._step_seconds(Work(len(running), 0, context))
            if self.now + seconds >= arrival:
                self._drawn = seconds
                break
            self.now = self._device_free = self.now + seconds
            times.append(self.now)
            while running and left[running[0]] == len(times):
                request = running.popleft()
                self._write(request, times)
                context -= request.num_computed_tokens
                self._complete(request)
        if times:
            self._executed_steps += len(times)
            for request in running:
                self._write(request, times)
            _restart_step_timer(self.scheduler, self.now)

    def _write(self, request: Request, times: list[float]) -> None:
        request.append_output_token_ids([_TOKEN] * len(times))
        blocks = self.scheduler.kv_cache_manager.allocate_slots(request, len(times))
        assert blocks is not None
        request.num_computed_tokens += len(times)
        record = self.records[int(request.request_id)]
        record.token_times += times
        record.output_tokens += len(times)

    def _complete(self, request: Request) -> None:
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_STOPPED)
        del self.requests[request.request_id]
        self.records[int(request.request_id)].outcome = Outcome.COMPLETED


def quick_simulation(
    trace: Trace, replica: Replica, seed: int
) -> tuple[Simulation | Lockstep, list[Any]]:
    """One rank, or all that are in lock-step, and their schedulers."""
    simulation: Simulation | Lockstep
    if (ranks := ranks_in_lockstep(replica.profile)) > 1:
        simulation = Lockstep(trace, replica, ranks, seed)
        schedulers = [rank.scheduler for rank in simulation.ranks]
    else:
        simulation = CoastingSimulation(trace, replica, seed)
        schedulers = [simulation.scheduler]
    drafts = replica.speculation.num_speculative_tokens if replica.speculation else 0
    for scheduler in schedulers if not replica.other_layers else ():
        skip_idle_accounting(scheduler, drafts)
    return simulation, schedulers


def _restart_step_timer(scheduler: Any, now: float) -> None:
    """Ours times a step from the end of the one before, and learns nothing from an empty one."""
    if planner := getattr(scheduler, "planner", None):
        planner.timeline.started(Work(), now)
        planner.timeline.finished(now, more_work=bool(scheduler.running))
