"""What an engine reports of its scheduler: `SchedulerStats` has no field for plugins."""

import multiprocessing
import os
import signal
import statistics
import threading
import time
from dataclasses import asdict
from itertools import islice
from typing import Any

from ascend_serving.engine.compat.recording import add_engine_method
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.engine.protocol import STATUS, STEPS

_REQUESTS_LISTED = 20
_RECENT_STEPS = 64


def install() -> None:
    add_engine_method(STATUS, lambda core, tenant, id_: describe(core.scheduler, tenant, id_))
    serve_steps()
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_stop_after, args=(parent,), daemon=True).start()


def serve_steps() -> None:
    add_engine_method(STEPS, lambda core: describe_steps(core.scheduler))


def _stop_after(parent: Any) -> None:
    """An engine that outlived a killed API process would hold the device for ever."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def describe(scheduler: Any, tenant: str | None = None, request_id: str = "") -> dict[str, Any]:
    """With `tenant`, nothing of other tenants but the totals. Never any prompt text."""
    policy, now = scheduler.planner, time.monotonic()
    waiting = {reason.value: count for reason, count in policy.waiting_reasons().items()}
    recent = list(islice(reversed(policy.timeline.samples), _RECENT_STEPS))
    chunks = [sample.work.prefill for sample in recent if sample.work.prefill]
    listed = (
        job for job in policy.waiting if tenant in (None, job.tenant) and request_id in job.id
    )
    # vLLM keeps requests whose input is not ready in queues of their own.
    not_ready = scheduler.get_request_counts()[1] - len(scheduler.waiting)
    cache = scheduler.cache.figures()
    evicted = cache.get("evicted_tokens", {})
    return {
        "running": len(scheduler.running),
        "waiting": waiting | {"input": waiting.get("input", 0) + not_ready},
        "limit": policy.limit.value if policy.waiting else None,
        "overloaded": policy.bids.overloaded,
        "queued_tokens": policy.backlog.tokens,
        "rejected": dict(scheduler.rejected),
        "kv_usage": scheduler.kv_cache_manager.usage,
        "new_token_ratio": policy.new_token_ratio(),
        "chunk_tokens": statistics.fmean(chunks or [0]),
        "step_predicted_s": statistics.fmean([sample.predicted for sample in recent] or [0]),
        "step_actual_s": statistics.fmean([sample.seconds for sample in recent] or [0]),
        "pins_ready": scheduler.pins.ready,
        "pinned_tokens": scheduler.pins.tokens,
        "retained_tokens": cache.get("retained_tokens", 0),
        "sessions_fit": round(policy.gate.fit, 1),
        "sessions_short_tokens": sum(job.to_compute for job in policy.gate.held),
        "recomputed_s": policy.gate.recomputed,
        "tenants": {
            name: asdict(policy.ledger.of(name)) | {"evicted_tokens": evicted.get(name, 0)}
            for name in dict.fromkeys(["*", *policy.settings.tenants, *policy.ledger.key_holders])
            if tenant in (None, name)
        },
        "requests": [
            {
                "id": job.id,
                "tenant": job.tenant,
                "prompt_tokens": job.prefill,
                "waited_s": now - job.arrival,
                "reason": policy.reason(job).value,
            }
            for job in islice(listed, _REQUESTS_LISTED)
        ],
    }


def describe_steps(scheduler: Any) -> dict[str, Any]:
    if policy_of(scheduler.vllm_config):
        steps = [
            sample.work._asdict() | {"predicted": sample.predicted, "seconds": sample.seconds}
            for sample in scheduler.planner.timeline.samples
        ]
    else:
        steps = [work._asdict() | {"seconds": took} for work, took in scheduler.observer.steps]
    return {
        "kv_tokens": scheduler.kv_cache_config.num_blocks * scheduler.block_size,
        "overlapped": bool(scheduler.scheduler_config.async_scheduling),
        "block_size": scheduler.block_size,
        "tensor_parallel_size": scheduler.parallel_config.tensor_parallel_size,
        "data_parallel_size": scheduler.parallel_config.data_parallel_size,
        "steps": steps,
    }
