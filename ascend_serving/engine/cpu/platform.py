"""The platform: what vLLM's configuration must be for our CPU worker."""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.cpu_resource_utils import get_memory_node_info

from ascend_serving.engine.compat import cpu
from ascend_serving.engine.log import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WORKER = "ascend_serving.engine.cpu.worker.TorchCpuWorker"
GIB = 1 << 30
MAX_DEFAULT_KV_BYTES = 2 * GIB
# Attention gathers whole blocks, so small ones waste less.
BLOCK_SIZE = 32


class TorchCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # Steers `--dtype auto`: emulated bf16 is several times slower than fp32.
        if cpu.has_native_bf16():
            return [torch.bfloat16, torch.float32]
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are for CUDA."""
        cpu.declare_activations()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """vLLM's stand-ins for Triton are C++ ops that the wheel lacks, so we bring our own."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        # vLLM reads a new model class in a child process, only to keep CUDA uninitialised.
        cpu.INSPECT_MODEL.replace(lambda inspect: inspect())
        cpu.choose_runner()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return not cpu.has_v1_runner()

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.inference_mode()

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise NotImplementedError(
                "This model needs MLA or sparse attention, which the CPU platform lacks. "
                "Use a Qwen- or Llama-style model, or an accelerator."
            )
        return "ascend_serving.engine.cpu.attention.PagedAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """The base's version is not called: it sets up a compiler, Triton and bound threads."""
        from vllm.config import CompilationMode

        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = WORKER
        if parallel.worker_cls == WORKER:
            _require_kernels_for(vllm_config.speculative_config)
            cpu.allow_speculation()
        parallel.enable_dbo = False
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]  # they would call missing kernels
        cpu.skip_kernel_warm_up(vllm_config)
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        _set_up_cache(vllm_config.cache_config)


def _require_kernels_for(speculation: Any) -> None:
    if speculation and (
        speculation.method != "ngram" or speculation.rejection_sample_method in ("synthetic", "fly")
    ):
        raise NotImplementedError(
            'The CPU platform speculates only with "method": "ngram", at its true acceptance '
            "rate. Change --speculative-config, or use an accelerator."
        )


def _set_up_cache(cache: Any) -> None:
    if cache.cache_dtype.startswith(("fp8", "int8")):
        logger.warning("--kv-cache-dtype %s has no effect on the CPU.", cache.cache_dtype)
        cache.cache_dtype = "auto"
    if not cache.user_specified_block_size:
        cache.block_size = BLOCK_SIZE
    if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        cache.kv_cache_memory_bytes = int(gibibytes) * GIB
    if cache.kv_cache_memory_bytes is None:
        available = get_memory_node_info().available_memory
        cache.kv_cache_memory_bytes = min(MAX_DEFAULT_KV_BYTES, available // 4)
