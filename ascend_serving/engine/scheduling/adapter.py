"""vLLM's scheduler, run by our policy.

Each step: ask the policy for a plan, offer vLLM the admitted requests and their token grants, let
its own `schedule()` build the step, and tell the policy what came of it.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from ascend_serving.config.errors import LaunchError
from ascend_serving.engine.compat import drafts
from ascend_serving.engine.compat.scheduler import hooked_scheduler, serve_at_rest
from ascend_serving.engine.kv.cache import make_cache
from ascend_serving.engine.kv.pins import Pins
from ascend_serving.engine.launch.resolved import keeps_tenants_apart, launch_of
from ascend_serving.engine.log import logger
from ascend_serving.engine.protocol import refusal_output
from ascend_serving.engine.ranks import exchange
from ascend_serving.engine.scheduling import control, status
from ascend_serving.engine.scheduling.limits import describe_engine
from ascend_serving.engine.scheduling.translate import make_job, terms_of
from ascend_serving.engine.scheduling.view import View
from ascend_serving.engine.scheduling.waiting import WaitingQueue
from ascend_serving.scheduler.admission.seats import cheapest_to_lose
from ascend_serving.scheduler.job import Job
from ascend_serving.scheduler.planner import Plan
from ascend_serving.scheduler.policy import Policy
from ascend_serving.scheduler.ranks.policy import RankPolicy
from ascend_serving.scheduler.settings import Settings

HookedScheduler: Any = hooked_scheduler()
status.install()
control.install()
exchange.install()
serve_at_rest(lambda s: s.refuse_at_rest() if hasattr(s, "planner") else ({}, math.inf))
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def _refresh(job: Job, request: Request) -> None:
    job.prefill = request.num_tokens
    job.computed = request.num_computed_tokens
    # Of the tokens in flight, only one is certain: the others are drafts.
    job.generated = request.num_output_tokens + (request.num_output_placeholders > 0)


class AscendScheduler(HookedScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        launch = launch_of(self.vllm_config)
        if launch is None or launch.policy is None:
            raise LaunchError(
                'Select our scheduler with "ascend_scheduler_config": {"enabled": true}.'
            )
        self.cache = make_cache(self, launch.cache, launch.policy)
        self.pins = Pins(self, launch.cache)
        self.view = View(self, self.cache)
        # vLLM leaves the size above 1 only where the ranks share experts, and so step together.
        kind = RankPolicy if self.parallel_config.data_parallel_size > 1 else Policy
        engine = self._engine = describe_engine(self, self.pins.blocks)
        # `policy` is vLLM's own attribute.
        self.planner = kind(launch.policy, engine, self.view)
        chosen = self.planner.drafts
        if chosen and (why := drafts.choose_lengths(self, lambda: chosen.length)):
            logger.info("Each draft has %d tokens: %s.", self.num_spec_tokens, why)
        self.max_num_scheduled_tokens = self.planner.settings.step_tokens
        self.waiting: Any = WaitingQueue(self._on_waiting, self.tally)
        self.rejected: Counter[str] = Counter()
        self._jobs: dict[str, Job] = {}
        self._last_turns: dict[str, Job] = {}  # of the sessions that wait for more input
        self._refused_at_rest: set[str] = set()
        self._warm_up: Request | None = None
        self._last_scheduled = time.monotonic()

    def reconfigure(self, settings: Settings) -> None:
        self.planner.reconfigure(settings)
        self.cache.reconfigure(settings)

    def job_of(self, request: Request) -> Job:
        return self._jobs[request.request_id]

    def has_requests(self) -> bool:
        if request := self.pins.next_request():
            self._warm_up = request
            self.add_request(request)
        return super().has_requests()

    def refuse_at_rest(self) -> tuple[dict[int, EngineCoreOutputs], float]:
        """The refusals that are due while the engine is paused, and when the next will be."""
        outputs: dict[int, EngineCoreOutputs] = {}
        self._shed(outputs, time.monotonic())
        if outputs:  # vLLM would take an empty step to tell the worker, which decodes would skip
            self._refused_at_rest |= self.finished_req_ids
            self.finished_req_ids.clear()
        return outputs, self.planner.backlog.next_expiry

    def get_num_unfinished_requests(self) -> int:
        if self.pause_state == PauseState.PAUSED_NEW:  # what must drain
            return len(self.running) + self.planner.fetches()
        return super().get_num_unfinished_requests()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, *args: Any, **kwargs: Any
    ) -> bool:
        self.pins.release()
        if reset_running_requests:  # vLLM would preempt only those that run
            self._unblock()
            self._displace([*self.planner.landed, *self.planner.sessions], time.monotonic())
        if reset := super().reset_prefix_cache(reset_running_requests, *args, **kwargs):
            self.cache.was_reset()
        return reset

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        now = self._last_scheduled = time.monotonic()
        while self._refused_at_rest:
            self.finished_req_ids.add(self._refused_at_rest.pop())
        self._unblock()
        # Under `--prefill-schedule-interval`, all ranks prefill in the same steps.
        defers = self.defers_prefill(*args, **kwargs)
        stands_still = self.pause_state == PauseState.PAUSED_ALL or self.awaits_displaced_blocks()
        self.planner.step_due(now)
        plan = self.planner.plan(now, prefill=not (defers or stands_still))
        self._make_room(plan, now)
        if self.awaits_displaced_blocks():  # a grant would be refused, and the room go to others
            plan = self.planner.plan(now, prefill=False)
        output = self._schedule_within(plan, *args, **kwargs)

        scheduled = {}
        for request_id, tokens in output.num_scheduled_tokens.items():
            _refresh(job := self._jobs[request_id], self.requests[request_id])
            scheduled[job] = tokens
            if not job.admitted:
                self.cache.wants(request_id, [])
        self.planner.started(plan, scheduled, now)
        if not defers:
            self.lift_cadence(output.total_num_scheduled_tokens >= self.max_num_scheduled_tokens)
        return output

    def _unblock(self) -> None:
        for request in self.take_unblocked():
            self.waiting.add_request(request)

    def _displace(self, jobs: Iterable[Job], now: float) -> None:
        for job in jobs:
            self.displace(self.requests[job.id], now)
            if job.id in self._last_turns:
                self.planner.withdrawn(job)

    def _make_room(self, plan: Plan, now: float) -> None:
        self._displace(plan.displaced, now)
        self.cache.will_run(chain(plan.grants, self.planner.prefilling, self.planner.decoding))
        # If memory runs out in this step, vLLM preempts from the end of `running`.
        if (
            self.view.free_blocks()
            < len(self.running) + sum(plan.grants.values()) // self.block_size
        ):
            self.running.sort(key=lambda r: cheapest_to_lose(self.job_of(r)), reverse=True)

    def _schedule_within(self, plan: Plan, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self.grants = {job.id: 0 for job in chain(self.planner.prefilling, plan.paused, plan.loads)}
        self.grants.update((job.id, tokens) for job, tokens in plan.grants.items())
        self.default_grant = None if plan.decodes else 0

        loads, prompts = (
            [request for job in jobs if (request := self.waiting.take(job.id))]
            for jobs in (plan.loads, plan.grants)
        )
        with self.offering(loads, prompts) as left:
            output = super().schedule(*args, **kwargs)
        for request in left:
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                _refresh(job := self._jobs[request.request_id], request)
                self.planner.loading(job, self._last_scheduled)
                self.blocked.add_request(request)
            elif request in loads or request in prompts:  # it keeps its place, and its time limit
                self.waiting.put_back(request)
            else:  # preempted just now
                self.waiting.add_request(request)
        return output

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        is_new = self.requests.get(request.request_id) is request
        if is_new and request.request_id not in self._jobs:  # its grammar is being compiled
            self._arrive(request, ready=False)

    def _arrive(self, request: Request, ready: bool = True) -> None:
        self.requests[request.request_id] = request  # vLLM enqueues first, but we look it up
        terms = terms_of(request, self.planner.settings)
        job = self._jobs[request.request_id] = make_job(
            request, terms, self.planner.settings, self._arrival(request), self._engine
        )
        job.warm_up = request is self._warm_up
        if last_turn := self._last_turns.pop(request.request_id, None):
            self.planner.withdrawn(last_turn)
            _refresh(job, request)
        else:
            if keeps_tenants_apart(self.vllm_config):
                self.pins.keep_apart(request, job.tenant)
            self.cache.arrived(request, job, session=terms.session is not None)
        self.planner.arrived(job, ready)

    def _on_waiting(self, request: Request) -> None:
        if (job := self._jobs.get(request.request_id)) is None:
            self._arrive(request)
            return
        _refresh(job, request)
        if job.admitted and not job.computed:
            self.planner.preempted(job, time.monotonic())
        else:
            self.planner.returned(job, time.monotonic())

    def _arrival(self, request: Request) -> float:
        """Requests are handed over between steps, so one may have waited for up to a step."""
        now = time.monotonic()
        longest = now - self._last_scheduled if self.running else 0.0
        return now - max(0.0, min(time.time() - request.arrival_time, longest))

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any
    ) -> dict[int, EngineCoreOutputs]:
        now = time.monotonic()
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._catch_up(outputs, now)
        if drafted := scheduler_output.scheduled_spec_decode_tokens:
            self._count_accepted(drafted, outputs)
        self.planner.step_finished(now)
        self._shed(outputs, now)
        return outputs

    def _catch_up(self, outputs: dict[int, EngineCoreOutputs], now: float) -> None:
        jobs = self._jobs
        for batch in outputs.values():
            for output in batch.outputs:
                if (job := jobs.get(output.request_id)) is None:
                    continue
                if job.first_token_at is None:
                    job.first_token_at = now
                _refresh(job, self.requests[job.id])
                # It was preempted with this token in flight.
                if job in self.planner.waiting and not (job.admitted or output.finished):
                    self.planner.returned(job, now)
        for request, tokens in self.take_ended_turns():
            if job := jobs.pop(request.request_id, None):
                self.planner.completed(job, tokens, now)
                self._last_turns[job.id] = job
                if request.num_computed_tokens:
                    self.planner.idles(job)

    def _count_accepted(
        self, drafted: dict[str, list[int]], outputs: dict[int, EngineCoreOutputs]
    ) -> None:
        assert self.planner.drafts
        for output in chain.from_iterable(batch.outputs for batch in outputs.values()):
            # An answer's end cuts its last drafts short, whether or not they were right.
            if output.request_id in drafted and output.new_token_ids and not output.finished:
                tokens = len(drafted[output.request_id])
                self.planner.drafts.verified(tokens, len(output.new_token_ids) - 1)

    def _shed(self, outputs: dict[int, EngineCoreOutputs], now: float) -> None:
        for shed in self.planner.take_shed(now):
            if request := self.requests.get(shed.job.id):
                self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
                self.rejected[shed.refusal.value] += 1
                # vLLM sends no output for a request that it is told to finish.
                batch = outputs.setdefault(request.client_index, EngineCoreOutputs())
                batch.outputs.append(refusal_output(request, shed.refusal))

    def on_preempting(self, request: Request) -> None:
        self.cache.releasing(request, finished=False)

    def on_freed(self, request: Request) -> None:
        self.pins.ended(request)
        self.cache.releasing(request, finished=True)
        if last_turn := self._last_turns.pop(request.request_id, None):
            self.planner.withdrawn(last_turn)
        if request.status in _COMPLETED:
            self.score(request)
        elif job := self._jobs.pop(request.request_id, None):
            self.planner.withdrawn(job)

    def score(self, request: Request) -> None:
        """Its answer is whole, and it is about to be freed."""
        if job := self._jobs.pop(request.request_id, None):
            self.planner.completed(job, request.num_output_tokens, time.monotonic())
