"""A platform that allows what an accelerator does, such as overlapped steps and chunked MLA."""

from typing import Any

import torch
from vllm.usage.usage_lib import UsageContext

from ascend_serving.engine.compat import emulation as compat
from ascend_serving.engine.cpu.platform import TorchCpuPlatform
from ascend_serving.simulation.emulation import tools
from ascend_serving.simulation.emulation.launch import emulated_profile


class EmulatedPlatform(TorchCpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        super().pre_register_and_update(parser)
        compat.BATCH_DEFAULTS.replace(classmethod(_batch_defaults))

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False  # vLLM would refuse what that runner lacks.

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        model, cache = vllm_config.model_config, vllm_config.cache_config
        if model is None:
            return
        if model.runner_type != "generate" or model.is_encoder_decoder:
            raise ValueError("--emulate stands in only for a decoder that generates text.")
        if vllm_config.structured_outputs_config.backend.startswith(("auto", "xgrammar")):
            tools.install()  # The other backends would refuse a call's grammar.
        profile = emulated_profile()
        fits_itself = model.original_max_model_len == -1 or cache.num_gpu_blocks_override
        if model.max_model_len > profile.kv_tokens and not fits_itself:
            raise ValueError(
                f"The profile has {profile.kv_tokens:,} tokens of KV cache, and one request may "
                f"take {model.max_model_len:,}. Lower --max-model-len."
            )


def _batch_defaults(cls: type, world_size: int) -> tuple[dict[UsageContext, int], ...]:
    """Those that `simulate` assumes, in place of the CPU's."""
    from ascend_serving.engine.launch.arguments import ACCELERATOR_DEFAULTS

    return tuple(dict.fromkeys(UsageContext, default) for default in ACCELERATOR_DEFAULTS)
