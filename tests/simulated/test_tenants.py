"""Fair shares and quotas, against vLLM's real scheduler."""

from collections import Counter

import pytest

from ascend_serving.engine.protocol import call_header
from ascend_serving.engine.scheduling.status import describe
from ascend_serving.traces.run import Outcome
from tests.support.harness import MODES, SLO, Watched, ours, trace, watch

WFQ = "--scheduling-policy wfq --priority-weights a:3,b:1 --max-model-len 4096"


def prompt_tokens(run, tenant, start, end):
    served = [r for r in run.records if r.tenant == tenant and start < r.token_times[0] <= end]
    return sum(record.prompt_tokens for record in served)


@pytest.mark.parametrize("mode", MODES)
def test_a_newcomer_goes_next(mode):
    rows = [(0, 1000, 1)] * 100 + [(1, 1000, 1)]
    run = watch(trace(*rows, tenant=["a"] * 100 + ["b"]), ours(WFQ, **MODES[mode]))
    assert run.records[-1].ttft < 1 < max(record.ttft for record in run.records) / 5


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prompt", [200, 2000])
def test_busy_tenants_share_by_weight_whatever_their_prompts(mode, prompt):
    many = 60_000 // prompt
    rows = [(0, 200, 1)] * 800 + [(0, prompt, 1)] * many
    run = watch(trace(*rows, tenant=["a"] * 800 + ["b"] * many), ours(WFQ, **MODES[mode]))
    served = Counter()
    for step in run.steps:
        for index, tokens in step.tokens.items():
            served[run.records[index].tenant] += tokens * (served.total() < 180_000)
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.12)


def test_a_long_idle_tenant_gets_no_burst():
    rows = [(0, 500, 1)] + [(0, 500, 1)] * 400 + [(8, 500, 1)] * 100
    run = watch(trace(*rows, tenant=["b"] + ["a"] * 400 + ["b"] * 100), ours(WFQ, chunk_size=512))
    assert prompt_tokens(run, "a", 8, 10) > 2 * prompt_tokens(run, "b", 8, 10) > 0


def test_a_lone_tenant_gets_the_whole_device():
    workload = trace(*[(0, 500, 5)] * 50, tenant=["b"] * 50)
    assert watch(workload, ours(WFQ)).now == pytest.approx(watch(workload, ours()).now, rel=0.01)


@pytest.mark.parametrize("policy", ["fcfs", "priority", "wfq"])
def test_quotas_bind_one_tenant_alone(policy):
    replica = ours(policy=policy, tenants={"a": {"max_running": 2, "max_queued": 5}})
    run = Watched(trace(*[(0, 50, 20)] * 16, tenant=["a"] * 8 + ["b"] * 8), replica)
    run.until(lambda: len(run.steps) == 5)
    assert run.scheduler.planner.waiting_reasons() == {"tenant_quota": 3}
    run.run()
    assert max(sum(request < 8 for request in step.tokens) for step in run.steps) == 2
    assert max(len(step.tokens) for step in run.steps) == 10
    assert [i for i, r in enumerate(run.records) if r.outcome is Outcome.REJECTED] == [5, 6, 7]
    assert "tenant_queue_full" in run.records[5].error
    run.assert_nothing_held()


def test_a_full_queue_sheds_the_flooder():
    replica = ours(WFQ + " --max-num-seqs 1", overload={"max_queued_requests": 6})
    run = watch(trace(*[(0, 50, 5)] * 11, tenant=["a"] * 10 + ["b"]), replica)
    assert run.records[-1].outcome is Outcome.COMPLETED
    assert sum(record.outcome is Outcome.COMPLETED for record in run.records) == 6


def test_a_tenant_has_its_own_target():
    replica = ours(slo=SLO, tenants={"fast": {"slo": {"ttft_ms": 2000, "tpot_ms": 30}}})
    rows = [(0.5 * i, 300 + 400 * (i % 4), 20) for i in range(10)] + [
        (6, 100, 60),
        (6.1, 20_000, 1),
    ]
    fast, plain = (
        watch(trace(*rows, tenant=[None] * 10 + [name, None]), replica).records[10].tpot
        for name in ("fast", "plain")
    )
    assert fast <= 0.03 < plain


@pytest.mark.slow
def test_distinct_names_leave_nothing_behind():
    many = 6000
    replica = ours(WFQ + " --enable-prefix-caching", tenants={"*": {"max_running": 1}})
    rows = [(i / 4000, 20, 1) for i in range(many)]
    run = watch(trace(*rows, tenant=[f"user {i}" for i in range(many)]), replica)
    run.assert_nothing_held()
    assert set(describe(run.scheduler)["tenants"]) == {"*", "a", "b"}
    assert len(run.scheduler.planner.ledger.accounts) == 3
    assert not run.scheduler.planner._order._classes


@pytest.mark.parametrize(
    ("queued", "choices", "refusal"), [(1, 3, None), (2, 3, "queue_full"), (0, 5, "too_many")]
)
@pytest.mark.parametrize(
    "keys", [{"overload": {"max_queued_requests": 4}}, {"tenants": {"*": {"max_queued": 4}}}]
)
def test_the_choices_of_one_call_queue_or_are_refused_together(keys, queued, choices, refusal):
    def join(request):
        if int(request.request_id) >= queued:
            request.trace_headers = call_header("call", choices)

    run = watch(trace(*[(0, 50, 5)] * (queued + choices)), ours(**keys), on_request=join)
    (error,) = {record.error for record in run.records[queued:]}
    assert refusal in error if refusal else error is None
