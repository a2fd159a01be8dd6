"""What we touch between a launch line and vLLM's config."""

from typing import Any

from ascend_serving.config.launch.line import GraphSizes
from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.compat.versions import is_before

_ARGS = "vllm.engine.arg_utils:EngineArgs"
_PARSER = "vllm.utils.argparse_utils:FlexibleArgumentParser"

ADD_CLI_ARGS = Symbol(f"{_ARGS}.add_cli_args(parser, ...)")
FROM_CLI_ARGS = Symbol(f"{_ARGS}.from_cli_args(cls, args, ...)")
CREATE_ENGINE_CONFIG = Symbol(f"{_ARGS}.create_engine_config(self, usage_context, ...)")
BATCH_DEFAULTS = Symbol(f"{_ARGS}.get_batch_defaults(cls, world_size)")
LOAD_CONFIG_FILE = Symbol(f"{_PARSER}.load_config_file(self, file_path, ...)")
OPTIONS = Symbol(f"{_PARSER}._option_string_actions")
KV_CACHE_CONFIGS = Symbol(
    "vllm.v1.engine.core:plan_kv_cache(vllm_config, ...)",
    "vllm.v1.engine.core:get_kv_cache_configs(vllm_config, ...)",
)
LOAD_CHAT_TEMPLATE = Symbol(
    "vllm.renderers.chat_utils.chat_template:load_chat_template(chat_template)",
    "vllm.renderers.chat_utils:load_chat_template(chat_template)",
    "vllm.entrypoints.chat_utils:load_chat_template(chat_template)",
)
RUST_FRONTEND = Symbol("vllm.envs:VLLM_USE_RUST_FRONTEND")
# We read these with getattr, since a request has either kind. Only the check would see a rename.
REQUEST_FIELDS = (
    *(
        Symbol(f"vllm.sampling_params:SamplingParams.{name}")
        for name in ("n", "max_tokens", "bad_words", "extra_args")
    ),
    Symbol("vllm.pooling_params:PoolingParams.extra_kwargs"),
)
ANSWERS_KEPT = Symbol("vllm.config:SpeculativeConfig.suffix_decoding_max_cached_requests")
DIFFUSION = Symbol("vllm.config:VllmConfig.diffusion_config", since="0.30")

# Settings of vLLM's own policy, which ours replaces.
POLICY_FLAGS = (
    Symbol(f"{_ARGS}.long_prefill_token_threshold"),
    Symbol(f"{_ARGS}.long_prefill_token_threshold_adaptive", since="0.35"),
    Symbol(f"{_ARGS}.max_num_partial_prefills", before="0.30"),
    Symbol(f"{_ARGS}.max_long_partial_prefills", before="0.30"),
    Symbol(f"{_ARGS}.cache_aware_admission_window", since="0.35"),
    Symbol(f"{_ARGS}.cache_aware_admission_threshold", since="0.35"),
    Symbol(f"{_ARGS}.enable_prefill_hold", since="0.36"),
    Symbol(f"{_ARGS}.prefill_hold_ttft_weight", since="0.36"),
    Symbol(f"{_ARGS}.prefill_hold_max_wait", since="0.36"),
)
_COMPILATION = "vllm.config:CompilationConfig"
_SIZES_FLAG = Symbol(f"{_ARGS}.cudagraph_capture_sizes")
_LARGEST_FLAG = Symbol(f"{_ARGS}.max_cudagraph_capture_size")
_SIZES = Symbol(f"{_COMPILATION}.cudagraph_capture_sizes")
_LARGEST = Symbol(f"{_COMPILATION}.max_cudagraph_capture_size")
_BATCHES = Symbol(f"{_COMPILATION}.decode_cudagraph_capture_request_sizes", since="0.35")
_LARGEST_BATCH = Symbol(f"{_COMPILATION}.max_decode_cudagraph_capture_requests", since="0.35")
_DECODE_TOKENS = Symbol(f"{_COMPILATION}.max_decode_cudagraph_capture_tokens", since="0.35")
_PREFILL_SIZES = (
    Symbol(f"{_COMPILATION}.prefill_cudagraph_capture_token_sizes", since="0.35"),
    Symbol(f"{_COMPILATION}.max_prefill_cudagraph_capture_tokens", since="0.35"),
)


def graph_sizes(args: Any, decode_tokens: int) -> GraphSizes | None:
    """What the line says of the sizes to capture, in any spelling."""
    keys = args.compilation_config
    tokens = _SIZES_FLAG.read(args, None) or _SIZES.read(keys, None)
    most = _LARGEST_FLAG.read(args, None) or _LARGEST.read(keys, None)
    if (batches := _BATCHES.read(keys, None)) is not None:
        tokens = [decode_tokens * size for size in (0, *batches)]
    elif (requests := _LARGEST_BATCH.read(keys, None)) is not None:
        tokens = [decode_tokens * requests]
    sizes = GraphSizes(max(tokens) if tokens else None, most, _DECODE_TOKENS.read(keys, None))
    of_prefill = any(key.read(keys, None) is not None for key in _PREFILL_SIZES)
    return sizes if of_prefill or sizes != GraphSizes() else None


def captures_full_batch() -> bool:
    """Whether the default sizes have a full batch that is off their grid, up to their ceiling."""
    return not is_before("0.35")


def policy_flags(args: Any) -> dict[str, Any]:
    """The `POLICY_FLAGS` that this vLLM has, with their defaults."""
    return {flag.name: getattr(type(args), flag.name) for flag in POLICY_FLAGS if flag.exists}


def is_diffusion(config: Any) -> bool:
    return DIFFUSION.read(config, None) is not None


def option(parser: Any, flag: str) -> Any:
    """The argparse action behind one of vLLM's flags."""
    return parser._option_string_actions[flag]
