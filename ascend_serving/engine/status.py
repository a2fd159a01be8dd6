"""The way from the engine process to the API process: `SchedulerStats` has no field for plugins.

The API process calls an added `EngineCore` method, which runs between steps.
"""

from typing import Any

METHOD = "ascend_serving_status"


def install() -> None:
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, METHOD, _status)


def _status(core: Any, with_steps: bool) -> dict[str, Any]:
    scheduler = core.scheduler
    policy = scheduler.planner
    waiting = {reason.value: count for reason, count in policy.waiting_reasons().items()}
    status = {
        "waiting": waiting | {"input": len(scheduler.skipped_waiting)},
        "queued_tokens": policy.backlog.tokens,
        "rejected": dict(scheduler.rejected),
    }
    if with_steps:
        status["kv_tokens"] = scheduler.kv_cache_config.num_blocks * scheduler.block_size
        status["overlapped"] = bool(scheduler.scheduler_config.async_scheduling)
        status["block_size"] = scheduler.block_size
        status["steps"] = [
            sample.work._asdict() | {"predicted": sample.predicted, "seconds": sample.seconds}
            for sample in policy.timeline.samples
        ]
    return status


async def read_status(engine_client: Any, with_steps: bool = False) -> dict[str, Any]:
    """Under data parallelism this is the first engine's answer alone."""
    return await engine_client.engine_core.call_utility_async(METHOD, with_steps)
