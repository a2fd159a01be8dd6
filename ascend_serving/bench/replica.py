"""A real scheduler, vLLM's or ours, built from launch flags with no model behind it."""

import argparse
import copy
import json
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.structured_output import StructuredOutputManager

from ascend_serving.bench.profile import Profile
from ascend_serving.bench.stand_ins import (
    AskedSpeculation,
    is_stand_in,
    speculation_of,
    stand_in_transfer,
)
from ascend_serving.config.emulation import PROFILE_VARIABLE
from ascend_serving.engine.compat import simulation
from ascend_serving.engine.launch.arguments import ACCELERATOR_DEFAULTS
from ascend_serving.engine.launch.resolved import launch_of, summary_of
from ascend_serving.errors import UserError

# The scheduler reads only a model's context length, so any decoder's config serves.
_STAND_IN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "max_position_embeddings": 1 << 24,
    "num_hidden_layers": 1,
}
_CONTEXT = 131_072
_NOT_TIMED = "Graph mode and swap change nothing here: the profile alone says what a step costs."


@dataclass(frozen=True)
class Replica:
    config: Any
    profile: Profile
    other_layers: tuple[Any, ...] = ()  # the layers beside full attention
    speculation: AskedSpeculation | None = None

    @property
    def kv_role(self) -> str | None:
        """Of a prefill or decode node whose connector the simulation stands in for."""
        transfer = self.config.kv_transfer_config
        return transfer.kv_role if transfer and is_stand_in(transfer) else None

    @property
    def switches(self) -> dict[str, Any]:
        scheduler = self.config.scheduler_config
        stock = {
            "scheduler": "vllm",
            "chunked_prefill": scheduler.enable_chunked_prefill,
            "prefix_caching": self.config.cache_config.enable_prefix_caching,
            "max_num_batched_tokens": scheduler.max_num_batched_tokens,
            "max_num_seqs": scheduler.max_num_seqs,
            "draft_tokens": self.speculation and self.speculation.num_speculative_tokens,
            "kv_role": self.kv_role,
        }
        ours = summary_of(self.config) if launch_of(self.config) else {}
        merged = stock | ours | {"overlapped": scheduler.async_scheduling}
        return {
            name: value
            for name, value in merged.items()
            if value is not None and not name.startswith(("device", "graph"))
        }

    @property
    def warnings(self) -> list[str]:
        launch = launch_of(self.config)
        warnings = launch.warnings if launch else []
        # The line was resolved on the CPU, whatever device the profile stands for.
        kept = [warning for warning in warnings if "the CPU" not in warning]
        return kept if kept == warnings else [*kept, _NOT_TIMED]

    def new_scheduler(self) -> Any:
        cache = self.config.cache_config
        layers = [simulation.attention_layer(cache.block_size), *self.other_layers]
        block_size = math.lcm(*(simulation.spec_of(layer).block_size for layer in layers))
        with mock.patch.dict(os.environ, {PROFILE_VARIABLE: self.profile.model_dump_json()}):
            return self.config.scheduler_config.get_scheduler_cls()(
                vllm_config=self.config,
                kv_cache_config=simulation.kv_cache_config(cache.num_gpu_blocks, layers),
                structured_output_manager=StructuredOutputManager(self.config),
                block_size=block_size,
                hash_block_size=block_size,
            )


def make_replica(line: argparse.Namespace, profile: Profile) -> Replica:
    """The profile stands for the model and the device, wherever the line does not say."""
    if line.pipeline_parallel_size > 1:
        raise UserError(
            "A profile cannot time pipeline parallelism. Take out --pipeline-parallel-size, or "
            "use replay."
        )
    asked = speculation_of(line)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_STAND_IN))
        args = _engine_args(line, profile, folder)
        config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if asked:  # only now, since the CPU platform would refuse what its own runner cannot do
        args.speculative_config = asked.for_the_scheduler()
        config.speculative_config = args.create_speculative_config(
            config.model_config, config.parallel_config
        )
    overlapped = line.async_scheduling
    config.scheduler_config.async_scheduling = (
        profile.overlapped if overlapped is None else overlapped
    )
    blocks = line.num_gpu_blocks_override or profile.kv_tokens // config.cache_config.block_size
    config.cache_config.num_gpu_blocks = blocks
    return Replica(config, profile, speculation=asked)


def stock_line(line: argparse.Namespace, budget: int | None) -> argparse.Namespace:
    """The same line under vLLM's own scheduler, with this --max-num-batched-tokens."""
    stock = copy.copy(line)
    stock.additional_config, stock.scheduling_policy = {}, "fcfs"
    stock.scheduler_cls = stock.enable_chunked_prefill = None
    stock.max_num_batched_tokens = budget
    if budget and line.max_num_seqs:  # vLLM refuses more seats than a step has tokens
        stock.max_num_seqs = min(line.max_num_seqs, budget)
    return stock


def _engine_args(line: argparse.Namespace, profile: Profile, model: str) -> Any:
    line = copy.deepcopy(line)
    line.model, line.tokenizer = model, None  # any other name would be looked up on the hub
    args = AsyncEngineArgs.from_cli_args(line)
    args.from_command_line = False
    args.skip_tokenizer_init = True
    args.tensor_parallel_size = args.data_parallel_size = 1
    args.quantization = args.speculative_config = None
    args.spec_method = args.spec_model = args.spec_tokens = None
    args.kv_transfer_config = line.kv_transfer_config and stand_in_transfer(line.kv_transfer_config)
    args.block_size = args.block_size or profile.block_size
    args.max_model_len = args.max_model_len or min(_CONTEXT, profile.kv_tokens)
    args.max_num_seqs = args.max_num_seqs or min(
        ACCELERATOR_DEFAULTS[1], args.max_num_batched_tokens or _CONTEXT
    )
    return args
