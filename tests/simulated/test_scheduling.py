"""What the policy achieves, in simulation on a virtual clock."""

import math

import numpy as np
import pytest

from ascend_serving.scheduler.job import Target
from ascend_serving.traces.run import Outcome
from ascend_serving.traces.synthetic import synthetic
from tests.support.harness import SLO, Watched, attainment, ours, stock, trace, watch

TARGET = Target(2, 0.05)
# Gives the cost model something to learn from before the part under test.
WARM_UP = [(0.5 * i, 300 + 400 * (i % 4), 20) for i in range(10)]


@pytest.mark.parametrize(
    "keys", [{"order": "shortest"}, {"order": "deadline"}, {"slo": SLO}], ids=str
)
def test_a_short_prompt_overtakes_a_long_one(keys):
    run = Watched(trace((0, 8192, 1), (0.2, 32, 4)), ours(chunk_size=512, **keys))
    run.until(lambda: "1" in run.requests)
    arrived = len(run.steps) - 1
    run.run()
    assert run.steps_of(1)[0] - arrived < 2
    assert run.records[1].token_times[0] < run.records[0].token_times[0]


def test_arrival_order_lets_nobody_overtake():
    run = watch(trace((0, 8192, 1), (0.2, 32, 4)), ours(chunk_size=512))
    assert run.records[0].token_times[0] <= run.records[1].token_times[0]


def test_shortest_counts_max_tokens():
    def limit(request):
        request.max_tokens = 5000 if request.request_id == "0" else 5

    run = watch(
        trace((0, 500, 5), (0, 510, 5)), ours(chunk_size=512, order="shortest"), on_request=limit
    )
    assert run.steps[0].tokens[1] == 510


def test_prefix_order_serves_the_longest_cached_first():
    rows = [(0, 2048, 1), (1, 2100, 1), (1, 2100, 1)]
    workload = trace(*rows, prefixes=[[1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4]])
    run = watch(workload, ours("--enable-prefix-caching", chunk_size=512, order="prefix"))
    assert run.steps[run.steps_of(2)[0]].tokens[2] == 2100 - 2048
    assert run.steps_of(2)[0] <= run.steps_of(1)[0] < run.steps_of(1)[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"order": "shortest"}, {"order": "prefix"}, {"slo": SLO}], ids=str
)
def test_no_order_starves_a_long_prompt_under_endless_short_ones(keys):
    flood = [(i / 40, 700, 1) for i in range(2400)]
    rows = sorted([*flood, (1.001, 3000, 1)])
    prefixes = [[] if prompt == 3000 else [1] for _, prompt, _ in rows]
    flags = "--enable-prefix-caching" if keys.get("order") == "prefix" else ""
    run = watch(trace(*rows, prefixes=prefixes), ours(flags, chunk_size=512, **keys))
    (long,) = [record for record in run.records if record.prompt_tokens == 3000]
    assert long.token_times[0] < 45


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_in_overload_late_requests_get_their_share_of_prefill(share):
    rows = [(0, 20_000, 1)] * 30 + [(1 + i / 30, 500, 1) for i in range(900)]
    run = watch(trace(*rows), ours(slo=SLO, overload={"late_share": share}))
    chunks = [chunk for record in run.records[:30] for chunk in record.chunks]
    late = sum(end - start for start, end in chunks if 5 < start < 30)
    assert share * 0.9 < late / 25 < share + 0.2


def test_decodes_keep_their_pace_through_a_long_prefill():
    rows = [*WARM_UP, (6, 100, 150), (6.2, 30_000, 1)]
    times = watch(trace(*rows), ours(slo=SLO)).records[-2].token_times
    behind = [time - times[0] - k * 0.05 for k, time in enumerate(times)]
    assert max(behind) < 0.005


def test_the_slack_of_an_answer_that_is_ahead_is_spent_on_larger_chunks():
    run = watch(trace(*WARM_UP, (6, 100, 300), (8, 15_000, 1)), ours(slo=SLO))
    assert max(np.diff(run.records[-2].token_times)) > 0.1
    assert all(record.meets(TARGET) for record in run.records[-2:])


def test_itl_caps_every_gap():
    run = watch(trace(*WARM_UP, (6, 100, 300), (8, 15_000, 1)), ours(slo=SLO | {"itl_ms": 50}))
    assert max(np.diff(run.records[-2].token_times)) < 0.05


def test_steps_end_on_the_devices_tile():
    run = watch(synthetic(120, 0).at_rate(math.inf), ours(slo=SLO))
    sizes = [
        sum(step.tokens.values())
        for step in run.steps[20:]
        if max(step.tokens.values(), default=0) > 1
    ]
    assert np.mean([size % 128 == 0 for size in sizes]) > 0.9


def test_a_request_brings_its_own_targets():
    def tighten(request):
        if request.request_id == "10":
            request.sampling_params.extra_args = {"tpot_ms": 30}
        if request.request_id == "12":
            request.sampling_params.extra_args = {"ttft_ms": 450}

    rows = [*WARM_UP, (6, 100, 60), (6.1, 3000, 1), (6.1, 3100, 1), (6.1, 9000, 1)]
    plain, tight = (watch(trace(*rows), ours(slo=SLO), on_request=f) for f in (id, tighten))
    assert tight.records[10].tpot <= 0.03 < plain.records[10].tpot
    assert tight.records[12].token_times[0] < tight.records[11].token_times[0]
    assert tight.records[12].ttft < 0.8 * plain.records[12].ttft


def test_a_target_that_the_device_cannot_meet_still_batches():
    workload = synthetic(60, 0).at_rate(math.inf)
    hopeless = watch(workload, ours(slo={"ttft_ms": 1, "tpot_ms": 1})).result
    assert hopeless.duration < 1.3 * watch(workload, stock()).result.duration


@pytest.mark.slow
def test_more_requests_meet_the_target_than_under_any_fixed_budget():
    workload = synthetic(250, 1).at_rate(9)
    best = max(
        attainment(watch(workload, stock(f"--max-num-batched-tokens {budget}")), TARGET)
        for budget in (384, 512, 1024)
    )
    assert attainment(watch(workload, ours(slo=SLO)), TARGET) > best + 0.15


@pytest.mark.slow
def test_admission_by_future_memory_avoids_preemptions():
    workload = synthetic(200, 2).scaled(0.5, 1.5).at_rate(math.inf)
    before, after = (watch(workload, make(kv_tokens=20_000)).result for make in (stock, ours))
    assert after.preemptions <= before.preemptions / 5
    assert after.duration < before.duration * 1.03


def test_a_ratio_of_one_never_preempts():
    def limit(request):
        request.max_tokens = 600

    replica = ours(kv_tokens=4096, admission={"new_token_ratio": 1})
    run = watch(trace(*[(0, 200, 600)] * 12), replica, on_request=limit)
    assert run.result.preemptions == 0
    assert max(len(step.tokens) for step in run.steps) == 4


def test_admission_limits():
    replica = ours(admission={"max_running_requests": 3, "prefill_max_requests": 1})
    run = watch(trace(*[(0, 50, 20)] * 8), replica)
    assert max(len(step.tokens) for step in run.steps) == 3
    assert max(sum(n > 1 for n in step.tokens.values()) for step in run.steps) == 1


@pytest.mark.parametrize(
    ("limits", "served", "reason"),
    [
        ({"max_queued_requests": 4}, 4, "queue_full"),
        ({"max_queued_tokens": 650}, 6, "queue_full"),
        ({"max_wait_ms": 2000}, 3, "waited_too_long"),
    ],
)
def test_overload_sheds_the_excess(limits, served, reason):
    run = watch(trace(*[(0, 100, 50)] * 20), ours("--max-num-seqs 1", overload=limits))
    assert [record.outcome for record in run.records] == (
        [Outcome.COMPLETED] * served + [Outcome.REJECTED] * (20 - served)
    )
    assert reason in run.records[-1].error
    run.assert_nothing_held()


@pytest.mark.parametrize(("static", "round_"), [(False, 3), (True, 6)])
def test_a_free_seat_is_refilled_at_once_unless_batches_are_static(static, round_):
    replica = (stock if static else ours)("--max-num-seqs 3 --no-async-scheduling")
    run = watch(trace((0, 1, 2), (0, 1, 5), (0, 1, 3), (0.02, 1, 1)), replica, static=static)
    assert run.steps_of(3) == [round_ - 1]


@pytest.mark.parametrize("keys", [{}, {"slo": SLO}], ids=str)
def test_small_prompts_fill_in_while_a_large_one_waits_for_memory_and_it_keeps_its_turn(keys):
    rows = [*((0, 22_000, 500 + 150 * n) for n in range(3)), (9, 100_000, 2)]
    chats = [(9.5 + n / 2, 300, 100) for n in range(60)]
    replica = ours("--max-model-len 131072", kv_tokens=140_000, **keys)
    alone, run = (watch(trace(*rows, *more), replica) for more in ([], chats))
    large = run.records[3]
    before = [chat for chat in run.records[4:] if chat.arrival < large.chunks[0][0] - 2]
    assert len(before) > 10 and all(chat.ttft < 2 for chat in before)
    # The chats make each step a little longer, so compare how far the earlier answers have got.
    assert ended_before(run, large) == ended_before(alone, alone.records[3]) == 2


def ended_before(run, record):
    return sum(other.token_times[-1] <= record.chunks[0][0] for other in run.records[:3])


@pytest.mark.parametrize("policy", ["fcfs", "priority", "wfq"])
def test_asking_for_a_plan_changes_nothing(policy):
    workload = synthetic(40, 4).scaled(1, 0.2).at_rate(30).mixed("tenant", {"a": 1, "b": 2}, 0)
    tenants = {"a": {"max_running": 3}, "b": {"priority": 1} if policy == "priority" else {}}
    replica = ours(kv_tokens=12_000, slo=SLO, policy=policy, tenants=tenants)
    asked = Watched(workload, replica)
    with asked.clock():
        while asked.advance():
            asked.scheduler.planner.plan(asked.now + 40)
    assert asked.steps == watch(workload, replica).steps
