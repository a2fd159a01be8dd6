"""A replica's data-parallel ranks: how many the line and the profile give, and how they run."""

import argparse
from collections.abc import Callable
from dataclasses import replace

from vllm.engine.arg_utils import AsyncEngineArgs

from ascend_serving.bench.lockstep import Lockstep
from ascend_serving.bench.profile import Profile
from ascend_serving.bench.replica import Replica, make_replica
from ascend_serving.bench.run import Run, hit_rate
from ascend_serving.bench.simulate import Simulation
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.launch.checkpoint import cause_of
from ascend_serving.errors import UserError

# The default of these two flags in a simulated line, so that a given 1 can be told from none.
NOT_GIVEN = {"tensor_parallel_size": 0, "data_parallel_size": 0}
_MOST_RANKS = 1024
# The flags that join ranks, by how their names begin.
_BETWEEN_RANKS = (
    "data_parallel",
    "enable_expert_parallel",
    "enable_eplb",
    "enable_dbo",
    "nnodes",
    "node_rank",
    "enable_elastic_ep",
    "all2all_backend",
    "distributed_executor",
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


def one_rank(line: argparse.Namespace, profile: Profile) -> Replica:
    """The engine that each of the line's ranks runs."""
    if max(line.decode_context_parallel_size, line.prefill_context_parallel_size) > 1:
        raise UserError("A profile cannot time context parallelism. Take it out, or use replay.")
    joining = [name for name in vars(line) if name.startswith(_BETWEEN_RANKS)]
    line = argparse.Namespace(
        **vars(line) | {name: getattr(AsyncEngineArgs, name, None) for name in joining}
    )
    try:
        return make_replica(line, profile)
    except UserError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"vLLM refuses these flags: {cause_of(error)}") from None


def ranks_in_lockstep(profile: Profile) -> int:
    """Only experts tie ranks together. vLLM runs those of a dense model independently."""
    has_experts = profile.enable_expert_parallel or profile.experts_ms
    return profile.data_parallel_size if has_experts else 1


def run_replica(trace: Trace, replica: Replica, seed: int, static: bool = False) -> Run:
    """The trace over all of the replica's ranks."""
    ranks = replica.profile.data_parallel_size
    if ranks == 1:
        return Simulation(trace, replica, seed, static).run()
    if ranks_in_lockstep(replica.profile) == 1:
        return _run_independently(trace, replica, seed, static)
    if static:
        raise UserError("Static batching is not timed over ranks. Take static out of --against.")
    return Lockstep(trace, replica, ranks, seed).run()


def _run_independently(trace: Trace, replica: Replica, seed: int, static: bool) -> Run:
    """The ranks take the requests in turn. The KV use is the first one's."""
    ranks = replica.profile.data_parallel_size
    shares = [trace.picked(range(rank, len(trace), ranks)) for rank in range(ranks)]
    runs = [Simulation(share, replica, seed, static).run() for share in shares if len(share)]
    records = [runs[index % ranks].records[index // ranks] for index in range(len(trace))]
    cache = {name: sum(run.cache[name] for run in runs) for name in runs[0].cache}
    return replace(
        runs[0],
        rate=trace.rate,
        records=records,
        duration=max(run.duration for run in runs),
        switches=runs[0].switches | {"data_parallel_size": ranks},
        preemptions=sum(run.preemptions or 0 for run in runs),
        cache=cache | ({"hit_rate": hit_rate(records)} if "hit_rate" in cache else {}),
    )
