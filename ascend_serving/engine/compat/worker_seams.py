"""The private vLLM names that the workers and the request guards use, and the check for them."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ascend_serving.engine.compat import seams

_GRAMMARS = "vllm.v1.structured_output"
_TOP_K = "vllm.v1.sample.ops.topk_topp_sampler"
_DRAFTS = "vllm.v1.sample.rejection_sampler"
_CPU_WORKER = "vllm.v1.worker.cpu_worker"

ON_EVERY_DEVICE = {
    _GRAMMARS: ("StructuredOutputManager._create_grammar",),
    "vllm.sampling_params": ("StructuredOutputsParams._backend",),
}
ON_THE_CPU = {
    _TOP_K: ("HAS_TRITON", "TopKTopPSampler.forward_native"),
    _DRAFTS: ("expand_batch_to_tokens", "rejection_sample"),
    _CPU_WORKER: (
        "CPUModelRunner._update_states",
        "CPUModelRunner._sample",
        "CPUModelRunner._get_prompt_logprobs_dict",
    ),
}


def wrap_grammar_compilation(wrapper: Callable[..., Any]) -> None:
    manager = import_module(_GRAMMARS).StructuredOutputManager
    if hasattr(manager, "_create_grammar"):  # A launch that relies on it is refused by `check`.
        seams.wrap(manager, "_create_grammar")(wrapper)


def grammar_backend(request: Any) -> str:
    """The name of the backend that accepted this request's grammar."""
    return request.sampling_params.structured_outputs._backend


def use_on_cpu(runner: type, per_draft: Callable[..., Any], verify: Callable[..., Any]) -> None:
    """Give vLLM's CPU worker our model runner, and its samplers PyTorch in place of kernels."""
    vars(import_module(_CPU_WORKER)).update(CPUModelRunner=runner)
    vars(import_module(_DRAFTS)).update(expand_batch_to_tokens=per_draft, rejection_sample=verify)
    # Triton counts as present beside an unused GPU, or with an empty CUDA_VISIBLE_DEVICES.
    vars(import_module(_TOP_K)).update(HAS_TRITON=False)
