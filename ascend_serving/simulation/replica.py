"""A real scheduler, vLLM's or ours, built from launch flags with no model behind it."""

import argparse
import copy
import json
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.structured_output import StructuredOutputManager

from ascend_serving.config.sources.emulation import PROFILE_VARIABLE
from ascend_serving.engine.compat import simulation
from ascend_serving.engine.launch.arguments import ACCELERATOR_DEFAULTS
from ascend_serving.engine.launch.checkpoint import cause_of
from ascend_serving.engine.launch.resolved import launch_of, policy_of, summary_of
from ascend_serving.errors import UserError
from ascend_serving.profiles.profile import Profile
from ascend_serving.simulation.emulation.launch import HOST_TOKENS, host_gib_of, stand_in_for_host
from ascend_serving.simulation.stand_ins import (
    AskedSpeculation,
    is_stand_in,
    speculation_of,
    stand_in_transfer,
)
from ascend_serving.traces.trace import Trace

# The scheduler reads only a model's context length, so any decoder's config serves.
_STAND_IN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "max_position_embeddings": 1 << 24,
    "num_hidden_layers": 1,
}
_CONTEXT = 131_072
_NOT_TIMED = (
    "Graph mode and swap change nothing here, nor does host memory with a profile that has no "
    "host_us: the profile alone says what a step costs."
)
# The default of these two flags in a simulated line, so that a given 1 can be told from none.
NOT_GIVEN = {"tensor_parallel_size": 0, "data_parallel_size": 0}
_MOST_RANKS = 1024
# The flags that join ranks, by how their names begin.
_BETWEEN_RANKS = (
    "data_parallel",
    "enable_expert_parallel",
    "enable_prefill_hold",
    "enable_eplb",
    "enable_dbo",
    "nnodes",
    "node_rank",
    "enable_elastic_ep",
    "all2all_backend",
    "distributed_executor",
)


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
    def host_tokens(self) -> int | None:
        transfer = self.config.kv_transfer_config
        return transfer and transfer.kv_connector_extra_config.get(HOST_TOKENS)

    @property
    def routes_by_history(self) -> bool:
        return bool((launch := launch_of(self.config)) and launch.cache)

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
            "host_tokens": self.host_tokens,
            "data_parallel_size": ranks if (ranks := self.profile.data_parallel_size) > 1 else None,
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
        config = copy.copy(self.config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.data_parallel_size = ranks_in_lockstep(self.profile)
        with mock.patch.dict(os.environ, {PROFILE_VARIABLE: self.profile.model_dump_json()}):
            return config.scheduler_config.get_scheduler_cls()(
                vllm_config=config,
                kv_cache_config=simulation.kv_cache_config(cache, layers),
                structured_output_manager=StructuredOutputManager(self.config),
                block_size=block_size,
                hash_block_size=block_size,
            )


def with_ranks_of(
    line: argparse.Namespace, profile: Profile, warn: Callable[[str], None]
) -> Profile:
    """The line decides how many ranks there are. What a rank's step costs stays the profile's."""
    tensor, ranks = line.tensor_parallel_size, line.data_parallel_size
    if not 0 <= ranks <= _MOST_RANKS:
        raise UserError(f"--data-parallel-size is {ranks}. Give 1 to {_MOST_RANKS}.")
    own = "`ascend-serving profile --model MODEL --card CARD` estimates one for these flags"
    if tensor and tensor != profile.tensor_parallel_size:
        warn(
            f"--tensor-parallel-size {tensor} is not timed: {profile.name} has a "
            f"tensor_parallel_size of {profile.tensor_parallel_size}. {own}."
        )
    if ranks and ranks != profile.data_parallel_size and profile.experts_ms:
        warn(
            f"{profile.name} has a data_parallel_size of {profile.data_parallel_size}. Each of "
            f"the {ranks} ranks is timed with that profile's experts and KV cache. {own}."
        )
    return profile.model_copy(
        update={
            "data_parallel_size": ranks or profile.data_parallel_size,
            "enable_expert_parallel": line.enable_expert_parallel or profile.enable_expert_parallel,
        }
    )


def ranks_in_lockstep(profile: Profile) -> int:
    """Only experts tie ranks together. vLLM runs those of a dense model independently."""
    has_experts = profile.enable_expert_parallel or profile.experts_ms
    return profile.data_parallel_size if has_experts else 1


def context_of(line: argparse.Namespace, profile: Profile) -> int:
    given = line.max_model_len or 0  # `auto` is -1
    return given if given > 0 else min(_CONTEXT, profile.kv_tokens)


def make_replica(line: argparse.Namespace, profile: Profile) -> Replica:
    """The profile stands for the model, the device and the ranks, where the line does not say."""
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if getattr(line, f"{kind}_parallel_size") > 1:
            raise UserError(
                f"A profile cannot time --{kind.replace('_', '-')}-parallel-size. Take it out, or "
                "use replay."
            )
    asked = speculation_of(line)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_STAND_IN))
        try:
            args = _engine_args(line, profile, folder)
            config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        except UserError:
            raise
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"vLLM refuses these flags: {cause_of(error)}") from None
    if getattr(line, "enable_prefill_hold", False):
        if ranks_in_lockstep(profile) == 1:
            raise UserError("--enable-prefill-hold needs experts across ranks. Take it out.")
        config.scheduler_config.enable_prefill_hold = not policy_of(config)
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
    stock.host_gib = host_gib_of(line)
    stock.additional_config, stock.scheduling_policy = {}, "fcfs"
    stock.scheduler_cls = stock.enable_chunked_prefill = None
    stock.max_num_batched_tokens = budget
    if budget and line.max_num_seqs:  # vLLM refuses more seats than a step has tokens
        stock.max_num_seqs = min(line.max_num_seqs, budget)
    return stock


def policy_for(trace: Trace) -> str:
    """vLLM knows nothing of tenants. It can rank only by the priorities that clients send."""
    return "priority" if any(trace.labels.get("priority", ())) else "fcfs"


def _engine_args(line: argparse.Namespace, profile: Profile, model: str) -> Any:
    line = copy.deepcopy(line)
    joining = [name for name in vars(line) if name.startswith(_BETWEEN_RANKS)]
    vars(line).update({name: getattr(AsyncEngineArgs, name, None) for name in joining})
    line.model, line.tokenizer = model, None  # any other name would be looked up on the hub
    line.kv_transfer_config = line.kv_transfer_config and stand_in_transfer(line.kv_transfer_config)
    stand_in_for_host(line, profile)
    args = AsyncEngineArgs.from_cli_args(line)
    args.from_command_line = False
    args.skip_tokenizer_init = True
    args.tensor_parallel_size = 1
    args.quantization = args.speculative_config = None
    args.spec_method = args.spec_model = args.spec_tokens = None
    args.block_size = args.block_size or profile.block_size
    args.max_model_len = context_of(line, profile)
    args.max_num_seqs = args.max_num_seqs or min(
        ACCELERATOR_DEFAULTS[1], args.max_num_batched_tokens or _CONTEXT
    )
    return args
