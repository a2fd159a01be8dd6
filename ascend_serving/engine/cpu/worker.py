"""vLLM's CPU worker, with PyTorch in place of the kernels that the CUDA wheel lacks."""

import functools
import os
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker

from ascend_serving.engine.compat import check, cpu
from ascend_serving.engine.cpu.standalone import runner as standalone_runner
from ascend_serving.engine.cpu.v1 import runner as v1_runner
from ascend_serving.engine.cpu.weights import pack_weights

_torch_ops = cpu.define_torch_ops()


@functools.cache
def _install_kernels() -> None:
    check.require([check.Part.CPU])
    cpu.do_without_kernels()
    (v1_runner if cpu.has_v1_runner() else standalone_runner).install()


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        _install_kernels()
        # vLLM compiles parts of its sampler, which would stall a request and need a C++ compiler.
        torch.compiler.set_stance("force_eager")
        if "OMP_NUM_THREADS" not in os.environ:
            # Leave the API process a core, unless that would halve the model's.
            cores = len(os.sched_getaffinity(0))
            share = (cores - (cores > 2)) // self.parallel_config.world_size
            torch.set_num_threads(max(1, min(torch.get_num_threads(), share)))
        super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        if self.model_config.dtype != torch.float16 and torch.backends.mkldnn.is_available():
            pack_weights(self.get_model())

    def determine_available_memory(self) -> int:
        # The base first runs a full-size batch to warm up a compiler that we do not use. A later
        # pipeline stage gets its input buffers from that run.
        if not get_pp_group().is_first_rank:
            runner = self.model_runner
            runner.intermediate_tensors = self.get_model().make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )
        return self.cache_config.kv_cache_memory_bytes
