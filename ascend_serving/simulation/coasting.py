"""A simulation that does not ask the schedulers about steps in which they have no choice.

While nothing waits, no prompt is half done and memory is free, every scheduler decodes all running
requests. So does vLLM's between the steps of its prefill interval. Most steps are of that kind.
Here they are timed from the profile, and the schedulers are told the sum. In the other steps, most
decodes are parked.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.v1.request import RequestStatus

from ascend_serving.engine.compat import commands
from ascend_serving.engine.compat.simulation_shortcut import skip_idle_accounting
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.parking import Parking
from ascend_serving.simulation.ranks import Group
from ascend_serving.traces.run import Outcome

_WORTH_A_COAST = 3  # steps; telling the schedulers costs about as much as one


class Coasting(Simulation):
    _lots: Sequence[Parking] = ()  # one for each rank, or none

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        replica, first = self._replica, self.schedulers[0]
        # Ranks that decide together learn from every step, and those apart have no common time.
        is_plain = not (hasattr(first, "planner") or commands.holds_prefill(replica.config))
        may_park = not (replica.other_layers or replica.speculation) and (
            len(self.schedulers) == 1 or (is_plain and len(self.groups) == 1)
        )
        self._may_coast = may_park and not replica.kv_role
        self._gate = first.planner.gate if hasattr(first, "planner") else None
        self._has_cadence = is_plain and self._interval > _WORTH_A_COAST
        # The time of the step that an arrival fell into. Drawing it again would lose the stalls.
        self._drawn: float | None = None
        self._ends: list[float] = []
        self._lots = [
            Parking(each, self._runner, self._ends)
            for each in (self.schedulers if may_park else ())
        ]
        for scheduler in self.schedulers if not replica.other_layers else ():
            skip_idle_accounting(scheduler, self._runner.speculation.length)

    @contextmanager
    def clock(self) -> Iterator[None]:
        with super().clock():
            yield
        for lot in self._lots:
            lot.write_records()

    def _start_turn(self, group: Group) -> None:
        if self._may_coast and self._drawn is None:
            is_quiet = self._is_quiet(group)
            if (
                is_quiet or self._deferred_steps(group) >= _WORTH_A_COAST
            ) and self._steps_that_fit():
                while group.in_flight:
                    self._finish_oldest(group)
                self._coast(group, is_quiet)
                self._tidy()
                while self.clients.due <= self.now:
                    self._send()
        super()._start_turn(group)

    def _whole(self, scheduled: list[Work]) -> list[Work]:
        return list(map(Parking.added_to, self._lots, scheduled)) or scheduled

    def _step_seconds(self, works: list[Work]) -> float:
        drawn, self._drawn = self._drawn, None
        return drawn or super()._step_seconds(works)

    def _launch(self, group: Group) -> None:
        super()._launch(group)
        self._ends.append(group.free_at)

    def _end_turn(self, group: Group) -> None:
        self._tidy()
        super()._end_turn(group)

    def _tidy(self) -> None:
        for lot in self._lots:
            # A host tier stores blocks by what each step has scheduled.
            lot.wake_all() if self._replica.host_tokens else lot.tidy()

    @property
    def _next_choice(self) -> float:
        """A request comes, or ours looks again at the sessions that it keeps out."""
        review = self._gate.review_at if self._gate and self._gate.held else math.inf
        return min(self.clients.due, review)

    def _is_quiet(self, group: Group) -> bool:
        running = [scheduler.running for scheduler in self.schedulers]
        held = len(self._gate.held) if self._gate else 0
        return (
            0 < sum(map(len, (*running, *self._lots))) == len(self.requests) - held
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
            each.kv_cache_manager.block_pool.get_num_free_blocks()
            // max(1, each.get_request_counts()[0])
            for each in self.schedulers
        )
        return max(0, blocks - 1) * self.schedulers[0].block_size

    def _coast(self, group: Group, is_quiet: bool) -> None:
        lots, first = self._lots, len(self._ends)
        for scheduler, lot in zip(self.schedulers, lots, strict=True):
            lot.park([request for request in scheduler.running if not request.is_prefill_chunk])
        for _ in range(self._steps_that_fit() if any(lots) else 0):
            is_deferred = all(lots) and self._deferred_steps(group) > 0
            if not (is_deferred or (is_quiet and any(lots) and self._next_choice > self.now)):
                break
            seconds = self._step_seconds([lot.added_to(Work()) for lot in lots])
            if self.now + seconds >= self.clients.due and not is_deferred:
                self._drawn = seconds
                break
            self.now = group.free_at = self.now + seconds
            group.steps += 1
            self._ends.append(self.now)
            for scheduler, lot in zip(self.schedulers, lots, strict=True):
                for request in lot.ending():
                    self._sample_kv()
                    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_STOPPED)
                    self._end(int(request.request_id), Outcome.COMPLETED)
        for scheduler, lot in zip(self.schedulers, lots, strict=True):
            if len(self._ends) > first:
                _restart_step_timer(scheduler, self.now, bool(scheduler.running or lot))


def _restart_step_timer(scheduler: Any, now: float, more_work: bool) -> None:
    """Ours times a step from the end of the one before, and learns nothing from an empty one."""
    if planner := getattr(scheduler, "planner", None):
        planner.timeline.started(Work(), now)
        planner.timeline.finished(now, more_work=more_work)
