"""The loop of vLLM's data-parallel engines, which step together where the model has experts."""

from collections.abc import Callable
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_ENGINE = "vllm.v1.engine.core:DPEngineCoreProc"
END_OF_TURN = Symbol(f"{_ENGINE}._has_global_unfinished_reqs(self, local_unfinished)")
TURN = Symbol(f"{_ENGINE}.step_counter")
_SYNC_INTERVAL = Symbol("vllm.config:ParallelConfig.dp_sync_interval", since="0.30")
_FAULT_TOLERANCE = Symbol("vllm.config:ParallelConfig.enable_fault_tolerance", since="0.30")
_ELASTIC = Symbol("vllm.config:ParallelConfig.enable_elastic_ep")
# This sets the engine's `dp_group` and `dp_store`.
JOIN = Symbol(f"{_ENGINE}._init_data_parallel(self, vllm_config)")


def after_each_turn(start: Callable[[Any], Callable[[], None]]) -> None:
    """`start` gets the engine before vLLM's first all-reduce, and returns what to call.

    A turn has a real batch or a dummy one. All ranks have the same number of turns, whether they
    are idle, pausing or asleep: vLLM counts on that for its own all-reduce.
    """

    def end_of_turn(original: Callable[..., bool], core: Any, *args: Any, **kwargs: Any) -> bool:
        if not hasattr(core, "ascend_serving_end_turn"):
            core.ascend_serving_end_turn = start(core)
        unfinished = original(core, *args, **kwargs)
        core.ascend_serving_end_turn()
        return unfinished

    END_OF_TURN.wrap(end_of_turn)


def sync_interval(config: Any) -> int:
    """In one turn of this many, the ranks ask each other whether any has a request left."""
    return _SYNC_INTERVAL.read(config.parallel_config, 32)


def has_just_synced(core: Any) -> bool:
    """Whether every rank has come to the end of this turn."""
    return core.step_counter % sync_interval(core.vllm_config) == 0


def regrouping_flag(config: Any) -> str | None:
    """The flag under which ranks may leave or join while the others run."""
    parallel = config.parallel_config
    if _ELASTIC.read(parallel, False):
        return "--enable-elastic-ep"
    if _FAULT_TOLERANCE.read(parallel, False):
        return "--enable-fault-tolerance"
    return None
