"""Our scheduler on ranks in lock-step, on the virtual clock."""

import random
from dataclasses import replace

import pytest

from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.job import NO_TARGET, Target
from ascend_serving.traces.run import Outcome
from ascend_serving.traces.synthetic import synthetic
from tests.support.harness import ours, stock, trace
from tests.support.ranks import LOCKSTEP, in_lockstep

SLO, TARGET = {"ttft_ms": 3000, "tpot_ms": 70}, Target(3, 0.07)
OVERLAP = ["--async-scheduling", "--no-async-scheduling"]
# The cost model learns from these. Later requests go to the two ranks in turn.
WARM_UP = [(2.0 * n, 300 * (n + 1), 12) for n in range(12)]


def simulate(workload, replica, ranks=2):
    simulation = in_lockstep(workload, replica, ranks)
    simulation.run()
    return simulation


def after_warm_up(replica, *rows, **labels):
    rows = [(30 + arrival, *lengths) for arrival, *lengths in rows]
    labels = {name: [None] * len(WARM_UP) + values for name, values in labels.items()}
    return simulate(trace(*WARM_UP, *rows, **labels), replica).records[len(WARM_UP) :]


@pytest.mark.each_vllm
@pytest.mark.parametrize("overlap", OVERLAP)
def test_a_prompt_keeps_to_the_slack_of_another_ranks_decode(overlap):
    rows = (0, 100, 30), (0.2, 24_000, 2)
    decoding, _ = after_warm_up(stock(overlap), *rows)
    assert decoding.tpot > TARGET.tpot
    decoding, prompt = after_warm_up(ours(overlap, slo=SLO | {"ttft_ms": 8000}), *rows)
    assert decoding.tpot <= TARGET.tpot and prompt.ttft < 8


@pytest.mark.parametrize("overlap", OVERLAP)
def test_an_idle_rank_learns_what_the_others_steps_cost(overlap):
    simulation = simulate(trace((0, 4000, 200)), ours(overlap, slo=SLO))
    busy, idle = (scheduler.planner for scheduler in simulation.schedulers)
    steps = [[(s.work, s.seconds) for s in policy.timeline.samples] for policy in (busy, idle)]
    assert steps[0][-201:] == steps[1][-201:] and steps[1][-201][0].prefill
    for work, seconds in steps[1]:
        assert seconds == pytest.approx(LOCKSTEP.seconds(work, [Work()]), rel=0.15)


def test_ranks_prefill_in_the_same_steps_and_meet_targets_that_vllm_misses():
    workload = synthetic(120, seed=1).scaled(1, 0.4).at_rate(7)
    records = simulate(workload, ours(slo=SLO)).records
    steps = [chunk for record in records for chunk in record.chunks]
    theirs = simulate(workload, stock("--max-num-batched-tokens 8192")).records
    assert sum(r.meets(TARGET) for r in records) > 110 > 2 * sum(r.meets(TARGET) for r in theirs)
    assert len(set(steps)) < 0.6 * len(steps)


TOO_MANY_STEPS = pytest.mark.xfail(
    strict=True, reason="7: longer waits would cost the prompts more than they save the decodes"
)


@pytest.mark.parametrize("steps", [8, pytest.param(5, marks=TOO_MANY_STEPS)])
def test_small_prompts_share_steps_even_where_no_decode_can_be_on_time(steps):
    rows = [(0, 50, 400)] * 40 + [(3 + i / 10, 100, 2) for i in range(40)]
    small = after_warm_up(ours(slo=SLO | {"tpot_ms": 20}), *rows)[-40:]
    assert len({record.chunks[0] for record in small}) <= steps
    assert all(record.ttft < TARGET.ttft for record in small)


def test_a_tpot_that_leaves_no_slack_starves_no_other_rank():
    _, prompt = after_warm_up(ours(slo=SLO | {"tpot_ms": 17}), (0, 100, 900), (1, 1000, 2))
    assert prompt.ttft < 3


DECODE_NODE = '--kv-transfer-config {"kv_connector":"MooncakeConnectorV1","kv_role":"kv_consumer"}'


@pytest.mark.parametrize(
    ("flags", "keys", "needs"),
    [
        ("", {"slo": SLO}, True),
        ("", {"tenants": {"a": {"slo": SLO}}}, True),
        ("", {}, False),
        ("", {"slo": SLO, "chunked_prefill_enabled": False}, False),
        (DECODE_NODE, {"slo": SLO}, False),
    ],
)
def test_a_rank_needs_the_others_only_where_it_may_hold_prefill(flags, keys, needs):
    (rank, _) = in_lockstep(trace((0, 100, 2)), ours(flags, **keys)).schedulers
    assert rank.planner.needs_others() == rank.planner.report(0.0).needs_others == needs


def test_a_reload_starts_and_stops_the_sharing():
    simulation = in_lockstep(trace((0, 100, 300)), ours())
    busy, idle = (scheduler.planner for scheduler in simulation.schedulers)
    for target, learns in [(NO_TARGET, False), (TARGET, True), (NO_TARGET, False)] * 2:
        busy.reconfigure(replace(busy.settings, target=target))
        before = len(busy.timeline.samples), len(idle.timeline.samples)
        with simulation.clock():
            for _ in range(30):
                simulation.advance()
        assert len(busy.timeline.samples) > before[0] + 25
        assert (len(idle.timeline.samples) > before[1]) == learns


def test_with_no_target_no_prompt_is_held():
    _, prompt = after_warm_up(ours(), (0, 100, 100), (0.13, 1000, 2))
    assert prompt.ttft < 0.2


def test_background_prompts_stay_out_of_the_steps_of_another_ranks_prompt():
    rows = (0, 6000, 2), (0.3, 6000, 2)
    prompt, background = after_warm_up(ours(slo=SLO), *rows, background=[None, True])
    assert background.chunks[0][0] >= prompt.chunks[-1][0] > background.arrival


@pytest.mark.parametrize("seed", range(6))
def test_every_request_ends_and_nothing_is_kept(seed):
    rng = random.Random(seed)
    keys = rng.choice([{"slo": SLO}, {"slo": {"ttft_ms": 1, "tpot_ms": 1}}, {"slo": SLO}, {}])
    keys |= rng.choice([{}, {"policy": "priority"}, {"chunked_prefill_enabled": False}])
    flags = f"--max-model-len 4096 --max-num-seqs {rng.choice([2, 8])} {OVERLAP[seed % 2]}"
    rows = sorted((rng.uniform(0, 4), rng.randint(1, 3000), rng.randint(1, 60)) for _ in range(30))
    background = rng.choices([None, None, True], k=len(rows))
    workload = trace(*rows, background=background, priority=rng.choices([0, -1], k=len(rows)))
    simulation = simulate(workload, ours(flags, kv_tokens=6000, **keys), ranks=3)
    assert all(record.outcome is Outcome.COMPLETED for record in simulation.records)
    for scheduler in simulation.schedulers:
        policy = scheduler.planner
        assert not (scheduler.requests or policy.waiting or policy.prefilling or policy.decoding)
        assert policy.timeline.in_flight_time == 0


@pytest.mark.parametrize(
    "flags",
    [
        '--speculative-config {"method":"mtp","num_speculative_tokens":2}',
        '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_producer"}',
        '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_consumer"}',
    ],
)
def test_ranks_that_speculate_or_are_one_side_of_a_pair_do_no_worse_than_vllm(flags):
    workload = synthetic(60, seed=2).scaled(1, 0.3).at_rate(6)
    theirs, records = (
        simulate(workload, replica).records
        for replica in (stock(f"{flags} --max-num-batched-tokens 8192"), ours(flags, slo=SLO))
    )
    assert [r.output_tokens for r in records] == [r.output_tokens for r in theirs]
    assert sum(r.meets(TARGET) for r in records) >= max(55, sum(r.meets(TARGET) for r in theirs))
