"""Conditions under which a scheduler with a target could lose to one without, in simulation."""

from dataclasses import replace

import numpy as np
import pytest

from ascend_serving.cli.flags import parse_simulated_line
from ascend_serving.engine.scheduling.status import describe
from ascend_serving.planning.arithmetic import Costs
from ascend_serving.planning.tuner import BUDGET, Tuner, climb
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.traces.synthetic import synthetic
from tests.support.harness import DEVICES, SLO, Watched, attainment, ours, stock, trace, watch

WARM_UP = [(0.5 * i, 300 + 400 * (i % 4), 20) for i in range(10)]


def on(device, replica):
    return replace(replica, profile=DEVICES[device].model_copy())


def asking(keys, who):
    def ask(request):
        if who(int(request.request_id)):
            request.sampling_params.extra_args = keys

    return ask


def worst_wait(records):
    return max(record.ttft for record in records)


def mean_latency(run):
    return np.mean([record.token_times[-1] - record.arrival for record in run.records])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "rate", "tpot"), [("eager", 6, 50), ("experts", 3, 45), ("noisy", 6, 50)]
)
def test_hard_devices(device, rate, tpot):
    workload, target = synthetic(120, 3).at_rate(rate), Target(2, tpot / 1000)
    theirs = watch(workload, on(device, stock("--max-num-batched-tokens 2048"))).result
    run = watch(workload, on(device, ours(slo=SLO | {"tpot_ms": tpot}))).result
    assert attainment(run, target) >= attainment(theirs, target)
    assert run.duration < theirs.duration / 0.9
    assert mean_latency(run) < 1.25 * mean_latency(theirs)
    assert worst_wait(run.records) < 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "rate", "tpot"),
    [("eager", 6, 50), ("experts", 3, 45), ("noisy", 6, 50)],
)
def test_hard_devices_against_vllm_at_its_best(device, rate, tpot):
    workload, target = synthetic(120, 3).at_rate(rate), Target(2, tpot / 1000)
    replica = on(device, ours(slo=SLO | {"tpot_ms": tpot}))
    line = parse_simulated_line(["--no-enable-prefix-caching"])
    tuner = Tuner(line, replica, Costs(replica.profile))

    def share(replica):
        return attainment(Coasting(workload, replica).run(), target)

    starts = [*tuner.starts(workload, target.tpot, target.ttft), {BUDGET: 2048}]
    _, best = climb(starts, tuner.neighbours, lambda tuning, _: share(tuner.replica(tuning)))
    assert attainment(watch(workload, replica).result, target) >= best - 0.02


def test_small_prompts_share_the_fixed_cost_of_an_eager_step():
    rows = [*WARM_UP, *[(6, 50, 300)] * 30, *((8 + i / 8, 100, 2) for i in range(24))]
    run = watch(trace(*rows), on("eager", ours(slo=SLO | {"tpot_ms": 100})))
    small = run.records[-24:]
    assert len({record.chunks[0] for record in small}) <= 8
    assert worst_wait(small) < 0.75


def test_waiting_for_more_prompts_leaves_time_for_the_step_itself():
    rows = [*[(0, 50, 900)] * 12, *((2 + i / 7, 60 + 90 * (i % 5), 2) for i in range(60))]
    run = watch(trace(*rows), on("eager", ours(slo={"ttft_ms": 300, "tpot_ms": 75})))
    assert worst_wait(run.records[12:]) < 0.3


@pytest.mark.parametrize("bound", [8, 20])
def test_long_prompts_keep_the_bound_under_endless_short_ones(bound):
    rows = sorted([(1, 12_000, 1)] * 3 + [(i / 22, 500, 1) for i in range(660)])
    run = watch(trace(*rows), ours(slo=SLO | {"max_ttft_ms": bound * 1000}))
    assert 2 < worst_wait(run.records) < bound


def test_overload_is_reported_and_goodput_is_protected():
    rows = [(i / 8, 6000 if i % 2 else 300, 1) for i in range(240)]
    run = Watched(trace(*rows), ours(slo=SLO | {"max_ttft_ms": 5000}))
    run.until(lambda: run.now > 0.5)
    assert not describe(run.scheduler)["overloaded"]
    run.until(lambda: run.now > 25)
    assert describe(run.scheduler)["overloaded"]
    assert attainment(run.run(), Target(2, 0.05)) > 0.4


@pytest.mark.parametrize("tpot_ms", [12, 16.5])
def test_a_bystander_is_unharmed_by_anothers_tight_target(tpot_ms):
    rows = [*WARM_UP, *[(6, 300, 400)] * 33, (9, 1500, 1)]
    ask = asking({"tpot_ms": tpot_ms}, lambda index: index == 42)
    assert watch(trace(*rows), ours(slo=SLO), on_request=ask).records[-1].ttft < 0.4


def test_a_prompt_is_served_at_once_after_a_pause_of_the_engine():
    run = Watched(trace(*WARM_UP, *[(6, 100, 2000)] * 4, (26, 1500, 1)), ours(slo=SLO))
    run.until(lambda: run.now > 7)
    run.group.free_at += 19
    run.until(lambda: run.records[-1].token_times)
    assert run.records[-1].ttft < 0.4


def test_a_cap_on_gaps_just_above_the_decode_step_does_not_block_prefill():
    rows = [(0, 100, 900), *((1 + i, 1000, 50) for i in range(10))]
    assert worst_wait(watch(trace(*rows), ours(slo=SLO | {"itl_ms": 16})).records) < 1


def test_the_target_of_a_tenant_that_sends_nothing_has_no_effect():
    workload = trace(*[(0, 2000, 30)] * 20)
    silent = {"fast": {"slo": {"ttft_ms": 100, "tpot_ms": 20}}}
    assert watch(workload, ours(tenants=silent)).steps[-1] == watch(workload, ours()).steps[-1]
    assert watch(workload, ours(slo=SLO, tenants=silent)).now == watch(workload, ours(slo=SLO)).now


def test_asking_for_a_tighter_ttft_is_never_worse_than_not_asking():
    workload = trace(*[(i / 16, 600 + 150 * (i % 9), 2) for i in range(400)])
    plain, asked = (
        watch(workload, ours(slo=SLO), on_request=asking(keys, lambda i: i % 10 == 0)).records[::10]
        for keys in ({}, {"ttft_ms": 1000})
    )
    assert sum(r.ttft <= 2 for r in asked) >= sum(r.ttft <= 2 for r in plain)
    assert np.median([r.ttft for r in asked]) <= np.median([r.ttft for r in plain])


def test_a_decode_that_has_just_begun_lends_a_prompt_the_time_to_be_on_time():
    rows = [(2 * i, 300 + 900 * (i % 4), 100) for i in range(20)]
    rows += [(50, 500, 100), (50.03, 4700, 100)]
    run = watch(trace(*rows), ours(slo={"ttft_ms": 500, "tpot_ms": 22}))
    assert all(record.meets(Target(0.5, 0.022)) for record in run.records[-2:])
