"""Keep decodes from a simulated scheduler while all that it would do is add a token to each.

vLLM spends most of a step on such requests. They return to it for a new block or their last token.
Their seats, their part of the budget and all that our policy knows of them stay exact. Only on a
decode node may one that is displaced give its blocks back a step early.
"""

import heapq
import math
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from vllm.v1.request import Request

from ascend_serving.engine.compat.simulation_shortcut import Allowance
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.simulation.runner import TOKEN, Runner
from ascend_serving.traces.run import Record

_WORTH_PARKING = 3  # steps


@dataclass(slots=True, order=True)
class _Entry:
    place: int  # in the scheduler's `running`, whose order decides who is preempted
    request: Request = field(compare=False)
    record: Record = field(compare=False)
    job: Any = field(compare=False)  # under our scheduler
    since: int = field(compare=False)  # the step
    noted: int = field(compare=False)  # the step up to which its record is written


class Parking:
    """One rank's. `ends` has the time at which each step ends."""

    def __init__(self, scheduler: Any, runner: Runner, ends: list[float]) -> None:
        self._scheduler, self._runner, self._ends = scheduler, runner, ends
        self._entries: dict[str, _Entry] = {}
        # By the step at which each must return, and by that after which it has ended.
        self._due: list[tuple[int, _Entry]] = []
        self._ending: list[tuple[int, _Entry]] = []
        self._places, self._counter = dict[Request, int](), count(1)
        self._context = 0  # of all, as it would have been at step 0
        self._allowance = Allowance(scheduler)
        self._planner = getattr(scheduler, "planner", None)
        if self._planner:
            self._keep_policy_informed(self._planner)

    def __len__(self) -> int:
        return len(self._entries)

    def added_to(self, work: Work) -> Work:
        context = work.context + self._context + len(self) * (len(self._ends) + 1)
        return work._replace(decodes=work.decodes + len(self), context=context)

    def tidy(self) -> None:
        """Between two steps. One decode stays, since vLLM asks whether there is any."""
        scheduler = self._scheduler
        for entry in self._take(self._due):
            self._wake(entry)
        if not self._has_room():
            self.wake_all()
            return
        decodes = [request for request in scheduler.running if not request.is_prefill_chunk]
        if self._entries and not decodes:
            self._wake(next(reversed(self._entries.values())))
        self.park([r for r in decodes[1:] if self._plain_steps(r) >= _WORTH_PARKING])

    def _has_room(self) -> bool:
        """Whether the next step can preempt nobody."""
        scheduler, everyone = self._scheduler, len(self) + len(self._scheduler.running)
        needed = (
            everyone + scheduler.scheduler_config.max_num_batched_tokens // scheduler.block_size
        )
        return 2 * needed < scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def park(self, requests: Sequence[Request]) -> None:
        known, step = self._places if self._entries else {}, len(self._ends)
        running = self._scheduler.running
        self._places = {r: known.get(r) or next(self._counter) for r in running}
        for request in requests:
            job, place = (
                self._planner and self._scheduler.job_of(request),
                self._places.pop(request),
            )
            entry = _Entry(place, request, self._runner.record_of(request), job, step, step)
            self._entries[request.request_id] = entry
            heapq.heappush(self._due, (step + self._plain_steps(request), entry))
            heapq.heappush(self._ending, (step + self._left(request), entry))
            self._context += request.num_computed_tokens - step
        running[:] = self._places
        self._allowance.withhold(len(self))

    def ending(self) -> Iterator[Request]:
        """Those whose last token the last step wrote."""
        for entry in self._take(self._ending):
            self._wake(entry)
            yield entry.request

    def wake_all(self) -> None:
        for entry in list(self._entries.values()):
            self._wake(entry)

    def write_records(self) -> None:
        for entry in self._entries.values():
            self._write_record(entry)

    def _left(self, request: Request) -> int:
        """The tokens of its answer that no step has taken yet."""
        record = self._runner.record_of(request)
        return record.prompt_tokens + record.answer_tokens - request.num_computed_tokens - 1

    def _plain_steps(self, request: Request) -> int:
        in_its_block = -request.num_computed_tokens % self._scheduler.block_size
        return min(in_its_block, self._left(request) - 1)

    def _take(self, heap: list[tuple[int, _Entry]]) -> Iterator[_Entry]:
        while heap and heap[0][0] <= len(self._ends):
            entry = heapq.heappop(heap)[1]
            if self._entries.get(entry.request.request_id) is entry:
                yield entry

    def _write_record(self, entry: _Entry) -> None:
        times, entry.noted = self._ends[entry.noted :], len(self._ends)
        entry.record.token_times += times
        entry.record.output_tokens += len(times)

    def _wake(self, entry: _Entry) -> None:
        request, scheduler = entry.request, self._scheduler
        del self._entries[request.request_id]
        self._context -= request.num_computed_tokens - entry.since
        self._write_record(entry)
        if tokens := len(self._ends) - entry.since:
            last = self._runner.stop_of(entry.record) if self._left(request) == tokens else TOKEN
            request.append_output_token_ids([TOKEN] * (tokens - 1) + [last])
            blocks = scheduler.kv_cache_manager.allocate_slots(request, tokens)
            assert blocks is not None
            request.num_computed_tokens += tokens
        self._places[request] = entry.place
        places = self._places
        insort(scheduler.running, request, key=lambda each: places.get(each, math.inf))
        self._allowance.withhold(len(self))
        if entry.job:
            _advance(entry.job, request, 0)

    def _keep_policy_informed(self, planner: Any) -> None:
        step_due, plan, started = planner.step_due, planner.plan, planner.started

        def before_planning(now: float) -> None:
            step = len(self._ends)
            for entry in self._entries.values():
                _advance(entry.job, entry.request, step - entry.since)
            step_due(now)

        def plan_step(*args: Any, **kwargs: Any) -> Any:
            planned = plan(*args, **kwargs)
            if planned.displaced or not planned.decodes:
                self.wake_all()
            for job in planned.paused:
                if entry := self._entries.get(job.id):
                    self._wake(entry)
            return planned

        def start_step(planned: Any, scheduled: dict[Any, int], now: float) -> None:
            for entry in self._entries.values():
                entry.job.computed += 1
                scheduled[entry.job] = 1
            started(planned, scheduled, now)

        planner.step_due, planner.plan, planner.started = before_planning, plan_step, start_step


def _advance(job: Any, request: Request, steps: int) -> None:
    job.computed = request.num_computed_tokens + steps
    job.prefill = job.computed + 1
    job.generated = job.prefill - request.num_prompt_tokens
