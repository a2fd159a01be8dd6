"""Speculation and disaggregation, on real schedulers in simulation."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from ascend_serving.engine.compat import drafts
from ascend_serving.errors import UserError
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.run import Outcome
from ascend_serving.traces.synthetic import synthetic
from tests.support.features import Features, equipped
from tests.support.harness import SLO, Watched, attainment, ours, stock, trace, watch

pytestmark = pytest.mark.each_vllm
varies_drafts = pytest.mark.skipif(not drafts.TABLE.exists, reason="this vLLM has one length")


def flag(name, **keys):
    return f"--{name} {json.dumps(keys, separators=(',', ':'))} "


def drafting(acceptance, length=3, **keys):
    rates = [acceptance ** (position + 1) for position in range(length)]
    usual = {"method": "mtp", "num_speculative_tokens": length, "synthetic_acceptance_rates": rates}
    return flag("speculative-config", **usual | keys)


def node(role):
    return flag("kv-transfer-config", kv_connector="MooncakeConnectorV1", kv_role=role)


def decode_widths(run, requests):
    """How many tokens a decode got, in the steps where this many requests decoded."""
    steps = [list(step.tokens.values()) for step in run.steps if len(step.tokens) == requests]
    return Counter(tokens[0] for tokens in steps if max(tokens) <= 4)


def usual_width(run, requests):
    return decode_widths(run, requests).most_common(1)[0][0]


@varies_drafts
@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
def test_drafts_are_long_in_a_small_batch_and_short_in_a_full_one(overlap):
    rows = [(0, 100, 400)] + [(10, 20, 90)] * 200
    run = watch(trace(*rows), ours(drafting(0.6) + overlap, slo=SLO))
    assert [record.output_tokens for record in run.records] == [row[2] for row in rows]
    assert usual_width(run, 1) >= 3
    assert usual_width(run, 200) <= 2
    run.assert_nothing_held()


@varies_drafts
def test_drafts_that_stop_paying_are_dropped_and_taken_up_again():
    run = Watched(trace((0, 100, 12_000)), ours(drafting(0.0), slo=SLO))
    run.until(lambda: len(run.steps) == 300)
    assert usual_width(run, 1) == 1
    run._runner.speculation.rates = [1.0] * 3
    run.until(lambda: len(run.steps) == 2500)
    del run.steps[:-100]
    assert usual_width(run, 1) == 4


@varies_drafts
def test_only_the_lengths_of_the_users_table_are_used():
    table = [[1, 4, 3], [5, 256, 1]]
    rows = [(0, 50, 200)] + [(10, 50, 200)] * 8
    run = watch(trace(*rows), ours(drafting(0.9, num_speculative_tokens_per_batch_size=table)))
    assert usual_width(run, 1) == 4
    assert usual_width(run, 8) == 2
    assert set(decode_widths(run, 1) + decode_widths(run, 8)) == {2, 4}


def test_the_length_stays_fixed_where_no_other_has_a_graph():
    from vllm.config import CUDAGraphMode

    replica = equipped(ours(), Features(drafts=3))
    replica.config.compilation_config = replace(
        replica.config.compilation_config, cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY
    )
    run = watch(trace(*[(0, 20, 60)] * 150), replica)
    assert set(decode_widths(run, 150)) == {4}


def test_a_method_that_drafts_all_at_once_keeps_its_length():
    run = watch(trace((0, 100, 100)), ours(drafting(0.0, method="dflash")))
    assert set(decode_widths(run, 1)) == {4}


def test_slack_is_banked_by_the_tokens_accepted():
    """A step of the decodes alone takes longer than the TPOT, but gives them three tokens."""
    rows = [(0, 2000, 900)] * 20 + [(8 + i, 6000, 2) for i in range(4)]
    slo, flags = {"ttft_ms": 5000, "tpot_ms": 22}, drafting(0.9)
    theirs, run = (watch(trace(*rows), r) for r in (stock(flags), ours(flags, slo=slo)))
    assert max(record.tpot for record in run.records[:20]) <= 0.022
    assert max(record.ttft for record in run.records[20:]) < 2 * theirs.records[-1].ttft


def test_a_prefill_node_takes_full_steps_whatever_the_tpot():
    rows = [(0, 2000, 1)] * 40
    replica = ours(node("kv_producer"), slo={"ttft_ms": 10_000, "tpot_ms": 1})
    run, theirs = watch(trace(*rows), replica), watch(trace(*rows), stock(node("kv_producer")))
    assert {record.output_tokens for record in run.records} == {1}
    assert run.result.duration < 1.02 * theirs.result.duration


@pytest.mark.slow
def test_a_decode_node_lets_a_burst_wait_to_keep_the_batch_on_time():
    warm_up, burst = [(i / 10, 6000, 250) for i in range(20)], [(20, 6000, 90)] * 60
    workload, target = trace(*warm_up, *burst), Target(5, 0.035)
    flags, big = node("kv_consumer"), {"kv_tokens": 1_000_000}
    slo = {"ttft_ms": 5000, "tpot_ms": 35}
    runs = (watch(workload, r) for r in (stock(flags, **big), ours(flags, slo=slo, **big)))
    theirs, run = (attainment(each, target) for each in runs)
    assert run > theirs + 0.2


@pytest.mark.slow
def test_a_backlog_of_remote_prompts_is_no_overload_while_the_bound_can_hold():
    replica = ours(node("kv_consumer") + "--max-num-seqs 16", slo=SLO)
    run = Watched(synthetic(150, 3).at_rate(6), replica)
    with run.clock():
        while run.advance():
            assert not run.scheduler.planner.bids.overloaded or run.now < 5
    assert all(record.outcome is Outcome.COMPLETED for record in run.records)
    assert any(record.ttft > 2 for record in run.records)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (node("kv_both"), "kv_producer"),
        (flag("speculative-config", method="mtp"), "num_speculative_tokens"),
        ("--pipeline-parallel-size 2", "pipeline"),
    ],
)
def test_what_cannot_be_timed_is_refused_with_the_fix(flags, message):
    with pytest.raises(UserError, match=message):
        ours(flags)
