"""What we touch between a launch line and vLLM's config."""

from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_ARGS = "vllm.engine.arg_utils:EngineArgs"
_PARSER = "vllm.utils.argparse_utils:FlexibleArgumentParser"
_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"

ADD_CLI_ARGS = Symbol(f"{_ARGS}.add_cli_args(parser, ...)")
FROM_CLI_ARGS = Symbol(f"{_ARGS}.from_cli_args(cls, args, ...)")
CREATE_ENGINE_CONFIG = Symbol(f"{_ARGS}.create_engine_config(self, usage_context, ...)")
BATCH_DEFAULTS = Symbol(f"{_ARGS}.get_batch_defaults(cls, world_size)")
LOAD_CONFIG_FILE = Symbol(f"{_PARSER}.load_config_file(self, file_path, ...)")
OPTIONS = Symbol(f"{_PARSER}._option_string_actions")
PROCESS_INPUTS = Symbol(f"{_INPUTS}.process_inputs(self, request_id, prompt, params, ...)")
VALIDATE_PARAMS = Symbol(f"{_INPUTS}._validate_params(self, params, ...)")
KV_CACHE_CONFIGS = Symbol(
    "vllm.v1.engine.core:plan_kv_cache(vllm_config, ...)",
    "vllm.v1.engine.core:get_kv_cache_configs(vllm_config, ...)",
)
LOAD_CHAT_TEMPLATE = Symbol(
    "vllm.renderers.chat_utils.chat_template:load_chat_template(chat_template)",
    "vllm.renderers.chat_utils:load_chat_template(chat_template)",
    "vllm.entrypoints.chat_utils:load_chat_template(chat_template)",
)

# Settings of vLLM's own policy, which ours replaces. Each version has only some.
_POLICY_FLAGS = (
    "long_prefill_token_threshold",
    "long_prefill_token_threshold_adaptive",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "cache_aware_admission_window",
    "cache_aware_admission_threshold",
)
_GRAPH_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
)


def sets_graph_sizes(args: Any) -> bool:
    sections = (args, args.compilation_config)
    return any(getattr(section, name, None) for section in sections for name in _GRAPH_SIZES)


def policy_flags(args: Any) -> dict[str, Any]:
    """Those that this vLLM has, with their defaults."""
    return {name: getattr(type(args), name) for name in _POLICY_FLAGS if hasattr(args, name)}


def is_diffusion(config: Any) -> bool:
    return getattr(config, "diffusion_config", None) is not None


def option(parser: Any, flag: str) -> Any:
    """The argparse action behind one of vLLM's flags."""
    return parser._option_string_actions[flag]
