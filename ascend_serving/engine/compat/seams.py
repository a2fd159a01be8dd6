"""Every private vLLM name that we use or replace, and the check that they are all still there."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

from ascend_serving.config.errors import LaunchError
from ascend_serving.ops.device import installed_version

_SCHEDULER = "vllm.v1.core.sched.scheduler"
_PRIVATE_NAMES = {
    _SCHEDULER: (
        "Scheduler._mamba_block_aligned_split",
        "Scheduler._is_blocked_waiting_status",
        "Scheduler._try_promote_blocked_waiting_request",
        "Scheduler._update_after_schedule",
        "Scheduler._update_request_with_output",
        "Scheduler._free_request",
        "Scheduler._preempt_request",
        "Scheduler._try_schedule_encoder_inputs",
    ),
    "vllm.v1.engine.core_client": ("AsyncMPClient._call_utility_async",),
    "vllm.v1.core.kv_cache_coordinator": ("KVCacheCoordinator.find_longest_cache_hit",),
    "vllm.v1.engine.input_processor": ("InputProcessor._validate_params",),
}


def check(private_names: Mapping[str, tuple[str, ...]] = _PRIVATE_NAMES) -> None:
    missing = []
    for module, names in private_names.items():
        for name in names:
            try:
                attrgetter(name)(import_module(module))
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    refuse_if_missing(missing)


def refuse_if_missing(missing: list[str]) -> None:
    if missing:
        raise LaunchError(
            f"vLLM {installed_version('vllm')} lacks {', '.join(missing)}, which ascend-serving "
            "relies on. Install vLLM 0.23."
        )


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method or function with the decorated one, which gets the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        declared = vars(owner)[name]
        original = getattr(declared, "__func__", declared)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        kind: Any = type(declared)
        setattr(owner, name, method if declared is original else kind(method))

    return install


def on_request_params(validate: Callable[[Any, Any], None]) -> None:
    """Call `validate(vllm_config, params)` on every request, before it reaches the engine."""
    from vllm.v1.engine.input_processor import InputProcessor

    @wrap(InputProcessor, "_validate_params")
    def _(original: Any, processor: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        validate(processor.vllm_config, params)
        original(processor, params, *args, **kwargs)


async def call_every_engine(client: Any, method: str, *args: Any) -> list[Any]:
    """vLLM's own call returns only the first data-parallel engine's answer."""
    calls = [client._call_utility_async(method, *args, engine=e) for e in client.core_engines]
    return await asyncio.gather(*calls)


def response_not_found(serving: Any, response_id: str) -> Any:
    """The Responses API's own 404, so that another's id cannot be told from an unknown one."""
    return serving._make_not_found_error(response_id)


def option(parser: Any, flag: str) -> Any:
    """The argparse action behind one of vLLM's flags."""
    return parser._option_string_actions[flag]


def layer_forward(layer: Any) -> Callable[..., Any]:
    """The implementation that a vLLM `CustomOp` layer chose for this platform."""
    return layer._forward_method


def set_layer_forward(layer: Any, forward: Callable[..., Any]) -> None:
    layer._forward_method = forward


def define_cpu_kernels(map_slots: Callable[..., None]) -> torch.library.Library:
    """Stand in for the two C++ ops that vLLM's CPU worker calls. Keep the result alive."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    library.define(
        "compute_slot_mapping_kernel_impl"
        "(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int block_size) -> ()"
    )
    library.impl("compute_slot_mapping_kernel_impl", map_slots, "CPU")
    return library


def inspect_models_in_process() -> None:
    """vLLM reads a new model class in a child process, only to keep CUDA uninitialised."""
    import_module("vllm.model_executor.models.registry").__dict__.update(
        _run_in_subprocess=lambda inspect: inspect()
    )
