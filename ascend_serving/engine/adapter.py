"""vLLM's scheduler, steered by our policy.

Each step: ask the policy for a plan, offer vLLM the admitted requests and their token grants, let
its own `schedule()` build the step, and tell the policy what came of it.
"""

import time
from collections import Counter
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from ascend_serving.config.errors import LaunchError
from ascend_serving.engine import seams, status
from ascend_serving.engine.carrier import launch_of
from ascend_serving.engine.pool import Pool
from ascend_serving.engine.translate import describe_engine, make_job, refusal_reason
from ascend_serving.scheduler.job import Job
from ascend_serving.scheduler.policy import Plan, Policy

Steerable: Any = seams.steerable_scheduler()
status.install()


class AscendScheduler(Steerable):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        launch = launch_of(self.vllm_config)
        if launch is None or launch.policy is None:
            raise LaunchError(
                'Select our scheduler with "ascend_scheduler_config": {"enabled": true}.'
            )
        # `policy` is vLLM's own attribute.
        self.planner = Policy(launch.policy, describe_engine(self), cache=self)
        self.max_num_scheduled_tokens = self.planner.settings.step_tokens
        self.waiting: Any = Pool(self._on_waiting)
        self.rejected: Counter[str] = Counter()
        self._jobs: dict[str, Job] = {}
        self._last_scheduled = time.monotonic()

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        now = self._last_scheduled = time.monotonic()
        self._release_unblocked()
        output = self._schedule_within(self.planner.plan(now), *args, **kwargs)

        jobs = self._jobs
        for data in output.scheduled_new_reqs:  # vLLM may have found more cached than we did
            jobs[data.req_id].computed = data.num_computed_tokens
        for request_id in output.scheduled_cached_reqs.resumed_req_ids:
            computed = self.requests[request_id].num_computed_tokens
            jobs[request_id].computed = computed - output.num_scheduled_tokens[request_id]
        self.planner.started({jobs[i]: n for i, n in output.num_scheduled_tokens.items()}, now)
        return output

    def _schedule_within(self, plan: Plan, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self.grants = {job.id: 0 for job in self.planner.prefilling}
        self.grants.update((job.id, tokens) for job, tokens in plan.grants.items())
        self.default_grant = None if plan.decodes else 0

        pool, blocked = self.waiting, self.skipped_waiting  # type: ignore[has-type]
        offered = [request for job in plan.grants if (request := pool.take(job.id))]
        self.waiting, self.skipped_waiting = FCFSRequestQueue(offered), FCFSRequestQueue()
        try:
            return super().schedule(*args, **kwargs)
        finally:
            left, skipped = self.waiting, self.skipped_waiting
            self.waiting, self.skipped_waiting = pool, blocked
            for request in left:
                if request in offered:
                    pool.put_back(request)
                else:  # preempted just now
                    pool.add_request(request)
            for request in skipped:
                self.planner.withdrawn(self._jobs[request.request_id])
                blocked.add_request(request)

    def _release_unblocked(self) -> None:
        if ready := [request for request in self.skipped_waiting if self.is_ready(request)]:
            self.skipped_waiting.remove_requests(ready)
            for request in ready:
                self.waiting.add_request(request)

    def _on_waiting(self, request: Request) -> None:
        job = self._jobs.get(request.request_id)
        if job is None:
            self.requests[request.request_id] = request  # vLLM enqueues first, but we look it up
            job = self._jobs[request.request_id] = make_job(
                request, self.planner.settings.target, self._arrival(request), self.max_model_len
            )
            self.planner.arrived(job)
            return
        preempted = job.admitted and request.status == RequestStatus.PREEMPTED
        job.prefill = request.num_tokens
        job.computed = request.num_computed_tokens
        job.generated = request.num_output_tokens
        job.admitted = job.computed > 0  # its KV came from elsewhere, and holds blocks
        self.planner.returned(job, preempted)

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
                if not job.admitted:  # preempted with this token in flight
                    job.prefill = self.requests[job.id].num_tokens
                elif (accepted_drafts := len(output.new_token_ids) - 1) > 0:
                    job.generated += accepted_drafts
                    job.computed += accepted_drafts
        for request in self.skipped_waiting:  # a streaming session that awaits more input
            if job := jobs.get(request.request_id):
                self.planner.withdrawn(job)

    def _shed(self, outputs: dict[int, EngineCoreOutputs], now: float) -> None:
        for shed in self.planner.take_shed(now):
            # vLLM sends no output for a request that it is told to finish.
            for _, client in self.finish_requests(shed.job.id, RequestStatus.FINISHED_ERROR):
                self.rejected[shed.refusal.value] += 1
                outputs.setdefault(client, EngineCoreOutputs()).outputs.append(
                    EngineCoreOutput(
                        shed.job.id,
                        new_token_ids=[],
                        finish_reason=FinishReason.ERROR,
                        stop_reason=refusal_reason(shed.refusal),
                    )
                )

    def on_freed(self, request: Request) -> None:
        if job := self._jobs.pop(request.request_id, None):
            if request.status in (
                RequestStatus.FINISHED_STOPPED,
                RequestStatus.FINISHED_LENGTH_CAPPED,
            ):
                self.planner.completed(job, request.num_output_tokens)
            else:
                self.planner.withdrawn(job)

    # The policy's view of the KV cache.

    def free_blocks(self) -> int:
        return self.kv_cache_manager.block_pool.get_num_free_blocks()

    def lookup(self, job: Job) -> tuple[int, int]:
        groups, tokens = self.cached_prefix(self.requests[job.id])
        return tokens, sum(block.ref_cnt > 0 for blocks in groups for block in blocks)
