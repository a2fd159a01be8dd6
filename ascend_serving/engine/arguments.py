"""Between vLLM's `EngineArgs` and our launch rules: read the line, then write what was derived."""

import copy
import dataclasses
import os
from functools import partial
from typing import Any

from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch import Launch
from ascend_serving.config.line import Line, Model
from ascend_serving.config.schema import is_ours
from ascend_serving.config.toggle import OUR_SCHEDULER
from ascend_serving.engine.chat_prefix import chat_prefix
from ascend_serving.ops.device import Device

NPU_BLOCK_SIZE = 128
# vLLM's default budget and seats for a server on a card under 70 GiB, for checking from elsewhere.
ACCELERATOR_DEFAULTS = (2048, 256)
_ASCEND_QUANT_FILE = "quant_model_description.json"
_SCHEDULER_FLAGS = (
    "long_prefill_token_threshold",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
)


def read_line(args: Any, device: Device, usage: UsageContext | None) -> Line:
    model_config = _model_config(args)
    default_budget, default_seats = _batch_defaults(args, device, usage)
    compilation = args.compilation_config
    scheduler_cls = args.scheduler_cls
    return Line(
        model=_describe_model(args, model_config),
        device=device,
        additional_config=args.additional_config,
        default_budget=default_budget,
        default_seats=default_seats,
        budget=args.max_num_batched_tokens,
        seats=args.max_num_seqs,
        decode_tokens=1 + int((args.speculative_config or {}).get("num_speculative_tokens") or 0),
        prefix_caching=args.enable_prefix_caching,
        chunked_prefill_flag=args.enable_chunked_prefill,
        kv_cache_dtype=args.kv_cache_dtype,
        scheduler_cls=scheduler_cls and str(scheduler_cls),
        scheduling_policy=args.scheduling_policy,
        scheduler_flags=tuple(
            "--" + name.replace("_", "-")
            for name in _SCHEDULER_FLAGS
            if getattr(args, name) != getattr(type(args), name)
        ),
        old_flags=getattr(args, "old_flags", {}),
        serves_http=usage is UsageContext.OPENAI_API_SERVER,
        enforce_eager=args.enforce_eager,
        launch_blocking=os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1",
        graph_mode_flag=_graph_mode_flag(args),
        graph_sizes_flag=any(
            (
                args.cudagraph_capture_sizes,
                args.max_cudagraph_capture_size,
                compilation.cudagraph_capture_sizes,
                compilation.max_cudagraph_capture_size,
            )
        ),
        parallel_groups=(args.tensor_parallel_size > 1) + (args.data_parallel_size > 1),
        cards=args.tensor_parallel_size * args.pipeline_parallel_size,
        data_parallel=args.data_parallel_size > 1,
        kv_connector=bool(args.kv_transfer_config or args.kv_offloading_size),
    )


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


def _model_config(args: Any) -> Any:
    try:
        # Only vllm-ascend knows its quantisation method, and the rules do not depend on it.
        plain = copy.copy(args)
        if plain.quantization == "ascend":
            plain.quantization = None
        return plain.create_model_config()
    except (OSError, ValueError) as error:
        raise LaunchError(f"The model {args.model} cannot be set up: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """vLLM's own refusal, without pydantic's wrapping."""
    details = error.errors() if hasattr(error, "errors") else [{"msg": str(error)}]
    return " ".join(detail["msg"].removeprefix("Value error, ") for detail in details)


def _describe_model(args: Any, config: Any) -> Model:
    return Model(
        name=args.model,
        family=config.hf_config.model_type,
        max_length=config.max_model_len,
        layers=config.get_total_num_hidden_layers(),
        kv_quantised_by=_kv_quantised_by(args, config),
        can_chunk=config.is_chunked_prefill_supported
        and not (args.disable_chunked_mm_input or config.is_mm_prefix_lm),
        caches_prefixes=config.is_prefix_caching_supported,
        multimodal=config.is_multimodal_model,
        mixture_of_experts=config.is_moe,
        render=None if args.skip_tokenizer_init else partial(chat_prefix, args, config),
    )


def _kv_quantised_by(args: Any, config: Any) -> str | None:
    try:
        description = get_hf_file_to_dict(_ASCEND_QUANT_FILE, config.model, args.revision) or {}
    except ValueError as error:
        raise LaunchError(f"{_ASCEND_QUANT_FILE} is damaged ({error}). Fetch it again.") from None
    for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"):
        if kind := description.get(key):
            return f'"{key}": "{kind}" in {_ASCEND_QUANT_FILE}'
    quantisation = getattr(config.hf_config, "quantization_config", None) or {}
    if resolve_kv_cache_dtype_string("auto", config) != "auto" or quantisation.get(
        "kv_cache_scheme"
    ):
        return "quantization_config in config.json"
    return None


def _graph_mode_flag(args: Any) -> str | None:
    compilation = args.compilation_config
    if compilation.cudagraph_mode is not None:
        return CUDAGraphMode(compilation.cudagraph_mode).name
    return "NONE" if compilation.mode == 0 or args.optimization_level == 0 else None


def apply_launch(args: Any, line: Line, launch: Launch) -> Any:
    """A copy of `args` that makes vLLM do what was resolved, with our keys taken out."""
    args = copy.copy(args)
    args.additional_config = {k: v for k, v in args.additional_config.items() if not is_ours(k)}
    args.enable_prefix_caching = launch.prefix_caching
    if launch.graph.asked and launch.graph.name is None and line.launch_blocking:
        args.enforce_eager = True  # vllm-ascend would refuse to start
    if launch.graph.sizes:
        args.cudagraph_capture_sizes = list(launch.graph.sizes)
        args.max_num_seqs = launch.seats
    if launch.swap_bytes:
        args.kv_transfer_config = KVTransferConfig(
            kv_connector="SimpleCPUOffloadConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": launch.swap_bytes},
        )
    if (policy := launch.policy) is None:
        return args

    args.scheduler_cls = OUR_SCHEDULER
    # Under `priority`, vLLM's queue is a heap that would ignore our order.
    args.scheduling_policy = "fcfs"
    # Turning vLLM's own chunking off gives wrong output on MLA models, so ours is only a policy.
    args.enable_chunked_prefill = None
    args.max_num_seqs = launch.seats
    # Buffers are sized to this, at the KV cache's expense. So is a multimodal encoder's cache.
    step_tokens = launch.budget if line.model.multimodal else policy.step_tokens
    args.max_num_batched_tokens = max(step_tokens, launch.seats * line.decode_tokens)
    for field in dataclasses.fields(args):
        if field.name in _SCHEDULER_FLAGS:
            setattr(args, field.name, field.default)
    if line.device is Device.NPU and args.block_size is None:
        args.block_size = NPU_BLOCK_SIZE
    return args
