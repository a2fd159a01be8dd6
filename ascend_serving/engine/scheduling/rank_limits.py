"""An engine's part in keeping quotas and queue limits over all data-parallel ranks.

It reports its load to the first API process, and takes places and refusals from there.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from ascend_serving.engine.protocol import Orders, QueuedRequest
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.job import Job
from ascend_serving.scheduler.policy import Policy


def share_limits(core: Any, ranks: int, orders: list[Any]) -> Any:
    places, recalled, refusals = Orders(*orders)
    policy: Policy = core.scheduler.planner
    policy.quotas.grant(ranks, places, recalled)
    if refusals:  # one that has started since it was listed is left alone
        for job in [job for job in _queued(policy) if job.id in refusals]:
            policy.refuse(job, Refusal(refusals[job.id]))
    lengths = {tenant: len(jobs) for tenant, jobs in policy.backlog.by_tenant.items()}
    limited = {t: n for t, n in lengths.items() if policy.settings.tenant(t).max_queued < math.inf}
    held = {name: tuple(each) for name, each in policy.quotas.places(time.monotonic()).items()}
    return held, sum(lengths.values()), policy.backlog.tokens, limited


def list_queue(core: Any) -> Any:
    now = time.monotonic()
    return [
        tuple(
            QueuedRequest(j.id, j.tenant, j.call, j.urgency, j.promoted, j.prefill, now - j.arrival)
        )
        for j in _queued(core.scheduler.planner)
    ]


def _queued(policy: Policy) -> Iterator[Job]:
    return (job for jobs in policy.backlog.by_tenant.values() for job in jobs if not job.warm_up)
