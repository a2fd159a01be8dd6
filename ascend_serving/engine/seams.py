"""Every private vLLM name that we use or replace, and the check that they are all still there."""

import asyncio
import functools
from collections.abc import Callable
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
        "Scheduler._build_kv_connector_meta",
    ),
    "vllm.v1.engine.core_client": ("AsyncMPClient._call_utility_async",),
    "vllm.v1.core.kv_cache_coordinator": ("KVCacheCoordinator.find_longest_cache_hit",),
    "vllm.v1.engine.input_processor": ("InputProcessor._validate_params",),
}
_SCHEDULER_ATTRIBUTES = ("need_mamba_block_aligned_split", "waiting", "skipped_waiting")


def check() -> None:
    missing = []
    for module, names in _PRIVATE_NAMES.items():
        for name in names:
            try:
                attrgetter(name)(import_module(module))
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    _refuse(missing)


def _refuse(missing: list[str]) -> None:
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


def steerable_scheduler() -> Any:
    """vLLM's scheduler with its private hooks under public names.

    A function, because vllm-ascend rebinds the base class while plugins load.
    """
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    class Steerable(AsyncScheduler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            _refuse([f"Scheduler.{n}" for n in _SCHEDULER_ATTRIBUTES if not hasattr(self, n)])
            self._aligns_to_blocks: bool = self.need_mamba_block_aligned_split  # type: ignore[has-type]
            self.need_mamba_block_aligned_split = True
            # Without overlap, these runners expect real tokens where the base puts placeholders.
            self._no_placeholders = not self.scheduler_config.async_scheduling and bool(
                self.num_spec_tokens or self.use_pp
            )
            # Tokens by request id, and what any other request gets: None for all that it asks.
            self.grants: dict[str, int] = {}
            self.default_grant: int | None = None
            self._displaced: set[str] = set()

        def on_freed(self, request: Any) -> None:
            raise NotImplementedError

        def on_preempting(self, request: Any) -> None:
            raise NotImplementedError

        def is_ready(self, request: Any) -> bool:
            """Whether a request is past waiting for its grammar, remote KV or more input."""
            blocked = self._is_blocked_waiting_status(request.status)
            return not blocked or self._try_promote_blocked_waiting_request(request)

        def displace(self, request: Any, now: float) -> None:
            """Preempt a request ahead of `schedule()`, whose output will report it."""
            self.running.remove(request)
            self._displaced.add(request.request_id)
            self._preempt_request(request, now)

        def was_displaced(self, request: Any) -> bool:
            return request.request_id in self._displaced

        def _build_kv_connector_meta(self, connector: Any, output: Any) -> Any:
            output.preempted_req_ids |= self._displaced
            return super()._build_kv_connector_meta(connector, output)

        def cached_prefix(self, request: Any) -> tuple[Any, int]:
            """Like `get_computed_blocks`, but it leaves the hit-rate statistics alone."""
            manager = self.kv_cache_manager
            if not manager.enable_caching or request.skip_reading_prefix_cache:
                return (), 0
            return manager.coordinator.find_longest_cache_hit(
                request.block_hashes, request.num_tokens - 1
            )

        def _mamba_block_aligned_split(self, request: Any, tokens: int, *cached: int) -> int:
            grant = self.grants.get(request.request_id, self.default_grant)
            if not self._aligns_to_blocks:
                return tokens if grant is None or tokens < grant else grant
            if grant is not None:
                # Less than a block would be rounded down to nothing, for ever.
                tokens = min(tokens, grant and max(grant, self.cache_config.block_size))
            return super()._mamba_block_aligned_split(request, tokens, *cached)

        def _preempt_request(self, request: Any, *args: Any) -> None:
            self.on_preempting(request)
            super()._preempt_request(request, *args)

        def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            self.on_freed(request)
            return super()._free_request(request, *args, **kwargs)

        def _update_after_schedule(self, output: Any) -> None:
            output.preempted_req_ids |= self._displaced
            self._displaced.clear()
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            base._update_after_schedule(output)

        def _update_request_with_output(self, request: Any, token_ids: list[int]) -> Any:
            base: Any = super(AsyncScheduler, self) if self._no_placeholders else super()
            return base._update_request_with_output(request, token_ids)

    return Steerable
