"""The platform: what vLLM's configuration must be for our CPU worker."""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.ascend_serving")
GIB = 1 << 30
MAX_DEFAULT_KV_BYTES = 2 * GIB
# Attention gathers whole blocks, so small ones waste less.
BLOCK_SIZE = 32


class TorchCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # Steers `--dtype auto`: emulated bf16 is several times slower than fp32.
        if torch.cpu._is_avx512_bf16_supported():
            return [torch.bfloat16, torch.float32]
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are for CUDA."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from ascend_serving.engine.compat import seams

        seams.inspect_models_in_process()
        # That runner is written in Triton, and vLLM prefers it wherever Triton seems usable.
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.inference_mode()

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        super().get_attn_backend_cls(*args, **kwargs)  # refuses MLA and sparse attention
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
        from vllm.config import CompilationMode

        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "ascend_serving.engine.cpu.worker.TorchCpuWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]  # they would call missing kernels
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")

        if cache.cache_dtype.startswith(("fp8", "int8")):
            logger.warning("--kv-cache-dtype %s has no effect on the CPU.", cache.cache_dtype)
            cache.cache_dtype = "auto"

        executor = parallel.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        # The base forces a spawned worker process, only to bind threads that we leave unbound.
        parallel.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

        if not cache.user_specified_block_size:
            cache.block_size = BLOCK_SIZE
        if cache.kv_cache_memory_bytes is None:
            available, _ = cls.mem_get_info()
            cache.kv_cache_memory_bytes = min(MAX_DEFAULT_KV_BYTES, available // 4)
