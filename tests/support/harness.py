"""The real scheduler under the simulator, with every step kept for inspection."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np

from ascend_serving.cli.flags import parse_line
from ascend_serving.engine.compat.emulation import runner_output
from ascend_serving.planning.score import Goal
from ascend_serving.profiles.profile import Profile
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import make_replica
from ascend_serving.traces.trace import Trace

SLO = {"ttft_ms": 2000, "tpot_ms": 50}
MODES = {
    "whole": {"chunked_prefill_enabled": False},
    "chunked": {"chunk_size": 512},
    "slo": {"slo": SLO},
}

PLAIN = Profile(
    name="plain",
    source="made up: a dense model, with no fixed cost for prefill",
    floor_ms=15,
    base_ms=5,
    token_us=70,
    context_ns=100,
    pair_ns=4,
    draft_ms=1.8,
    transfer_us=8.7,
    host_us=8,
    kv_kib=128,
    tile=128,
    kv_tokens=310_000,
    block_size=128,
)
DEVICES = {
    name: PLAIN.model_copy(update=changes)
    for name, changes in {
        "dense": {},
        "eager": {"prefill_floor_ms": 80},
        "experts": {"floor_ms": 1, "base_ms": 12, "token_us": 45, "tile": 1, "context_ns": 30}
        | {"experts_ms": 30, "prefill_floor_ms": 70},
        "noisy": {"noise": 0.25, "stall_share": 0.01, "stall_ms": 300},
        "stepped": {"token_us": 0, "token_steps_ms": {96: 10, 320: 24, 700: 52, 1500: 105}},
    }.items()
}


@cache
def _replica(flags, config, kv_tokens):
    profile = PLAIN.model_copy(update={"kv_tokens": kv_tokens})
    line = parse_line(
        ["model", "--no-enable-prefix-caching", *flags.split(), "--additional-config", config]
    )
    return make_replica(line, profile)


def ours(flags="", kv_tokens=310_000, beside=None, **keys):
    """`beside` has vllm-ascend's own keys."""
    keys = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"} | keys
    return _replica(
        flags, json.dumps({"ascend_scheduler_config": keys} | (beside or {})), kv_tokens
    )


def stock(flags="", kv_tokens=310_000, beside=None):
    return _replica(flags, json.dumps(beside or {}), kv_tokens)


def trace(*rows, prefixes=None, **labels):
    """Each row is an arrival time, a prompt length and an output length."""
    arrivals, prompts, outputs = zip(*rows, strict=True)
    return Trace(
        np.array(arrivals, float), np.array(prompts), np.array(outputs), prefixes, labels=labels
    )


@dataclass
class Seen:
    tokens: dict
    preempted: set


class Watched(Simulation):
    """`on_request` may change each request before the scheduler sees it."""

    def __init__(self, *args, on_request=lambda request: None, **kwargs):
        super().__init__(*args, **kwargs)
        (self.scheduler,), (self.group,), self.steps = self.schedulers, self.groups, []
        self._on_request = on_request
        self._free_at_start = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def _request(self, index):
        request = super()._request(index)
        self._on_request(request)
        return request

    def _execute(self, output):
        assert len(self.steps) < 200_000, "the scheduler is stuck"
        tokens = {int(i): n for i, n in output.num_scheduled_tokens.items()}
        self.steps.append(Seen(tokens, {int(i) for i in output.preempted_req_ids}))
        return super()._execute(output)

    def until(self, condition):
        with self.clock():
            while not condition():
                assert self.advance(), "it ended first"

    def steps_of(self, request):
        return [i for i, step in enumerate(self.steps) if request in step.tokens]

    def assert_nothing_held(self):
        scheduler, policy = self.scheduler, self.scheduler.planner
        assert scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == self._free_at_start
        assert scheduler.get_request_counts() == (0, 0) and not scheduler.requests
        assert not (policy.waiting or policy.prefilling or policy.decoding or policy.backlog.tokens)
        assert not (policy._loading or policy.landed or policy.sessions or scheduler._last_turns)
        assert not (policy.gate.held or policy._to_find_on_host)
        assert not (scheduler._misses or scheduler._declined_loads)
        assert not (policy._order or policy.quotas._taken or policy.quotas._held)
        assert not (policy._present or policy._by_bound or policy._turns._next)
        assert not any(getattr(scheduler.encoder_cache_manager, "cached", {}).values())


def attainment(run, target):
    return Goal(target).score(run.records).attainment


def watch(*args, **kwargs):
    simulation = Watched(*args, **kwargs)
    simulation.result = simulation.run()
    return simulation


def answer(scheduler, output, tokens=lambda request_id: [1]):
    """What a model runner returns for a step, with no trace behind it."""
    ids = list(output.num_scheduled_tokens)
    sampled = [[] if scheduler.requests[i].is_prefill_chunk else tokens(i) for i in ids]
    return runner_output(ids, sampled_token_ids=sampled)
