"""Our scheduler on top of vllm-ascend's own, which have their own copies of `schedule()`."""

import pytest

from ascend_serving.traces.run import Outcome
from tests.support.against_vllm import BALANCE, RECOMPUTE, run_once
from tests.support.deployments import node
from tests.support.features import Extras, Features, run_with
from tests.support.harness import SLO, ours, trace


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("base", [BALANCE, RECOMPUTE])
def test_whatever_vllm_ascend_finishes_we_finish_with_no_idle_step_or_leak(base, seed):
    assert run_once(seed, base)["steps"] > 0


def test_balance_scheduling_serves_a_request_whose_kv_loads_in_the_background():
    replica = ours(beside={BALANCE: True}, slo=SLO)
    extras = {0: Extras(remote_tokens=1024, load_seconds=0.1)}
    run = run_with(Features(kv_role="kv_both"), trace((0, 2000, 5)), replica, extras)
    assert run.scheduler._balance_enabled and run.records[0].outcome is Outcome.COMPLETED
    assert sum(step.tokens.get(0, 0) for step in run.steps) < 1000


def decode_node(rows, features, flags="", background=()):
    extras = {
        index: Extras(
            remote_tokens=prompt - 1,
            load_seconds=0.05,
            from_prefill_node=True,
            keys={"background": index in background},
        )
        for index, (_, prompt, _) in enumerate(rows)
    }
    flags += " --max-model-len 4096" + node("kv_consumer")
    keys = {"slo": SLO, "admission": {"new_token_ratio": 0}}
    run = run_with(features, trace(*rows), ours(flags, beside={RECOMPUTE: True}, **keys), extras)
    run.assert_nothing_held()
    assert {record.outcome for record in run.records} == {Outcome.COMPLETED}
    assert {tokens for step in run.steps for tokens in step.tokens.values()} == {1}
    return run


@pytest.mark.parametrize("offloads", [False, True])
def test_a_decode_node_that_runs_out_of_memory_offloads_or_sends_back_and_never_prefills(offloads):
    features = Features(blocks=33, kv_role="kv_consumer", offloads=offloads)
    run = decode_node([(0, 1000, 150)] * 4, features)
    assert bool(run.sent_back) != offloads and bool(run.result.preemptions) == offloads
    assert all(r.output_tokens == 150 for i, r in enumerate(run.records) if i not in run.sent_back)


def test_background_work_that_yields_its_seat_goes_back_to_the_prefill_node():
    rows, features = [(0, 1000, 400), (1, 1000, 5)], Features(kv_role="kv_consumer")
    run = decode_node(rows, features, "--max-num-seqs 1", background=[0])
    assert run.sent_back == {0} and run.records[1].ttft < 0.2
