"""Between vLLM's `EngineArgs` and our launch rules: read the line, then write what was derived."""

import copy
import os
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from ascend_serving.config.launch.line import DRAFT_TABLE, LaunchLine
from ascend_serving.config.launch.resolve import Launch
from ascend_serving.config.launch.scheduler_choice import OUR_SCHEDULER
from ascend_serving.config.modelarts import ascend_keys
from ascend_serving.config.schema import is_ours
from ascend_serving.config.sources.api_keys import read_tenant_keys
from ascend_serving.config.sources.emulation import EMULATED_HOST
from ascend_serving.engine.compat import ascend
from ascend_serving.engine.compat.launch import captures_full_batch, graph_sizes, policy_flags
from ascend_serving.engine.launch.checkpoint import read_model
from ascend_serving.ops.device import Device

NPU_BLOCK_SIZE = 128
# vLLM's default budget and seats for a server on a card under 70 GiB, for checking from elsewhere.
ACCELERATOR_DEFAULTS = (2048, 256)


def read_line(args: Any, device: Device, usage: UsageContext | None) -> LaunchLine:
    model, drafts = read_model(args)
    default_budget, default_seats = _batch_defaults(args, device, usage)
    config = args.additional_config
    scheduler_cls, transfer = args.scheduler_cls, args.kv_transfer_config
    return LaunchLine(
        model=model,
        device=device,
        additional_config=config,
        default_budget=default_budget,
        default_seats=default_seats,
        budget=args.max_num_batched_tokens,
        seats=args.max_num_seqs,
        decode_tokens=1 + drafts,
        draft_table=bool((args.speculative_config or {}).get(DRAFT_TABLE)),
        prefix_caching=args.enable_prefix_caching,
        chunked_prefill_flag=args.enable_chunked_prefill,
        kv_cache_dtype=args.kv_cache_dtype,
        scheduler_cls=scheduler_cls and str(scheduler_cls),
        scheduling_policy=args.scheduling_policy,
        scheduler_flags=tuple(
            "--" + name.replace("_", "-")
            for name, default in policy_flags(args).items()
            if getattr(args, name) != default
        ),
        old_flags=getattr(args, "old_flags", {}),
        key_tenants=tuple(dict.fromkeys(read_tenant_keys().values())),
        serves_http=usage is UsageContext.OPENAI_API_SERVER,
        enforce_eager=args.enforce_eager,
        launch_blocking=os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1",
        graph_mode_flag=_graph_mode_flag(args),
        graph_sizes=graph_sizes(args, 1 + drafts),
        captures_full_batch=captures_full_batch(),
        fine_graph_sizes=args.performance_mode == "interactivity",
        tensor_parallel=args.tensor_parallel_size,
        pipeline_parallel=args.pipeline_parallel_size,
        context_parallel=args.decode_context_parallel_size * args.prefill_context_parallel_size > 1,
        data_parallel=args.data_parallel_size > 1,
        cards_on_host=_cards_on_host(args),
        kv_connector=bool(transfer or args.kv_offloading_size),
        emulates_host=bool(transfer) and transfer.kv_connector == EMULATED_HOST,
        kv_role=transfer and transfer.kv_role,
        is_310p=ascend.is_310p(),
        flashcomm2=ascend.asks_for_flashcomm2(config),
        rejected_keys=ascend.rejected(
            ascend_keys.keys_without_effect(config) + ascend_keys.removed_keys(config)
        ),
    )


def _cards_on_host(args: Any) -> int:
    rank = args.tensor_parallel_size * args.pipeline_parallel_size
    local = args.data_parallel_size_local
    return max(1, rank * local if local else rank * args.data_parallel_size // args.nnodes)


def _batch_defaults(args: Any, device: Device, usage: UsageContext | None) -> tuple[int, int]:
    budget, seats = ACCELERATOR_DEFAULTS
    if device.value == current_platform.device_type:
        budgets, all_seats = args.get_batch_defaults(
            args.tensor_parallel_size * args.pipeline_parallel_size
        )
        context = usage if usage in budgets else UsageContext.OPENAI_API_SERVER
        budget, seats = budgets[context], all_seats[context]
    scale = 2 if args.performance_mode == "throughput" else 1
    return budget * scale, seats * scale


def _graph_mode_flag(args: Any) -> str | None:
    compilation = args.compilation_config
    if isinstance(compilation.cudagraph_mode, CUDAGraphMode):
        return compilation.cudagraph_mode.name
    return "NONE" if compilation.mode == 0 or args.optimization_level == 0 else None


def apply_launch(args: Any, line: LaunchLine, launch: Launch) -> Any:
    """A copy of `args` that makes vLLM do what was resolved, with our keys taken out."""
    args = copy.copy(args)
    kept = ascend_keys.without(args.additional_config, line.rejected_keys)
    args.additional_config = {k: v for k, v in kept.items() if not is_ours(k)}
    args.enable_prefix_caching = launch.prefix_caching
    if launch.graph.asked and launch.graph.name is None and line.launch_blocking:
        args.enforce_eager = True  # vllm-ascend would refuse to start
    if launch.graph.sizes:
        args.cudagraph_capture_sizes = list(launch.graph.sizes)
        args.max_num_seqs = launch.seats
    if launch.swap_bytes:
        args.kv_transfer_config = ascend.swap_connector(launch.swap_bytes)
    if launch.policy is None:
        return args

    args.scheduler_cls = OUR_SCHEDULER
    # Under `priority`, vLLM's queue is a heap that would ignore our order.
    args.scheduling_policy = "fcfs"
    # Turning vLLM's own chunking off gives wrong output on MLA models, so ours is only a policy.
    args.enable_chunked_prefill = None
    args.max_num_seqs = launch.seats
    args.max_num_batched_tokens = launch.buffer_tokens
    vars(args).update(policy_flags(args))
    if line.has_unsafe_draft_table:  # left in, it would decide which graphs are captured
        args.speculative_config = args.speculative_config | {DRAFT_TABLE: None}
    # vllm-ascend picks the block size, except where vLLM neither chunks nor caches prefixes.
    picked = line.model.can_chunk or line.caches_prefixes(launch.prefix_caching)
    if line.device is Device.NPU and args.block_size is None and not picked:
        args.block_size = NPU_BLOCK_SIZE
    return args
