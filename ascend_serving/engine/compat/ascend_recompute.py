"""Run our scheduler on top of vllm-ascend's recompute scheduler.

That keeps prefill off a decode node: a preempted request is offloaded, or sent back to a prefill
node. The ranks rely on it to skip an all-reduce, and may hang if one of them runs a prefill.
"""

import functools
from typing import Any

from ascend_serving.config.launch.scheduler_choice import OUR_SCHEDULER
from ascend_serving.engine.compat.ascend import on_npu
from ascend_serving.engine.compat.recording import SCHEDULER_CLASS
from ascend_serving.engine.compat.symbol import Symbol

_MODULE = "vllm_ascend.core.recompute_scheduler"
_CLASSES = (f"{_MODULE}.RecomputeScheduler", f"{_MODULE}.AsyncRecomputeScheduler")
CONFIGURE = Symbol("vllm_ascend.platform:NPUPlatform.check_and_update_config(cls, vllm_config)")
CONFIG = Symbol(f"{_MODULE}:RecomputeSchedulerConfig")
SCHEDULER = Symbol(f"{_MODULE}:AsyncRecomputeScheduler")
SENT_BACK = Symbol(f"{_MODULE}:RecomputeSchedulerOutput.recomputed_reqs")


def install() -> None:
    if on_npu():
        CONFIGURE.wrap(_keep_ours)
        SCHEDULER_CLASS.wrap(_scheduler_class)


def _keep_ours(original: Any, platform: Any, vllm_config: Any) -> None:
    """It builds the scheduler's section anew, in every process that checks the config."""
    before = vllm_config.scheduler_config
    original(platform, vllm_config)
    after = vllm_config.scheduler_config
    vars(after).update({k: v for k, v in vars(before).items() if k.startswith("ascend_serving")})
    if before.scheduler_cls == OUR_SCHEDULER and after.scheduler_cls in _CLASSES:
        after.scheduler_cls = OUR_SCHEDULER


def _scheduler_class(original: Any, config: Any) -> Any:
    on_top = config.scheduler_cls == OUR_SCHEDULER and isinstance(config, CONFIG.get())
    return _on_top(original(config)) if on_top else original(config)


@functools.cache
def _on_top(ours: Any) -> Any:
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.request import RequestStatus

    theirs: Any = SCHEDULER.get()

    class OnRecomputeScheduler(ours, theirs):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._sent_back: list[Any] = []

        @property
        def may_displace(self) -> bool:
            """With fine-grained tensor parallelism, a prefill node's KV would lose precision."""
            return not self.vllm_config.additional_config.get("finegrained_tp_config")

        def displace(self, request: Any, now: float) -> None:
            """It is not offloaded, since a step in flight may still write its blocks."""
            if request.resumable:  # a proxy cannot send a stream of inputs again
                super().displace(request, now)
                return
            self.release(request)
            self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            self._sent_back.append(request)

        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            output = super().schedule(*args, **kwargs)
            # vllm-ascend 0.23 never ends those that it sends back, so each would keep its seat.
            if ids := [each.request_id for each in output.recomputed_reqs or ()]:
                self.finish_requests(ids, RequestStatus.FINISHED_ABORTED)
            return output

        def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
            outputs = super().update_from_output(*args, **kwargs)
            while self._sent_back:
                request = self._sent_back.pop()
                output = EngineCoreOutput(
                    request.request_id,
                    [],
                    finish_reason=FinishReason.STOP,
                    stop_reason="recomputed",
                )
                outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
            return outputs

    return OnRecomputeScheduler
