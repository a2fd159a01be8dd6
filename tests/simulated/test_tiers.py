"""Background work, a tenant's own priority and wait, and new settings in mid-run."""

from dataclasses import replace

import pytest

from ascend_serving.config.errors import LaunchError
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import PolicyName, Tenant
from ascend_serving.traces.run import Outcome
from tests.support.harness import MODES, SLO, Watched, ours, trace, watch

NIGHT = {"night": {"background": True}}


def beside_night(night, chat):
    return trace(*night, *chat, tenant=["night"] * len(night) + ["chat"] * len(chat))


@pytest.mark.parametrize(
    ("policy", "mode"), [("fcfs", "slo"), ("wfq", "chunked"), ("priority", "whole")]
)
@pytest.mark.parametrize(("flags", "kv_tokens"), [("--max-num-seqs 2", 310_000), ("", 2600)])
def test_background_work_gives_up_its_seat_and_memory(policy, mode, flags, kv_tokens):
    flags += " --max-model-len 2048"
    replica = ours(flags, kv_tokens, policy=policy, tenants=NIGHT, **MODES[mode])
    run = watch(beside_night([(0, 900, 60)] * 3, [(0.5, 1000, 5)]), replica)
    assert run.records[-1].ttft < 0.25
    assert {request for step in run.steps for request in step.preempted} in ({0}, {1})
    assert [record.output_tokens for record in run.records] == [60, 60, 60, 5]
    run.assert_nothing_held()


def test_background_decodes_never_cost_others_their_tpot():
    """A step that held all of them would take 30 ms."""
    workload = beside_night([(0, 6000, 250)] * 24, [(12.5, 100, 60)])
    run = watch(workload, ours(slo=SLO | {"tpot_ms": 22}, tenants=NIGHT))
    assert run.records[-1].tpot <= 0.022
    assert 10 < sum(len(run.steps[step].tokens) > 20 for step in run.steps_of(24)) < 50


@pytest.mark.slow
def test_endless_background_work_fills_the_device_and_leaves_chat_on_target():
    night, chat = [(0, 1000, 100)] * 260, [(2 + i / 4, 1000, 100) for i in range(80)]
    workload = beside_night(night, chat)
    run = watch(workload, ours(slo=SLO, tenants=NIGHT))
    assert all(record.ttft < 0.5 and record.tpot <= 0.05 for record in run.records[260:])
    assert run.now < watch(workload, ours()).now / 0.9


def test_a_request_can_ask_to_be_background_work_and_is_shed_first():
    def ask(request):
        request.sampling_params.extra_args = {"background": request.request_id == "0"}

    replica = ours("--max-num-seqs 1", policy="wfq", overload={"max_queued_requests": 2})
    run = watch(trace(*[(0, 50, 5)] * 3), replica, on_request=ask)
    assert [record.outcome is Outcome.COMPLETED for record in run.records] == [False, True, True]


def test_a_tenants_priority_is_that_of_requests_which_name_none():
    replica = ours("--max-num-seqs 1", tenants={"gold": {"priority": -2}})
    workload = trace(*[(0, 50, 2)] * 3, tenant=["other", "gold", "gold"], priority=[0, 1, 0])
    other, lowered, gold = (record.ttft for record in watch(workload, replica).records)
    assert gold < other < lowered


def test_a_priority_above_the_tenants_own_limit_is_refused():
    with pytest.raises(LaunchError, match="more urgent than its max_priority"):
        ours(tenants={"gold": {"priority": -2, "max_priority": -1}})


def test_a_tenant_has_its_own_longest_wait():
    tenants = {"hasty": {"max_wait_ms": 100}, "patient": {"max_wait_ms": 9000}}
    replica = ours("--max-num-seqs 1", overload={"max_wait_ms": 500}, tenants=tenants)
    run = watch(trace(*[(0, 50, 60)] * 4, tenant=["a", "patient", "a", "hasty"]), replica)
    served = [record.outcome is Outcome.COMPLETED for record in run.records]
    assert served == [True, True, False, False]


def reconfigured(workload, replica, when, **changes):
    run = Watched(workload, replica)
    run.until(lambda: run.now > when)
    policy, run.changed_at = run.scheduler.planner, len(run.steps)
    policy.reconfigure(replace(policy.settings, **changes))
    run.run()
    run.assert_nothing_held()
    return run


@pytest.mark.parametrize(("before", "after"), [(None, 2), (1, 3), (3, 1)])
def test_a_new_quota_counts_those_who_run_and_loses_nobody(before, after):
    replica = ours("--max-num-seqs 4", tenants={"a": {"max_running": before}})
    workload = trace(*[(0, 50, 10 + 2 * i) for i in range(9)], tenant=["a"] * 9)
    changes = {"tenants": {"a": Tenant(max_running=after)}, "policy": PolicyName.WFQ}
    run = reconfigured(workload, replica, 0.05, **changes)
    assert [record.output_tokens for record in run.records] == list(range(10, 28, 2))
    starts = [run.steps_of(request)[0] for request in range(9)]
    assert max(len(run.steps[at].tokens) for at in starts if at >= run.changed_at) <= after + 1
    assert len(run.steps[starts[-1] + 1].tokens) == after


def test_a_new_target_binds_for_a_request_that_runs_already():
    rows = [(0.3 * i, 300 + 400 * (i % 4), 5) for i in range(10)] + [(4, 100, 60), (4.3, 9000, 1)]
    kept, tightened = (
        reconfigured(trace(*rows), ours(slo=SLO), 4.1, target=Target(2, tpot, 20)).records[10].tpot
        for tpot in (0.05, 0.022)
    )
    assert tightened <= 0.022 < kept


def test_a_new_longest_wait_applies_to_the_queue_and_the_step_keeps_its_size():
    workload = trace(*[(0, 50, 60)] * 2, tenant=["a", "b"])
    changes = {"tenants": {"b": Tenant(max_wait=0.2)}, "step_tokens": 1}
    run = reconfigured(workload, ours("--max-num-seqs 1", chunk_size=512), 0.1, **changes)
    assert "waited_too_long" in run.records[1].error
    assert run.scheduler.planner.settings.step_tokens == 512
