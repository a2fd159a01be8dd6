"""A tenant's own lesser work never delays or refuses its urgent work, nor anyone else's."""

import pytest

from ascend_serving.engine.protocol import call_header
from ascend_serving.traces.run import Outcome
from tests.support.features import Extras, Features, run_with
from tests.support.harness import SLO, ours, trace, watch

FLEX = Extras(keys={"background": True})
TWO_PLACES = {"a": {"max_running": 2}}


def with_flex(rows, flex, replica, features=Features(), extras=None, **labels):  # noqa: B008
    workload = trace(*rows, **{"tenant": ["a"] * len(rows)} | labels)
    run = run_with(features, workload, replica, dict.fromkeys(flex, FLEX) | (extras or {}))
    run.assert_nothing_held()
    return run


def refused(run):
    return [i for i, record in enumerate(run.records) if record.outcome is Outcome.REJECTED]


@pytest.mark.parametrize("policy", ["fcfs", "wfq", "priority"])
def test_a_request_takes_the_place_of_its_tenants_lesser_work_that_runs(policy):
    rows = [(0, 500, 150), (0, 500, 150), (1, 500, 5)]
    flex, priority = ([], [2, 1, 0]) if policy == "priority" else ([0, 1], [0] * 3)
    replica = ours(slo=SLO, policy=policy, tenants=TWO_PLACES)
    run = with_flex(rows, flex, replica, priority=priority)
    assert run.records[2].ttft < 0.15 and run.result.preemptions == 1
    assert max(len(step.tokens) for step in run.steps) == 2
    assert [record.output_tokens for record in run.records] == [150, 150, 5]


@pytest.mark.parametrize("flex", [[1, 2], []], ids=["flex", "priority"])
def test_a_request_takes_the_place_of_lesser_work_that_is_queued_whatever_the_threshold(flex):
    rows = [(0, 50, 40), (0.1, 50, 40), (0.1, 50, 40), (0.2, 50, 5)]
    replica = ours(
        "--max-num-seqs 1", policy="priority", preemption_threshold=9, tenants=TWO_PLACES
    )
    run = with_flex(rows, flex, replica, tenant=list("baaa"), priority=[0, 1, 1, 0])
    assert run.steps_of(3)[0] < run.steps_of(1)[0] and not run.result.preemptions


@pytest.mark.parametrize(
    ("role", "load"), [("kv_producer", None), ("kv_both", 3)], ids=["prefill node", "loading"]
)
def test_work_that_cannot_be_preempted_gives_up_its_place_all_the_same(role, load):
    flex = Extras(keys=FLEX.keys, remote_tokens=1024 * bool(load), load_seconds=load)
    replica = ours(chunk_size=512, tenants={"a": {"max_running": 1}})
    run = with_flex([(0, 30_000, 1), (0.2, 500, 1)], [], replica, Features(kv_role=role), {0: flex})
    assert run.records[1].ttft < 0.3 and not refused(run)


@pytest.mark.parametrize("policy", ["fcfs", "wfq"])
@pytest.mark.parametrize(
    "keys",
    [
        {"tenants": {"a": {"max_queued": 8}}},
        {"tenants": {"a": {"max_queued": 8, "max_running": 1}}},
        {"overload": {"max_queued_requests": 8}},
        {"overload": {"max_queued_tokens": 400}},
    ],
)
def test_a_full_queue_sheds_background_work_first(policy, keys):
    rows = [(0, 50, 40)] + [(0.1 + i / 100, 50, 2) for i in range(11)]
    run = with_flex(rows, [*range(1, 8), 11], ours("--max-num-seqs 1", policy=policy, **keys))
    assert refused(run) == [6, 7, 11]


def test_a_tenants_full_queue_sheds_no_other_tenants_work():
    replica = ours("--max-num-seqs 1", tenants={"a": {"max_queued": 1}})
    run = with_flex([(0, 50, 40), *[(0.1, 50, 2)] * 3], [1], replica, tenant=list("abaa"))
    assert refused(run) == [3]


def test_background_work_uses_up_none_of_its_tenants_fair_share():
    rows = [(0, 8000, 400)] * 8 + [(7, 50, 20)] * 20
    tenants = ["a"] * 8 + ["a", "b"] * 10
    replica = ours(policy="wfq", admission={"prefill_max_requests": 1}, slo=SLO)
    run = with_flex(rows, range(8), replica, Features(drafts=1), tenant=tenants)
    first = sorted(range(8, 28), key=lambda index: run.steps_of(index)[0])[:10]
    assert sum(tenants[index] == "a" for index in first) == 5


def test_background_work_gives_up_its_adapters_slot():
    extras = {0: Extras(lora=1, keys=FLEX.keys), 1: Extras(lora=2)}
    run = with_flex([(0, 50, 200), (0.5, 50, 5)], [], ours(), Features(max_loras=1), extras)
    assert run.records[1].ttft < 0.1 and run.records[0].output_tokens == 200


def test_background_work_that_stands_still_gives_up_the_encoders_cache():
    rows = [(0, 3000, 1), (0.05, 1000, 1), *((0.05 + i / 50, 500, 1) for i in range(100))]
    extras = {
        0: Extras(images=((0, 2900, "a"),), keys=FLEX.keys),
        1: Extras(images=((0, 900, "b"),)),
    }
    run = with_flex(rows, [], ours(chunk_size=256), Features(encoder_cache=3000), extras)
    assert run.records[1].ttft < 0.5 and not refused(run)


def test_background_work_does_not_bring_its_tenants_targets_to_others():
    strict = {"a": {"slo": {"ttft_ms": 200, "tpot_ms": 20, "itl_ms": 25}}}
    rows = [(0, 50, 300), (0, 50, 300), (1, 8000, 1)]
    beside, alone = (
        with_flex(rows, [0], ours(slo=SLO, tenants=strict), tenant=[first, "b", "b"])
        for first in "ab"
    )
    assert beside.records[2].ttft == pytest.approx(alone.records[2].ttft, rel=0.02)


@pytest.mark.parametrize(
    ("choices", "flags", "tenants"),
    [(12, "--max-num-seqs 8", {}), (2, "", {"*": {"max_running": 1}})],
)
def test_the_choices_of_a_call_that_has_started_do_not_time_out_behind_each_other(
    choices, flags, tenants
):
    def join(request):
        if int(request.request_id) < choices:
            request.trace_headers = call_header("call", choices)

    replica = ours(flags, overload={"max_wait_ms": 2000}, tenants=tenants)
    run = watch(trace(*[(0, 50, 200)] * (choices + 1)), replica, on_request=join)
    assert refused(run) == [choices] and run.records[choices - 1].ttft > 2
    run.assert_nothing_held()
