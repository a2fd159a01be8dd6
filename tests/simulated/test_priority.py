"""Priorities and displacement, against vLLM's real scheduler."""

import pytest

from ascend_serving.traces.run import Outcome
from tests.support.harness import MODES, ours, trace, watch


def preempted(run):
    return [request for step in run.steps for request in step.preempted]


def first_tokens(run):
    return [record.token_times[0] for record in run.records]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("sense", "urgent"), [("lower_first", -1), ("higher_first", 9)])
def test_an_urgent_request_takes_one_seat(mode, sense, urgent):
    flags = "--max-num-seqs 2 --max-model-len 2048 --scheduling-policy priority"
    rows = [(0, 100, 200), (0, 100, 200), (1, 100, 5)]
    run = watch(
        trace(*rows, priority=[0, 0, urgent]), ours(flags, priority_order=sense, **MODES[mode])
    )
    assert len(preempted(run)) == 1 and run.records[2].ttft < 0.1
    assert [record.output_tokens for record in run.records] == [200, 200, 5]
    run.assert_nothing_held()


@pytest.mark.parametrize(("priority", "threshold"), [(0, 1), (0, 0), (-2, 3)])
def test_nobody_is_displaced_under_the_threshold(priority, threshold):
    replica = ours("--max-num-seqs 2", policy="priority", preemption_threshold=threshold)
    run = watch(
        trace((0, 100, 200), (0, 100, 200), (1, 100, 5), priority=[0, 0, priority]), replica
    )
    assert not preempted(run) and run.records[2].ttft > 1


def limited(request):
    request.max_tokens = 100


@pytest.mark.parametrize(
    ("prompt", "priorities", "victims"),
    [(1500, [0, 0, 0, 0], 1), (2600, [0, 0, 0, 0], 2), (2600, [0, -5, -5, -5], 0)],
)
def test_for_memory_as_few_go_as_make_room_and_none_in_vain(prompt, priorities, victims):
    rows = [(0, 1030, 60)] + [(0, 1030, 100)] * 3 + [(0.8, prompt, 5)]
    replica = ours(kv_tokens=42 * 128, policy="priority")
    run = watch(trace(*rows, priority=[*priorities, -1]), replica, on_request=limited)
    assert len(preempted(run)) == victims
    assert (run.records[4].ttft < 0.5) == bool(victims)


@pytest.mark.parametrize(("priorities", "victim"), [([0, 0, 0], 1), ([1, 0, 0], 0)])
def test_victims_go_by_least_urgency_then_least_work_lost(priorities, victim):
    rows = [(0, 900, 200), (1, 100, 200), (2, 900, 200), (2.5, 100, 5)]
    run = watch(
        trace(*rows, priority=[*priorities, -1]), ours("--max-num-seqs 3", policy="priority")
    )
    assert preempted(run) == [victim]


def test_when_memory_runs_out_in_a_step_the_least_urgent_goes():
    replica = ours(kv_tokens=2600, policy="priority", admission={"new_token_ratio": 0})
    run = watch(trace((0, 900, 600), (0.2, 900, 600), priority=[5, 0]), replica)
    assert set(preempted(run)) == {0}
    assert not any(step.preempted & set(step.tokens) for step in run.steps)


def test_low_priority_finishes_under_endless_urgent_traffic():
    rows = sorted([(i / 16, 1000, 1) for i in range(1000)] + [(1.001, 2000, 20)])
    priorities = [int(prompt == 2000) for _, prompt, _ in rows]
    run = watch(trace(*rows, priority=priorities), ours(policy="priority"))
    assert 30 < run.records[priorities.index(1)].token_times[-1] < 45


def test_overload_sheds_the_least_urgent():
    replica = ours("--max-num-seqs 1", policy="priority", overload={"max_queued_requests": 2})
    run = watch(trace(*[(0, 100, 5)] * 5, priority=[3, 5, 1, 4, 2]), replica)
    assert [r.priority for r in run.records if r.outcome is Outcome.COMPLETED] == [1, 2]
    run.assert_nothing_held()


def test_the_order_works_within_a_class():
    rows = [(0, 3000, 1), (0, 600, 1), (0, 2000, 1), (0, 550, 1)]
    replica = ours(policy="priority", order="shortest", chunk_size=512)
    times = first_tokens(watch(trace(*rows, priority=[0, 0, 1, 1]), replica))
    assert times[1] < times[0] < times[3] < times[2]
