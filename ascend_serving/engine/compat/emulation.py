"""What the emulated worker needs of vLLM, beside the names that every version has."""

from collections.abc import Iterator
from typing import Any

from ascend_serving.engine.compat.simulation import attention_layer, spec_of
from ascend_serving.engine.compat.symbol import Symbol

BATCH_DEFAULTS = Symbol("vllm.engine.arg_utils:EngineArgs.get_batch_defaults(cls, world_size)")
TOOL_GRAMMAR = Symbol(
    "vllm.parser.abstract_parser:DelegatingParser._apply_structural_tag(self, request)",
    "vllm.tool_parsers.abstract_tool_parser:ToolParser.adjust_request(self, request)",
)
_TOOL_PARSER = Symbol("vllm.parser.abstract_parser:Parser._tool_parser")
_TAG_FORMAT = Symbol(
    "vllm.tool_parsers.abstract_tool_parser:ToolParser.structural_tag_model", since="0.30"
)
_START_EXECUTOR = Symbol("vllm.v1.executor.uniproc_executor:UniProcExecutor._init_executor(self)")
_JOIN_RANKS = Symbol("vllm.config:ParallelConfig.stateless_init_dp_group(self)")
_SHARED_STORE_PORT = Symbol("vllm.config:ParallelConfig._coord_store_port")
_STORE_CLIENT = Symbol("vllm.distributed.utils:get_cached_tcp_store_client(host, port)")
_GLOO_GROUP = Symbol(
    "vllm.distributed.utils:init_gloo_process_group(prefix_store, group_rank, group_size, timeout)"
)
_LAYER_CONFIG = Symbol(
    "vllm.v1.core.single_type_kv_cache_manager:FullAttentionManager.layer_config(cls, spec)",
    since="0.35",
)
_OUTPUT_INDEX = Symbol("vllm.v1.outputs:ModelRunnerOutput.req_id_to_index", before="0.35")
_DRAFT_LENGTH = Symbol(
    "vllm.v1.core.sched.output:SchedulerOutput.num_spec_tokens_to_schedule", since="0.30"
)
_MASKS_ARE_PADDED = Symbol(
    "vllm.v1.core.sched.output:SchedulerOutput.has_structured_output_spec_decode", since="0.35"
)


class KVCacheAnswers:
    """A worker's answers about its KV cache, under each version's names: one small layer."""

    LAYER = "emulated"
    cache_config: Any

    def attention_spec(self) -> Any:
        return spec_of(attention_layer(self.cache_config.block_size))

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {self.LAYER: self.attention_spec()}

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {self.LAYER: _LAYER_CONFIG.get()(self.attention_spec())}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC", "LBHNC"]


def can_force_a_call(parser: Any) -> bool:
    """Whether the owner of `TOOL_GRAMMAR` has a grammar for a call: its own format, or JSON."""
    parser = getattr(parser, _TOOL_PARSER.name, parser)
    return bool(parser and (parser.supports_required_and_named or _TAG_FORMAT.read(parser, None)))


def join_ranks(parallel: Any) -> Any:
    """A process group of the data-parallel ranks, apart from the engine's own."""
    from torch.distributed import PrefixStore, default_pg_timeout  # type: ignore[attr-defined]

    if not (port := getattr(parallel, _SHARED_STORE_PORT.name)):
        return parallel.stateless_init_dp_group()
    # That call would meet under the key that the engine's group used, and a rank that came before
    # rank 0 would read the old port and wait for ever.
    store = PrefixStore("emulated", _STORE_CLIENT.get()(parallel.data_parallel_master_ip, port))
    rank, size = parallel.data_parallel_rank, parallel.data_parallel_size
    return _GLOO_GROUP.get()(store, rank, size, default_pg_timeout)


def runner_output(req_ids: list[str], **fields: Any) -> Any:
    from vllm.v1.outputs import ModelRunnerOutput

    if _OUTPUT_INDEX.exists:
        fields["req_id_to_index"] = {req_id: index for index, req_id in enumerate(req_ids)}
    return ModelRunnerOutput(req_ids=req_ids, **fields)


def draft_length(step: Any, configured: int) -> int:
    """How many tokens the scheduler wants drafted after this step."""
    return _DRAFT_LENGTH.read(step, configured)


def first_masks(step: Any, grammar: Any) -> Iterator[tuple[str, Any]]:
    """The bitmask of each structured request's next token. Those of its drafts follow it."""
    req_ids, masks = grammar.structured_output_request_ids, grammar.grammar_bitmask
    row = 0
    for req_id in req_ids:
        yield req_id, masks[row]
        own = 1 + len(step.scheduled_spec_decode_tokens.get(req_id, ()))
        row += len(masks) // len(req_ids) if _MASKS_ARE_PADDED.exists else own
