"""What the CPU platform replaces in vLLM, whose CUDA wheel has no CPU kernels."""

import functools
import os
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

# While a vLLM can be told to use the V1 model runner, we use that one.
V1_SWITCH = Symbol("vllm.envs:VLLM_USE_V2_MODEL_RUNNER", before="0.35")


class V1Symbol(Symbol):
    """Needed only with the V1 model runner."""

    def problem(self) -> str | None:
        return super().problem() if V1_SWITCH.exists else None


class StandaloneSymbol(Symbol):
    """Needed only with the standalone CPU model runner, which came after V1."""

    def problem(self) -> str | None:
        return None if V1_SWITCH.exists else super().problem()


NATIVE_BF16 = Symbol("torch.cpu:_is_avx512_bf16_supported()")
INSPECT_MODEL = Symbol("vllm.model_executor.models.registry:_run_in_subprocess(fn)")
JIT_WARM_UP = Symbol("vllm.config.kernel:KernelConfig.enable_jit_warmup", since="0.30")
KV_LAYOUTS = Symbol("vllm.v1.kv_cache_interface:KVCacheLayout", since="0.30")
HAS_TRITON = Symbol("vllm.triton_utils:HAS_TRITON")
TOP_K_HAS_TRITON = Symbol("vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON")
USES_AMX_KERNEL = Symbol("vllm.model_executor.layers.utils:check_cpu_sgl_kernel(n, k, dtype)")

_V1_RUNNER = "vllm.v1.worker.cpu_model_runner:CPUModelRunner"
_V1_DRAFTS = "vllm.v1.sample.rejection_sampler"
V1_INIT = V1Symbol(f"{_V1_RUNNER}.__init__(self, ...)")
V1_UPDATE_STATES = V1Symbol(f"{_V1_RUNNER}._update_states(self, scheduler_output, ...)")
V1_SAMPLE = V1Symbol(f"{_V1_RUNNER}._sample(self, logits, spec_decode_metadata, ...)")
V1_PROPOSE = V1Symbol(f"{_V1_RUNNER}.propose_draft_token_ids(self, ...)")
V1_SCORE_PROMPTS = V1Symbol(
    f"{_V1_RUNNER}._get_prompt_logprobs_dict(self, hidden_states, num_scheduled_tokens)"
)
V1_NATIVE_SAMPLER = V1Symbol("vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.forward_native")
V1_NAMED_LOGPROBS = V1Symbol(
    "vllm.v1.sample.sampler:Sampler.gather_specific_token_logprobs"
    "(self, logprobs, logprob_token_ids, sampled)"
)
V1_RANDOM_SAMPLE = V1Symbol(
    "vllm.v1.sample.ops.topk_topp_sampler:random_sample(probs, generators, use_fp64_gumbel)"
)
V1_LOOK_UP = V1Symbol(
    "vllm.v1.spec_decode.ngram_proposer:NgramProposer.batch_propose"
    "(self, num_requests, valid_ngram_requests, num_tokens_no_spec, token_ids_cpu, ...)"
)
V1_MAP_SLOTS = V1Symbol(
    "vllm.v1.worker.block_table:BlockTable.compute_slot_mapping"
    "(self, num_reqs, query_start_loc, positions)"
)
V1_NO_TOKEN = V1Symbol(f"{_V1_DRAFTS}:PLACEHOLDER_TOKEN_ID")
V1_PER_DRAFT = V1Symbol(
    f"{_V1_DRAFTS}:expand_batch_to_tokens(x, cu_num_tokens, num_tokens, replace_from, replace_to)"
)
V1_VERIFY_DRAFTS = V1Symbol(
    f"{_V1_DRAFTS}:rejection_sample(draft_token_ids, num_draft_tokens, max_spec_len, "
    "cu_num_draft_tokens, draft_probs, target_logits, bonus_token_ids, sampling_metadata, "
    "use_fp64_gumbel=)"
)

_RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
STANDALONE_RUNNER = StandaloneSymbol(f"{_RUNNER}(vllm_config, device)")
LOAD_MODEL = StandaloneSymbol(f"{_RUNNER}.load_model(self, ...)")
EXECUTE_MODEL = StandaloneSymbol(f"{_RUNNER}.execute_model(self, scheduler_output, ...)")
PREPARE_INPUTS = StandaloneSymbol(f"{_RUNNER}.prepare_inputs(self, scheduler_output, ...)")
SAMPLE = StandaloneSymbol(f"{_RUNNER}.sample(self, hidden_states, input_batch, ...)")
MASKS_PER_REQUEST = StandaloneSymbol(
    "vllm.v1.worker.cpu.structured_outputs:CPUStructuredOutputsWorker.mask_stride"
)
DRAFT_LENGTH = StandaloneSymbol(
    "vllm.v1.core.sched.output:SchedulerOutput.num_spec_tokens_to_schedule"
)
RECEIVE_SAMPLES = StandaloneSymbol(f"{_RUNNER}.update_pp_decode_requests(self)")
UNSUPPORTED_FEATURES = StandaloneSymbol(
    "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features(self)"
)
TOP_K_TOP_P = StandaloneSymbol("vllm.v1.worker.cpu.sampler:apply_top_k_top_p(logits, k, p)")
SCORED_AT_ONCE = StandaloneSymbol("vllm.v1.worker.cpu.logprob:CHUNK_SIZE")

_OPS = "vllm._cpu_ops"
GATHER_BLOCK_TABLE = StandaloneSymbol(
    f"{_OPS}:gather_block_table_cpu(block_table, output, idx_mapping, num_blocks, num_reqs_padded)"
)
MAP_SLOTS = StandaloneSymbol(
    f"{_OPS}:compute_slot_mapping_cpu(block_table, slot_mapping, idx_mapping, query_start_loc, "
    "positions, block_size, mapping_enabled, pad_slot_id)"
)
PREFILL_INPUTS = StandaloneSymbol(
    f"{_OPS}:prepare_prefill_inputs_cpu(input_ids, next_prefill_tokens, idx_mapping, "
    "query_start_loc, all_token_ids, prefill_len, num_computed_tokens)"
)
DECODE_INPUTS = StandaloneSymbol(
    f"{_OPS}:combine_sampled_and_draft_tokens_cpu(input_ids, idx_mapping, last_sampled_tokens, "
    "query_start_loc, seq_lens, prefill_len, draft_tokens, cu_num_logits, num_logits, "
    "num_new_sampled_tokens)"
)
POSITIONS = StandaloneSymbol(
    f"{_OPS}:prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, num_computed_tokens, pos, "
    "seq_lens)"
)
MROPE_POSITIONS = StandaloneSymbol(
    f"{_OPS}:prepare_mrope_positions_cpu(positions, prefill_positions, prefill_delta, idx_mapping, "
    "query_start_loc, prefill_lens, num_computed_tokens)"
)
NEXT_PROMPT_TOKENS = StandaloneSymbol(
    f"{_OPS}:get_prompt_logprobs_token_ids_cpu(num_tokens, query_start_loc, idx_mapping, "
    "num_computed_tokens, all_token_ids)"
)
RECORD_SAMPLES = StandaloneSymbol(
    f"{_OPS}:post_update_cpu(idx_mapping, num_computed_tokens, last_sampled_tokens, "
    "output_bin_counts, sampled_tokens, num_sampled, num_rejected, query_start_loc, all_token_ids, "
    "total_len)"
)
BIAS_LOGITS = StandaloneSymbol(
    f"{_OPS}:apply_logit_bias_cpu(logits, expanded_idx_mapping, positions, num_allowed_token_ids, "
    "allowed_token_ids, num_logit_bias, logit_bias_token_ids, logit_bias, min_lens, "
    "num_stop_token_ids, restore_when_all_masked, stop_token_ids, check_all_masked_rows)"
)
DRAW_TOKENS = StandaloneSymbol(
    f"{_OPS}:gumbel_sample_cpu(logits, expanded_idx_mapping, temperature, seeds, positions, "
    "apply_temperature, is_drafting, use_fp64)"
)


def has_v1_runner() -> bool:
    return V1_SWITCH.exists


def has_native_bf16() -> bool:
    return NATIVE_BF16.get()()


def choose_runner() -> None:
    """vLLM would prefer its Triton runner wherever Triton seems usable."""
    if V1_SWITCH.exists:
        os.environ[V1_SWITCH.name] = "0"


@functools.cache
def allow_speculation() -> None:
    """vLLM refuses it for the standalone runner, to which we add it."""
    UNSUPPORTED_FEATURES.wrap(_unsupported_features)


def _unsupported_features(original: Any, config: Any) -> list[str]:
    refused: list[str] = original(config)
    if config.speculative_config is None:
        return refused
    # The runner's code for these expects one token for each request.
    others = {
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "watermarking": config.watermark_config is not None,
        "sampling masks": config.model_config.return_sampling_mask,
    }
    pairs = [f"speculative decoding with {name}" for name, used in others.items() if used]
    return [name for name in refused if name != "speculative decoding"] + pairs


def skip_kernel_warm_up(config: Any) -> None:
    if JIT_WARM_UP.exists:
        config.kernel_config.enable_jit_warmup = False


def do_without_kernels() -> None:
    # Triton counts as present beside an unused GPU, or with an empty CUDA_VISIBLE_DEVICES.
    HAS_TRITON.replace(False)
    TOP_K_HAS_TRITON.replace(False)
    USES_AMX_KERNEL.replace(lambda *_: False)


@functools.cache
def declare_activations() -> Any:
    """vLLM's layers look these ops up when they are built, though ours never call them."""
    import torch

    library = torch.library.Library("_C", "FRAGMENT")
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
        if not hasattr(torch.ops._C, name):
            library.define(f"{name}(Tensor(a!) result, Tensor input) -> ()")
    return library


def define_torch_ops() -> Any:
    """Stand in for the C++ ops that vLLM calls through `torch.ops`. Keep the result alive."""
    import torch

    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library


def mend_v1_sampler(sampler: Any, named_logprobs: Any) -> None:
    sampler.greedy_sample = lambda logits: logits.argmax(dim=-1).view(-1)  # some call a C++ op
    # vLLM's CPU variant ignores every seed unless the whole batch has one.
    random = sampler.topk_topp_sampler
    random.forward = getattr(random, V1_NATIVE_SAMPLER.name)
    setattr(sampler, V1_NAMED_LOGPROBS.name, named_logprobs)
