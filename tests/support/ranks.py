"""A device whose ranks share experts."""

from dataclasses import replace

from ascend_serving.profiles.profile import Profile
from ascend_serving.simulation.loop import Simulation

LOCKSTEP = Profile(
    name="lock-step",
    source="made up: experts over ranks, with prefill outside the graph",
    floor_ms=14,
    base_ms=14,
    experts_ms=25,
    shared_token_us=20,
    token_us=60,
    context_ns=110,
    pair_ns=4,
    prefill_floor_ms=120,
    kv_tokens=310_000,
    block_size=128,
    enable_expert_parallel=True,
)


def in_lockstep(workload, replica, ranks=2, **changes):
    profile = LOCKSTEP.model_copy(update={"data_parallel_size": ranks, **changes})
    return Simulation(workload, replace(replica, profile=profile))
