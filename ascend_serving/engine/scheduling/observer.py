"""While requests are recorded, watch the engine's scheduler from outside, and change nothing.

Of vLLM's own scheduler we time the steps, for `profile`. Of ours we note why requests wait.
"""

import time
from collections import defaultdict, deque
from itertools import chain
from typing import Any

from ascend_serving.config.sources.request_log import request_log_path
from ascend_serving.engine.compat.recording import SCHEDULER_CLASS
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.engine.protocol import note_wait
from ascend_serving.engine.scheduling import status
from ascend_serving.scheduler.cost.model import Work

_STEPS_KEPT = 2048
# The queue is looked at less often as it grows, so that looking takes a bounded part of the time.
_SECONDS_PER_JOB_LOOKED_AT = 200e-6


def install() -> None:
    if request_log_path():
        SCHEDULER_CLASS.wrap(lambda original, config: observed(original(config)))


def observed(base: Any) -> Any:
    status.serve_steps()

    class Observed(base):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.observer = Waits(self) if policy_of(self.vllm_config) else StepTimes(self)

        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            now = time.monotonic()
            step = super().schedule(*args, **kwargs)
            self.observer.started(step, now)
            return step

        def update_from_output(self, step: Any, *args: Any, **kwargs: Any) -> Any:
            now = time.monotonic()
            outputs = super().update_from_output(step, *args, **kwargs)
            self.observer.finished(step, outputs, now)
            return outputs

    return Observed


class StepTimes:
    """Times each step from the end of the one before, which also holds when steps overlap."""

    def __init__(self, scheduler: Any) -> None:
        self.steps: deque[tuple[Work, float]] = deque(maxlen=_STEPS_KEPT)
        self._scheduler = scheduler
        self._in_flight: dict[int, Work] = {}
        self._busy_since = 0.0

    def started(self, step: Any, now: float) -> None:
        work, decodes, context = Work(), 0, 0
        for request_id, tokens in step.num_scheduled_tokens.items():
            request = self._scheduler.requests[request_id]
            before = request.num_computed_tokens - tokens
            if before >= request.num_prompt_tokens and before >= request.num_tokens - 1:
                decodes, context = decodes + tokens, context + before + tokens
            else:
                work = work.with_chunk(before, tokens)
        if not (self._in_flight or decodes):  # the engine may have been idle
            self._busy_since = now
        self._in_flight[id(step)] = work._replace(
            decodes=work.decodes + decodes, context=work.context + context
        )

    def finished(self, step: Any, outputs: Any, now: float) -> None:
        work = self._in_flight.pop(id(step), Work())
        if work.tokens:
            self.steps.append((work, now - self._busy_since))
        self._busy_since = now


class Waits:
    """Sends with each request's first output the reason that it waited longest for."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._seconds: dict[str, defaultdict[str, float]] = {}
        self._reasons: dict[str, str] = {}  # as last seen
        self._looked_at = self._next_look = 0.0

    def started(self, step: Any, now: float) -> None:
        if now < self._next_look:
            return
        policy, requests = self._scheduler.planner, self._scheduler.requests
        self._seconds = {id_: each for id_, each in self._seconds.items() if id_ in requests}
        for request_id, reason in self._reasons.items():
            self._seconds.setdefault(request_id, defaultdict(float))[reason] += (
                now - self._looked_at
            )
        self._reasons = {
            job.id: policy.reason(job).value
            for job in chain(policy.waiting, policy.prefilling)
            if job.first_token_at is None
        }
        self._looked_at = now
        self._next_look = now + len(self._reasons) * _SECONDS_PER_JOB_LOOKED_AT

    def finished(self, step: Any, outputs: Any, now: float) -> None:
        if not (self._seconds or self._reasons):
            return
        for output in chain.from_iterable(batch.outputs for batch in outputs.values()):
            last = self._reasons.pop(output.request_id, None)
            seconds = self._seconds.pop(output.request_id, None)
            if reason := max(seconds, key=seconds.__getitem__) if seconds else last:
                note_wait(output, reason)
